{{- with .Values.migLayouts }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpu-runtime.metadata" (list $ "gpu-mig-layouts") | nindent 2 }}
data:
  config.yaml: |
    {{- toYaml (dict "version" "v1" "mig-configs" .) | nindent 4 }}
{{- end }}
