"""Asking NVML. It can hang or crash, so it is only ever loaded in a child process with a deadline."""
