"""What long-running services are made of: the node watcher, the log, signals and the status port."""
