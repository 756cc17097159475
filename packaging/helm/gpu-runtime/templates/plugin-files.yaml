{{- /* The plugin rereads its files, so an edit replaces no pod. */}}
{{- range $name, $pool := include "gpu-runtime.pools" . | fromYaml }}
{{- if eq $pool.service "plugin" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpu-runtime.metadata" (list $ $name) | nindent 2 }}
data:
  {{- range $key, $config := include "gpu-runtime.pluginFiles" (dict "root" $ "pool" $pool) | fromYaml }}
  {{ $key | quote }}: |
    {{- toYaml $config | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
