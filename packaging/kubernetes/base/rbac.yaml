# scripts/generate-kustomize made this from the Helm chart's rbac.yaml. Change that, or patch this in an overlay.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-device-plugin
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: gpu-device-plugin
    app.kubernetes.io/part-of: gpu-runtime
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-device-plugin
  labels:
    app.kubernetes.io/name: gpu-device-plugin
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-device-plugin
  labels:
    app.kubernetes.io/name: gpu-device-plugin
    app.kubernetes.io/part-of: gpu-runtime
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-device-plugin}
subjects:
  - {kind: ServiceAccount, name: gpu-device-plugin, namespace: "kube-system"}
