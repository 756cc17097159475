# A Prometheus rule file. The label `node` comes from the PodMonitor.
groups:
  - name: gpu-runtime
    rules:
      - alert: GpuFailed
        expr: gpu_device_plugin_device_fault == 1 or gpu_dra_driver_device_fault == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.node }} is out of service: {{ $labels.reason }}"
      - alert: GpuNodeNotServing
        expr: gpu_device_plugin_ready == 0 or gpu_dra_driver_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} offers no GPU. See `kubectl describe node`."
      - alert: GpuPluginConfigRefused
        expr: gpu_device_plugin_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The plugin on {{ $labels.node }} has refused its file, and runs on earlier settings."
      - alert: GpuRuntimeNotInstalled
        expr: gpu_node_installer_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "gpu-runtime could not be installed or upgraded on {{ $labels.node }}. See `kubectl describe node`."
