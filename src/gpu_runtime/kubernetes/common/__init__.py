"""What the Kubernetes services share. They import this package, and never each other."""
