"""NVIDIA GPUs for containers. The commands are the public interface; every module is internal."""

__version__ = "0.2.0"
