{{- if include "gpu-runtime.uses" (list . "dra") }}
{{- range list "gpu" "mig" }}
---
# NVIDIA's name, so that existing claims work.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ . }}.nvidia.com
  labels:
    {{- include "gpu-runtime.labels" "gpu-dra-driver" | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ . }}'
{{- end }}
{{- end }}
