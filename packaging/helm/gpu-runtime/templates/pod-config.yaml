{{- /* Only without the installer, as for Kustomize, whose overlays patch it. With it, each pod carries its own. */}}
{{- $names := list }}
{{- range $pool := include "gpu-runtime.pools" . | fromYaml }}
  {{- if and (not $.Values.installer.enabled) (include "gpu-runtime.needs" (dict "root" $ "pool" $pool) | fromYaml).cdi }}
    {{- $names = append $names (ternary "gpu-dra-driver" "gpu-runtime-in-plugin" (eq $pool.service "dra")) }}
  {{- end }}
{{- end }}
{{- range uniq $names }}
---
# gpu-runtime's configuration inside a pod that writes CDI specs. The pod's own /proc/driver/nvidia is fixed when
# it starts, so it reads the host's.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpu-runtime.metadata" (list $ .) | nindent 2 }}
data:
  config.yaml: |
    {{- include "gpu-runtime.podConfig" $ | nindent 4 }}
{{- end }}
