# The base, with a plugin that answers the kubelet with CDI devices, for an engine with CDI enabled. GPU pods then
# need no RuntimeClass. To write its spec, the plugin gets the host's driver root and CDI directory.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - pod-config.yaml
configMapGenerator:
  - name: gpu-device-plugin
    namespace: kube-system
    behavior: replace
    files:
      - plugin.yaml
patches:
  - path: daemon-set.yaml
