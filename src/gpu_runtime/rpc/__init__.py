"""The gRPC APIs that we speak: the kubelet's, and the container runtime's.

Each `NAME.proto` holds only the fields that we use, under the names and numbers of Kubernetes 1.34.
`scripts/generate-protobuf` makes `NAME_pb2.py` and its type stub from it. Every module here needs the extra
`gpu-runtime[kubernetes]`, so a command that works without that imports them only when it makes a call.
"""
