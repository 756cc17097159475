# Two containers share a GPU through MPS. Each of their processes gets half of its threads, and 10 GiB.
# The node needs gpu-mps-supervisor: in the chart, `mps: true` for its pool.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: mps-gpu
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.nvidia.com
    config:
      - requests: [gpu]
        opaque:
          driver: gpu.nvidia.com
          parameters:
            apiVersion: resource.nvidia.com/v1beta1
            kind: GpuConfig
            sharing:
              strategy: MPS
              mpsConfig:
                defaultActiveThreadPercentage: 50
                defaultPinnedDeviceMemoryLimit: 10Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: mps
spec:
  resourceClaims:
    - name: gpu
      resourceClaimName: mps-gpu
  containers:
    - name: server
      image: ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpu
    - name: sidecar
      image: ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpu
