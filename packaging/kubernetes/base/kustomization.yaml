# The device plugin, for nodes whose engine has gpu-runtime under the name `nvidia`:
#
#   kubectl apply --kustomize packaging/kubernetes/base
#
# To remove it and keep the RuntimeClass, which other pods may name:
#
#   kubectl delete --kustomize packaging/kubernetes/base --selector app.kubernetes.io/part-of=gpu-runtime
#
# The pod cannot start on a node without gpu-runtime and a driver. If the cluster has such nodes, add a
# nodeSelector in an overlay, or use the Helm chart.
#
# No image is published. Build packaging/Containerfile, and name the result under `images`, here or in an
# overlay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The plugin sees every GPU and is allocated none. So a node that enforces allocations must list
# kube-system/gpu-device-plugin under kubernetes.exempt-workloads in /etc/gpu-runtime/config.yaml.
namespace: kube-system
resources:
  - runtime-class.yaml
  - rbac.yaml
  - admission-policy.yaml
  - daemon-set.yaml
images:
  - name: gpu-device-plugin
    newName: localhost/gpu-device-plugin
    newTag: 0.2.0
configMapGenerator:
  - name: gpu-device-plugin
    files:
      - plugin.yaml
    options:
      # The plugin rereads the file, so an edit need not replace its pods.
      disableNameSuffixHash: true
      labels:
        app.kubernetes.io/part-of: gpu-runtime
