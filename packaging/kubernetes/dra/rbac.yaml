# scripts/generate-kustomize made this from the Helm chart's rbac.yaml. Change that, or patch this in an overlay.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-dra-driver
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: gpu-dra-driver
    app.kubernetes.io/part-of: gpu-runtime
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-dra-driver
  labels:
    app.kubernetes.io/name: gpu-dra-driver
    app.kubernetes.io/part-of: gpu-runtime
rules:
  # Its own Node's labels and conditions. The admission policy holds it to those.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # On its Node, and on the pods that a fault strikes.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # The kubelet only names a claim. Its allocation is in the API server.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  # A kubelet deletes its node's slices when it starts, so the driver watches them.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [get, list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-dra-driver
  labels:
    app.kubernetes.io/name: gpu-dra-driver
    app.kubernetes.io/part-of: gpu-runtime
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-dra-driver}
subjects:
  - {kind: ServiceAccount, name: gpu-dra-driver, namespace: "kube-system"}
