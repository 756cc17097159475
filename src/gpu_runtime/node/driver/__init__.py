"""The files of the NVIDIA driver: what belongs to it, where the host has them, and the kept copy."""
