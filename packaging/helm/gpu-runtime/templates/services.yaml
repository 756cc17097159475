{{- range $name, $pool := include "gpu-runtime.pools" . | fromYaml }}
---
{{ include "gpu-runtime.service" (dict "root" $ "name" $name "pool" $pool) }}
{{- end }}
