apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-device-plugin
  labels:
    app.kubernetes.io/name: gpu-device-plugin
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpu-device-plugin
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpu-device-plugin
    spec:
      # The pod cannot start on a node without gpu-runtime and a driver. If the cluster has such nodes, add a
      # nodeSelector in an overlay.
      runtimeClassName: nvidia
      priorityClassName: system-node-critical
      # It talks only to the kubelet.
      automountServiceAccountToken: false
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: plugin
          image: gpu-device-plugin
          imagePullPolicy: IfNotPresent
          command: [gpu-device-plugin]
          args:
            - --config-file=/etc/gpu-device-plugin/plugin.yaml
            - --listen=0.0.0.0:9400
          env:
            # The runtime brings NVML and the GPUs' nodes.
            - name: NVIDIA_VISIBLE_DEVICES
              value: all
            - name: NVIDIA_DRIVER_CAPABILITIES
              value: compute,utility
          ports:
            - name: metrics
              containerPort: 9400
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
            # Under SELinux, container_t may create no socket below /var/lib/kubelet.
            seLinuxOptions:
              type: spc_t
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: sockets
              mountPath: /var/lib/kubelet/device-plugins
            - name: claims
              mountPath: /var/lib/kubelet/plugins/gpu.nvidia.com
              readOnly: true
            - name: state
              mountPath: /run/gpu-runtime
            - name: faults
              mountPath: /run/gpu-runtime-node/faults
            - name: drains
              mountPath: /var/lib/gpu-runtime/drains
              readOnly: true
            - name: config
              mountPath: /etc/gpu-device-plugin
              readOnly: true
      volumes:
        # The kubelet uses this directory whatever its --root-dir is.
        - name: sockets
          hostPath:
            path: /var/lib/kubelet/device-plugins
            type: Directory
        # A GPU that a DRA claim still has is not offered. If the kubelet has another --root-dir, change this
        # path, and not the mountPath.
        - name: claims
          hostPath:
            path: /var/lib/kubelet/plugins/gpu.nvidia.com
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
            path: /run/gpu-device-plugin
            type: DirectoryOrCreate
        - name: config
          configMap:
            name: gpu-device-plugin
