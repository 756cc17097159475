apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-dra-driver
  labels:
    app.kubernetes.io/name: gpu-dra-driver
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpu-dra-driver
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpu-dra-driver
    spec:
      # The pod cannot start on a node without gpu-runtime and a driver. If the cluster has such nodes, add a
      # nodeSelector in an overlay.
      runtimeClassName: nvidia
      priorityClassName: system-node-critical
      serviceAccountName: gpu-dra-driver
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: driver
          image: gpu-device-plugin
          imagePullPolicy: IfNotPresent
          command: [gpu-dra-driver]
          args:
            - --listen=0.0.0.0:9401
            - --driver-root=$(HOST_DRIVER_ROOT)
            - --hook-path=$(HOST_HOOK)
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # A claim's CDI spec holds the host's paths. Change this one and the volume `driver-root` together.
            - name: HOST_DRIVER_ROOT
              value: /
            # If the host has no such file, /usr/bin and /usr/local/bin are tried.
            - name: HOST_HOOK
              value: /usr/local/bin/gpu-runtime-hook
            # The runtime brings the GPUs' nodes, so the pod need not be privileged.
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
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 2
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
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
              # The runtime asks this of a MIG monitor. Without MIG, drop it and NVIDIA_MIG_MONITOR_DEVICES.
              add: [SYS_ADMIN]
            # Under SELinux, container_t may create no socket below /var/lib/kubelet.
            seLinuxOptions:
              type: spc_t
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            # The driver tells the kubelet its socket's path, so that must be the same on both sides.
            - name: plugin
              mountPath: /var/lib/kubelet/plugins/gpu.nvidia.com
            - name: registry
              mountPath: /var/lib/kubelet/plugins_registry
            - name: locks
              mountPath: /var/lib/kubelet/device-plugins
            - name: pod-resources
              mountPath: /var/lib/kubelet/pod-resources
              readOnly: true
            # Without propagation, these would keep other pods' volumes mounted after the pods have ended.
            - name: pods
              mountPath: /var/lib/kubelet/pods
              readOnly: true
              mountPropagation: HostToContainer
            - name: driver-root
              mountPath: /driver-root
              readOnly: true
              mountPropagation: HostToContainer
            - name: host-root
              mountPath: /host
              readOnly: true
              mountPropagation: HostToContainer
            - name: specs
              mountPath: /var/run/cdi
            - name: state
              mountPath: /run/gpu-runtime
            - name: faults
              mountPath: /host/run/gpu-runtime-node/faults
            - name: drains
              mountPath: /var/lib/gpu-runtime/drains
              readOnly: true
            - name: config
              mountPath: /etc/gpu-runtime
              readOnly: true
      volumes:
        - name: plugin
          hostPath:
            path: /var/lib/kubelet/plugins/gpu.nvidia.com
            type: DirectoryOrCreate
        - name: registry
          hostPath:
            path: /var/lib/kubelet/plugins_registry
            type: Directory
        # Shared with the device plugin, so that the two never offer the same GPU.
        - name: locks
          hostPath:
            path: /var/lib/kubelet/device-plugins
            type: Directory
        # These two say whether a pod that had a GPU from a device plugin is still here.
        - name: pod-resources
          hostPath:
            path: /var/lib/kubelet/pod-resources
            type: Directory
        - name: pods
          hostPath:
            path: /var/lib/kubelet/pods
            type: Directory
        - name: specs
          hostPath:
            path: /var/run/cdi
            type: DirectoryOrCreate
        # The host's one store of faults. This mount also has the runtime give the pod failed and drained GPUs.
        - name: faults
          hostPath:
            path: /run/gpu-runtime-node/faults
            type: DirectoryOrCreate
        # If the host has another data-dir, change this path, and not the mountPath.
        - name: drains
          hostPath:
            path: /var/lib/gpu-runtime/drains
            type: DirectoryOrCreate
        # For caches. This is not the runtime's own directory, whose caches hold the host's paths.
        - name: state
          hostPath:
            path: /run/gpu-dra-driver
            type: DirectoryOrCreate
        - name: driver-root
          hostPath:
            path: /
            type: Directory
        - name: host-root
          hostPath:
            path: /
            type: Directory
        - name: config
          configMap:
            name: gpu-dra-driver
