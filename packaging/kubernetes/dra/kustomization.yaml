# The DRA driver in place of the device plugin, for Kubernetes 1.34 or later and an engine with CDI enabled:
#
#   kubectl apply --kustomize packaging/kubernetes/dra
#
# The plugin's image holds both programs. Build packaging/Containerfile, and name the result under `images`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The driver sees every GPU and is allocated none. So a node that enforces allocations must list
# kube-system/gpu-dra-driver under kubernetes.exempt-workloads in /etc/gpu-runtime/config.yaml.
namespace: kube-system
resources:
  - ../base
  - device-classes.yaml
  - rbac.yaml
  - pod-config.yaml
  - daemon-set.yaml
images:
  - name: gpu-device-plugin
    newName: localhost/gpu-device-plugin
    newTag: 0.2.0
# Both would take every GPU. `apply` deletes nothing, so the plugin's DaemonSet stays, and selects no node. To run
# both on one node, give the two disjoint sets, and apply the base after this.
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: gpu-device-plugin, namespace: kube-system}
      spec:
        template:
          spec:
            nodeSelector:
              gpu-runtime/replaced-by: gpu-dra-driver
