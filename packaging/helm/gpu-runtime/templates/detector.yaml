{{- define "gpu-runtime.detectorRules" -}}
- apiGroups: [""]
  resources: [nodes]
  verbs: [patch]
{{- end }}

{{- if .Values.detector.enabled }}
{{- $hostRoot := get .Values.runtime "host-root" | default "/" | clean }}
{{- $nodes := list
      (dict "key" "nvidia.com/gpu-runtime.detected" "operator" "DoesNotExist")
      (dict "key" "nvidia.com/gpu-runtime.deploy" "operator" "NotIn" "values" (list "false")) }}
{{ include "gpu-runtime.account" (dict "root" . "name" "gpu-node-detector" "rules" (include "gpu-runtime.detectorRules" .)) }}
---
# It runs only on a node that lacks the label which it sets, so each pod lasts a few seconds.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpu-runtime.metadata" (list . "gpu-node-detector") | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpu-node-detector
  template:
    metadata:
      labels:
        {{- include "gpu-runtime.labels" "gpu-node-detector" | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: gpu-node-detector
      {{- include "gpu-runtime.podSpec" . | nindent 6 }}
      {{- include "gpu-runtime.nodes" (list . $nodes) | nindent 6 }}
      containers:
        - name: detector
          {{- include "gpu-runtime.image" . | nindent 10 }}
          command: [gpu-node-installer, detect]
          env:
            {{- include "gpu-runtime.identity" . | nindent 12 }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources:
            {{- toYaml .Values.installer.resources | nindent 12 }}
          securityContext:
            {{- include "gpu-runtime.unprivileged" . | nindent 12 }}
          {{- /* Any container's /sys lists the host's PCI devices. */}}
          {{- if ne $hostRoot "/" }}
          args: [--host-root=/host]
          volumeMounts:
            - {name: host-root, mountPath: /host, readOnly: true}
      volumes:
        - name: host-root
          hostPath: {path: {{ $hostRoot | quote }}, type: Directory}
          {{- end }}
{{- end }}
