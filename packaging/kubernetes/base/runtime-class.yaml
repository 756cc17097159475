# scripts/generate-kustomize made this from the Helm chart's runtime-class.yaml. Change that, or patch this in an overlay.
# Where gpu-runtime is not the engine's default, a GPU pod has to name this class. The API server refuses a pod
# that names a missing one, so the class outlasts the rest: it lacks their label, and these tools keep it.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: "nvidia"
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
# The runtime's name in containerd or CRI-O.
handler: "nvidia"
