from gpu_runtime.install.fast_path import refresh as refresh  # TRANSITIONAL: cli/launch.py
