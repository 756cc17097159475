"""Which GPUs and MIG devices are fit for use. It knows nothing of how they are offered to Kubernetes."""
