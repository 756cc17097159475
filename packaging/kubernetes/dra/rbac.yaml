apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-dra-driver
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-dra-driver
rules:
  # The kubelet only names a claim. Its allocation is in the API server.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  # A kubelet deletes its node's slices when it starts, so the driver watches them.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [get, list, watch, create, update, delete]
  # The node owns its slices, and a reference to an owner needs its UID. The driver also keeps its labels.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-dra-driver
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpu-dra-driver
subjects:
  - kind: ServiceAccount
    name: gpu-dra-driver
