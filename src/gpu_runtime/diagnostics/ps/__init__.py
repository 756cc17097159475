"""Which container holds which GPU. Nothing is recorded at a start: it is all read from the running system."""
