# scripts/generate-kustomize made this from the Helm chart's device-classes.yaml. Change that, or patch this in an overlay.
# NVIDIA's name, so that existing claims work.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.nvidia.com
  labels:
    app.kubernetes.io/name: gpu-dra-driver
    app.kubernetes.io/part-of: gpu-runtime
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'
---
# NVIDIA's name, so that existing claims work.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.nvidia.com
  labels:
    app.kubernetes.io/name: gpu-dra-driver
    app.kubernetes.io/part-of: gpu-runtime
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig'
