# scripts/generate-kustomize made this from the Helm chart's pod-config.yaml. Change that, or patch this in an overlay.
# gpu-runtime's configuration inside a pod that writes CDI specs. The pod's own /proc/driver/nvidia is fixed when
# it starts, so it reads the host's.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpu-dra-driver
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: gpu-dra-driver
    app.kubernetes.io/part-of: gpu-runtime
data:
  config.yaml: |
    host-root: /host
    version: 1
