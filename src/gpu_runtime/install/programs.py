from gpu_runtime.install.launchers import DOCKER_HOOK as DOCKER_HOOK  # TRANSITIONAL: doctor
