"""An image's linker cache, and the sandboxed ldconfig that builds it."""
