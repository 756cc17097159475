# Two containers take long turns on a GPU, which favours throughput over latency.
# The node needs gpu-mps-supervisor: in the chart, `mps: true` for its pool.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: sliced-gpu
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
              strategy: TimeSlicing
              timeSlicingConfig:
                interval: Long
---
apiVersion: v1
kind: Pod
metadata:
  name: time-slicing
spec:
  resourceClaims:
    - name: gpu
      resourceClaimName: sliced-gpu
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
