{{- $values := .Values.scheduler -}}
{{- $secret := include "gpuslice.mountedSecret" . -}}
{{- $selector := printf "%s\napp.kubernetes.io/component: scheduler" (include "gpuslice.selector" .) -}}
{{- if lt (list (int $values.webhookPort) (int $values.statusPort) (int $values.usagePort) (int $values.extenderPort) | uniq | len) 4 -}}
  {{- fail "scheduler.webhookPort, statusPort, usagePort and extenderPort: one process listens on all four; make them differ" -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuslice.metadata" (list . (include "gpuslice.scheduler" .)) | nindent 2 }}
    app.kubernetes.io/component: scheduler
spec:
  replicas: {{ int $values.replicas }}
  strategy:
    rollingUpdate:
      {{- if and $values.hostNetwork (gt (int $values.replicas) 1) }}
      # A new pod may need the ports of the one that it replaces.
      maxUnavailable: 1
      {{- else }}
      maxUnavailable: 0
      {{- end }}
      maxSurge: 1
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (fromYaml $selector) (include "gpuslice.labels" . | fromYaml) $values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/settings: {{ toJson .Values.settings | sha256sum | quote }}
        checksum/kube-scheduler: {{ include (print .Template.BasePath "/scheduler-config.yaml") . | sha256sum | quote }}
        kubectl.kubernetes.io/default-container: serve
        {{- with $values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "gpuslice.scheduler" . }}
      priorityClassName: {{ quote $values.priorityClassName }}
      terminationGracePeriodSeconds: {{ add $values.drainSeconds 35 }}
      enableServiceLinks: false
      {{- if $values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      securityContext:
        {{- $security := $values.podSecurityContext | default dict }}
        {{- /* OpenShift assigns a user and refuses any other, so our default goes. One that the operator chose stays. */}}
        {{- if and (include "gpuslice.isOpenShift" .) (eq (int $security.runAsUser) 65532) }}
        {{- $security = omit $security "runAsUser" }}
        {{- end }}
        {{- toYaml $security | nindent 8 }}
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
        {{- if $values.affinity }}
        {{- toYaml $values.affinity | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          # Preferred, so that a cluster of one node can still install and upgrade.
          preferredDuringSchedulingIgnoredDuringExecution:
            {{- range $key, $weight := dict "kubernetes.io/hostname" 100 "topology.kubernetes.io/zone" 50 }}
            - weight: {{ $weight }}
              podAffinityTerm:
                topologyKey: {{ $key }}
                labelSelector:
                  matchLabels:
                    {{- $selector | nindent 20 }}
            {{- end }}
        {{- end }}
      containers:
        - name: serve
          {{- include "gpuslice.image" (list . .Values.image .Chart.AppVersion) | nindent 10 }}
          args:
            - serve
            - --config=/etc/gpuslice/settings/settings.yaml
            - --release={{ .Release.Name }}
            - --namespace={{ .Release.Namespace }}
            # Every address, of both families: a pod may have only IPv6.
            - --listen-host=
            - --webhook-port={{ int $values.webhookPort }}
            - --status-port={{ int $values.statusPort }}
            - --usage-port={{ int $values.usagePort }}
            - --extender-port={{ int $values.extenderPort }}
            - --drain-seconds={{ int $values.drainSeconds }}
            - --log-level={{ .Values.logLevel }}
            {{- if $secret }}
            - --tls-dir=/etc/gpuslice/tls
            {{- end }}
          {{- with $values.env }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: webhook, containerPort: {{ int $values.webhookPort }}}
            - {name: status, containerPort: {{ int $values.statusPort }}}
            - {name: usage, containerPort: {{ int $values.usagePort }}}
          startupProbe:
            httpGet: {path: /healthz, port: status}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthz, port: status}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            {{- toYaml $values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/gpuslice/settings, readOnly: true}
            {{- if $secret }}
            - {name: tls, mountPath: /etc/gpuslice/tls, readOnly: true}
            {{- end }}
        - name: kube-scheduler
          {{- include "gpuslice.image" (list . .Values.kubeScheduler.image (include "gpuslice.kubernetesVersion" .)) | nindent 10 }}
          command: [kube-scheduler]
          args:
            - --config=/etc/gpuslice/kube-scheduler/kube-scheduler.yaml
            - --secure-port=0
            {{- range .Values.kubeScheduler.extraArgs }}
            - {{ quote . }}
            {{- end }}
          # Both probes ask `serve`: a kube-scheduler that outlived its allocator would keep the Lease and place nothing.
          startupProbe:
            httpGet: {path: /healthz, port: {{ int $values.statusPort }}}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: {{ int $values.statusPort }}}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 4
          resources:
            {{- toYaml .Values.kubeScheduler.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kube-scheduler, mountPath: /etc/gpuslice/kube-scheduler, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: {{ .Release.Name }}-settings}
        - name: kube-scheduler
          configMap: {name: {{ include "gpuslice.scheduler" . }}}
        {{- if $secret }}
        - name: tls
          secret: {secretName: {{ quote $secret }}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpuslice.metadata" (list . (include "gpuslice.name" .)) | nindent 2 }}
    app.kubernetes.io/component: scheduler
spec:
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
    - {name: status, port: 8080, targetPort: status}
    - {name: usage, port: 9403, targetPort: usage}
{{- if and $values.podDisruptionBudget (gt (int $values.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gpuslice.metadata" (list . (include "gpuslice.scheduler" .)) | nindent 2 }}
spec:
  maxUnavailable: 1
  {{- if semverCompare ">=1.27.0" (include "gpuslice.kubernetesVersion" .) }}
  # Or replicas that are all broken would block the draining of their nodes.
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- end }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
{{- end }}
