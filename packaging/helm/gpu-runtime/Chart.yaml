apiVersion: v2
name: gpu-runtime
description: Gives a cluster's pods NVIDIA GPUs, with the runtime on each GPU node and a device plugin or a DRA driver
type: application
# scripts/version sets these two.
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.26.0-0"
keywords: [gpu, nvidia, device-plugin, dra]
