# The base, for nodes with MIG. To see instances that are made after it starts, the plugin needs MIG's monitor
# capability, which the runtime gives only to a container with CAP_SYS_ADMIN.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
configMapGenerator:
  - name: gpu-device-plugin
    namespace: kube-system
    behavior: replace
    files:
      - plugin.yaml
patches:
  - path: daemon-set.yaml
