# A seventh of an A100 of 40 GB. With --dynamic-mig the driver makes it for this pod, and destroys it afterwards.
# To ask by size on any model, use: device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('4Gi')) >= 0
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: on-demand
spec:
  spec:
    devices:
      requests:
        - name: mig
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '1g.5gb'
---
apiVersion: v1
kind: Pod
metadata:
  name: on-demand
spec:
  resourceClaims:
    - name: mig
      resourceClaimTemplateName: on-demand
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep 86400 & wait"]
      resources:
        claims:
          - name: mig
