# Example alerts on the metrics of `gpu-runtime-ctl serve --listen`. Name this file under Prometheus's rule_files.
# The first rule expects the scrape job to be called gpu-runtime.
groups:
  - name: gpu-runtime
    rules:
      - alert: GpuServiceDown
        expr: up{job="gpu-runtime"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Nothing watches the GPUs of {{ $labels.instance }}. See `systemctl status gpu-runtime`."

      - alert: GpuNodeNotReady
        expr: gpu_runtime_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no usable driver. Run `gpu-runtime-ctl doctor`."

      # Draining a GPU ends its alert: somebody is seeing to it.
      - alert: GpuFailed
        expr: gpu_runtime_device_fault unless on (instance, uuid) gpu_runtime_device_drained == 1
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.index }} of {{ $labels.instance }} has failed: {{ $labels.reason }}."

      # A GPU that leaves the bus altogether is no longer listed, and so has no fault.
      - alert: GpuMissing
        expr: |
          max by (instance, bus_id) (max_over_time(gpu_runtime_device_info{profile=""}[1h]))
            unless on (instance, bus_id) gpu_runtime_device_info
            and on (instance) gpu_runtime_ready == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} no longer has a GPU at {{ $labels.bus_id }}."

      - alert: GpuFaultsUnwatched
        expr: gpu_runtime_source_up{source="faults"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read or record faults. See `journalctl -u gpu-runtime`."

      - alert: GpuDrainedForLong
        expr: gpu_runtime_device_drained{index!~".*:.*"} == 1
        for: 3d
        labels: {severity: info}
        annotations:
          summary: "GPU {{ $labels.index }} of {{ $labels.instance }} has been drained for three days."

      - alert: GpuUnlicensed
        expr: gpu_runtime_device_licensed == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "vGPU {{ $labels.index }} of {{ $labels.instance }} has no licence, and will slow down."

      # Refusals that are the host's fault, and not the request's. The second half catches a code's first refusal.
      - alert: GpuStartsRefused
        expr: |
          increase(gpu_runtime_refusals_total{code=~"(configuration|node|apply|runtime|internal)\\..*"}[10m]) > 0
            or gpu_runtime_refusals_total{code=~"(configuration|node|apply|runtime|internal)\\..*"}
              unless gpu_runtime_refusals_total offset 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses containers with {{ $labels.code }}. Run `gpu-runtime-ctl doctor`."

      - alert: GpuHeldButIdle
        expr: gpu_runtime_device_holders > 0 and gpu_runtime_device_utilization_ratio == 0
        for: 6h
        labels: {severity: info}
        annotations:
          summary: "GPU {{ $labels.index }} of {{ $labels.instance }} is held but idle. See `gpu-runtime-ctl ps`."
