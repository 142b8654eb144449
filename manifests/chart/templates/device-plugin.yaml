{{- /* "true" or empty. Only a privileged pod can open device nodes that no runtime gave it. */}}
{{- define "gpuslice.pluginIsPrivileged" -}}
{{ if ne (include "gpuslice.settings" . | fromJson | dig "plugin" "passCardsBy" "auto") "envvar" }}true{{ end }}
{{- end }}
{{- if include "gpuslice.usesOwnPlugin" . }}
{{- $values := .Values.devicePlugin -}}
{{- $privileged := include "gpuslice.pluginIsPrivileged" . -}}
{{- $plugin := (include "gpuslice.settings" . | fromJson).plugin | default dict -}}
{{- /* Naming the folder keeps it writable with enforcement off, for the pods that were admitted with it on. */ -}}
{{- $limitsDir := $plugin.limitsDir | default (ternary "" "/var/lib/gpuslice" (empty $plugin.enforce)) -}}
{{- $driverLimit := and (has "memory" ($plugin.enforce | default list)) (include "gpuslice.isOn" (dig "driverLimit" true $plugin)) -}}
{{- $mig := include "gpuslice.isOn" (dig "mig" false $plugin) -}}
{{- $selector := printf "%s\napp.kubernetes.io/component: device-plugin" (include "gpuslice.selector" .) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuslice.metadata" (list . (include "gpuslice.devicePlugin" .)) | nindent 2 }}
    app.kubernetes.io/component: device-plugin
spec:
  updateStrategy:
    rollingUpdate:
      # Two plugins on one node would take the socket from each other.
      maxSurge: 0
      maxUnavailable: {{ $values.maxUnavailable }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (fromYaml $selector) (include "gpuslice.labels" . | fromYaml) $values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/settings: {{ omit (.Values.settings | default dict) "pools" "consolidation" "moveTimeoutSeconds" | toJson | sha256sum | quote }}
        {{- with $values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "gpuslice.devicePlugin" . }}
      priorityClassName: {{ quote $values.priorityClassName }}
      {{- with $values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false
      # NVML reports the host's process IDs, which the plugin maps to containers.
      hostPID: true
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") $values.nodeSelector | toYaml | nindent 8 }}
      {{- with $values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            {{- /* The plugin holds the driver open, so it leaves while the GPU Operator replaces that driver. */}}
            {{- $notPaused := "{key: nvidia.com/gpu.deploy.operator-validator, operator: NotIn, values: [paused-for-driver-upgrade]}" }}
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: gpuslice.io/enabled, operator: In, values: ["true"]}
                  - {{ $notPaused }}
              {{- if not (include "gpuslice.usesOtherPlugin" .) }}
              {{- range $values.gpuNodes }}
              - matchExpressions:
                  - {{ toJson . }}
                  - {key: gpuslice.io/enabled, operator: NotIn, values: ["false"]}
                  - {{ $notPaused }}
              {{- end }}
              {{- end }}
      containers:
        - name: device-plugin
          {{- include "gpuslice.image" (list . .Values.image .Chart.AppVersion) | nindent 10 }}
          args:
            - device-plugin
            - --config=/etc/gpuslice/settings/settings.yaml
            - --host-root=/host
            # Every address, of both families: a pod may have only IPv6.
            - --listen-host=
            - --status-port={{ int $values.statusPort }}
            - --log-level={{ .Values.logLevel }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- if and $privileged (not $values.runtimeClassName) }}
            # The plugin loads the node's NVML itself, so NVIDIA's runtime is to keep out.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- else }}
            # These make NVIDIA's runtime mount NVML and show every card.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- if $mig }}
            # And every MIG instance. NVIDIA's runtime accepts this only in a privileged container.
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- end }}
            {{- with $values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: status, containerPort: {{ int $values.statusPort }}}
          startupProbe:
            httpGet: {path: /healthz, port: status}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: status}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            {{- toYaml $values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # kubelet's sockets belong to root.
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if or $privileged $mig }}
            privileged: true
            {{- else }}
            {{- if not $limitsDir }}
            seLinuxOptions: {type: spc_t}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            {{- else }}
            # Its files take its level, and every container must be able to read them.
            seLinuxOptions: {type: spc_t, level: s0}
            # A container can change the mode of its state file. Only an administrator may set the driver's limit.
            {{- if $driverLimit }}
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE, SYS_ADMIN]}
            {{- else }}
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
            allowPrivilegeEscalation: false
            {{- end }}
            {{- end }}
            {{- end }}
          volumeMounts:
            - {name: settings, mountPath: /etc/gpuslice/settings, readOnly: true}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- if $privileged }}
            # With propagation, because the GPU Operator mounts its driver after the plugin has started.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: host-cdi, mountPath: /host/run/cdi}
            {{- else }}
            # To read how the container runtime is configured, and warn when it would hand out no card.
            - {name: host-etc, mountPath: /host/etc, readOnly: true}
            - {name: host-usr-local, mountPath: /host/usr/local, readOnly: true}
            - {name: host-cdi, mountPath: /host/run/cdi, readOnly: true}
            {{- end }}
            {{- with $limitsDir }}
            - {name: limits, mountPath: {{ print "/host/" . | clean | quote }}}
            {{- end }}
            {{- if $driverLimit }}
            - {name: host-cgroups, mountPath: /host/sys/fs/cgroup}
            {{- end }}
            {{- with $values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: settings
          configMap: {name: {{ .Release.Name }}-settings}
        # kubelet keeps this folder here, whatever its --root-dir.
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ print $values.kubeletDir "/pod-resources" | clean | quote }}, type: Directory}
        {{- if $privileged }}
        - name: host
          hostPath: {path: /}
        {{- else }}
        - name: host-etc
          hostPath: {path: /etc}
        - name: host-usr-local
          hostPath: {path: /usr/local}
        {{- end }}
        - name: host-cdi
          hostPath: {path: /run/cdi, type: DirectoryOrCreate}
        {{- with $limitsDir }}
        - name: limits
          hostPath: {path: {{ clean . | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $driverLimit }}
        - name: host-cgroups
          hostPath: {path: /sys/fs/cgroup}
        {{- end }}
        {{- with $values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
