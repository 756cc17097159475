"""`gpu-node-installer`, which the Helm chart runs to put gpu-runtime on a cluster's nodes, and to take it off.

In the installer's pod, `agent` talks to the API server, and copies the image's Python to the host with `carried`.
It then runs `on_host` under that copy, in the host's mount namespace. That plans with `install`, as
`gpu-runtime-ctl install` does, and has `engine` restart the engine and try it.

`marks` is the detector's pod and the labels. `departure` decides when a node is uninstalled, and is the hook of
`helm uninstall`.
"""
