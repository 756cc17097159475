# The DRA driver in place of the device plugin, for Kubernetes 1.34 or later and an engine with CDI enabled:
#
#   kubectl apply --kustomize packaging/kubernetes/dra
#
# The plugin's image holds both programs. Build packaging/Containerfile, and name the result under `images`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The driver sees every GPU and is allocated none. So a node that enforces allocations must list this namespace
# under kubernetes.exempt-namespaces in /etc/gpu-runtime/config.yaml.
namespace: kube-system
resources:
  - ../base
  - device-classes.yaml
  - rbac.yaml
  - daemon-set.yaml
images:
  - name: gpu-device-plugin
    newName: localhost/gpu-device-plugin
    newTag: 0.2.0
configMapGenerator:
  - name: gpu-dra-driver
    files:
      - config.yaml
# Both would take every GPU, and the second to start would refuse. To run both on one node, apply the base as
# well, and give the two disjoint sets.
patches:
  - patch: |
      $patch: delete
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: gpu-device-plugin, namespace: kube-system}
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: gpu-device-plugin, namespace: kube-system}
