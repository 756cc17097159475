# scripts/generate-kustomize made this from the Helm chart's services.yaml. Change that, or patch this in an overlay.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-dra-driver
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: gpu-dra-driver
    app.kubernetes.io/part-of: gpu-runtime
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpu-dra-driver
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 25%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpu-dra-driver
        app.kubernetes.io/part-of: gpu-runtime
        app.kubernetes.io/component: dra
      annotations:
        gpu-runtime/config: e9ce0526a0b5bab8
    spec:
      runtimeClassName: "nvidia"
      serviceAccountName: gpu-dra-driver
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      tolerations:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/os, operator: In, values: [linux]}
                  - key: nvidia.com/gpu-runtime.deploy
                    operator: NotIn
                    values:
                    - "false"
                    - paused
                  - key: nvidia.com/gpu.deploy.device-plugin
                    operator: NotIn
                    values:
                    - paused-for-mig-change
                    - paused-for-driver-upgrade
      containers:
        - name: driver
          image: "gpu-device-plugin"
          imagePullPolicy: IfNotPresent
          command: [gpu-dra-driver]
          args:
            - --listen=0.0.0.0:9401
            - "--kubelet-root-dir=/var/lib/kubelet"
            - --driver-root=$(HOST_DRIVER_ROOT)
            - --nvidia-cdi-hook-path=$(HOST_HOOK)
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: HOST_MOUNT
              value: /host
            # A CDI spec holds the host's paths. This one and the volume `driver-root` must agree.
            - name: HOST_DRIVER_ROOT
              value: "/"
            # If the host has no such file, /usr/bin and /usr/local/bin are tried.
            - name: HOST_HOOK
              value: "/usr/local/bin/gpu-runtime-hook"
            # The runtime brings NVML and the GPUs' nodes, so the pod need not be privileged.
            - name: NVIDIA_VISIBLE_DEVICES
              value: all
            - name: NVIDIA_DRIVER_CAPABILITIES
              value: compute,utility
            # To see MIG devices that are made after the pod starts.
            - name: NVIDIA_MIG_MONITOR_DEVICES
              value: all
          ports:
            - name: metrics
              containerPort: 9401
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 30
            periodSeconds: 30
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 10m
              memory: 100Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # The runtime asks this of a MIG monitor.
              add: [SYS_ADMIN]
            # Under SELinux, container_t may create no socket below /var/lib/kubelet.
            seLinuxOptions:
              type: spc_t
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: locks
              mountPath: /var/lib/kubelet/device-plugins
            # The driver tells the kubelet its socket's path, so that must be the same on both sides.
            - name: plugin
              mountPath: "/var/lib/kubelet/plugins/gpu.nvidia.com"
            - name: registry
              mountPath: "/var/lib/kubelet/plugins_registry"
            - name: pod-resources
              mountPath: "/var/lib/kubelet/pod-resources"
              readOnly: true
            # Without propagation, these would keep other pods' volumes mounted after the pods have ended.
            - name: pods
              mountPath: "/var/lib/kubelet/pods"
              readOnly: true
              mountPropagation: HostToContainer
            - name: host-root
              mountPath: /host
              readOnly: true
              mountPropagation: HostToContainer
            - name: driver-root
              mountPath: /driver-root
              readOnly: true
              mountPropagation: HostToContainer
            - name: specs
              mountPath: /var/run/cdi
            - name: runtime-config
              mountPath: /etc/gpu-runtime
              readOnly: true
            - name: state
              mountPath: /run/gpu-runtime
            - name: faults
              mountPath: "/host/run/gpu-runtime-node/faults"
            - name: drains
              mountPath: /var/lib/gpu-runtime/drains
              readOnly: true
      volumes:
        # The kubelet uses this directory whatever its --root-dir is. The plugin and the driver lock GPUs in it, so
        # that the two never offer the same one.
        - name: locks
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        # The DRA driver's socket and claims. The plugin does not offer a GPU that a claim still has.
        - name: plugin
          hostPath: {path: "/var/lib/kubelet/plugins/gpu.nvidia.com", type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: "/var/lib/kubelet/plugins_registry", type: Directory}
        # These two say which pods are still here, and what they have.
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
        - name: pods
          hostPath: {path: "/var/lib/kubelet/pods", type: Directory}
        # The host's driver and runtime, as they are now. The pod's own view is fixed when it starts.
        - name: host-root
          hostPath: {path: /, type: Directory}
        - name: driver-root
          hostPath: {path: "/", type: Directory}
        - name: specs
          hostPath: {path: "/var/run/cdi", type: DirectoryOrCreate}
        # For caches. This is not the runtime's own directory, whose caches hold the host's paths.
        - name: state
          hostPath: {path: /run/gpu-dra-driver, type: DirectoryOrCreate}
        # The host's one store of faults. This mount also has the runtime give the pod failed and drained GPUs.
        - name: faults
          hostPath: {path: "/run/gpu-runtime-node/faults", type: DirectoryOrCreate}
        # Below the host's data-dir.
        - name: drains
          hostPath: {path: "/var/lib/gpu-runtime/drains", type: DirectoryOrCreate}
        - name: runtime-config
          configMap: {name: gpu-dra-driver}
