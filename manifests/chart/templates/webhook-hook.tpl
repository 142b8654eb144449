{{/*
One hook, from a dict: root, name, route (mutate or validate), failClosed, rules, conditions (name -> CEL),
patience (seconds to wait before failing open), and seconds (in place of webhook.timeoutSeconds).

Without match conditions (before Kubernetes 1.30) a hook sees every pod, so it fails open, and only selectors can spare
our own. Those combine by "and", so "not both our namespace and our label" takes two copies of the hook.
*/}}
{{- define "gpuslice.hook" -}}
{{- if include "gpuslice.hasMatchConditions" .root }}
{{ include "gpuslice.hookBody" . }}
  matchConditions:
  {{- range $name, $expression := .conditions }}
    - name: {{ $name }}
      expression: |-
        {{- $expression | nindent 8 }}
  {{- end }}
{{- else }}
{{- $open := merge (dict "open" true) . }}
{{ include "gpuslice.hookBody" $open }}
  namespaceSelector:
    matchExpressions:
      - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ quote .root.Release.Namespace }}]}
{{ include "gpuslice.hookBody" (merge (dict "name" (printf "own-namespace.%s" .name)) $open) }}
  namespaceSelector:
    matchExpressions:
      - {key: kubernetes.io/metadata.name, operator: In, values: [{{ quote .root.Release.Namespace }}]}
  objectSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: NotIn, values: [gpuslice]}
{{- end }}
{{- end }}

{{- define "gpuslice.hookBody" -}}
{{- $closed := and .failClosed (not .open) -}}
{{- $path := printf "/%s" .route -}}
{{- if not $closed }}{{ $path = printf "%s/fail-open" $path }}{{ end -}}
{{- $timeout := .seconds | default .root.Values.webhook.timeoutSeconds | int -}}
- name: {{ .name }}.gpuslice.io
  admissionReviewVersions: [v1]
  sideEffects: None
  failurePolicy: {{ if $closed }}Fail{{ else }}Ignore{{ end }}
  {{- /* A hung server delays whatever a hook that fails open matches by this long. */}}
  timeoutSeconds: {{ if $closed }}{{ $timeout }}{{ else }}{{ min $timeout (.patience | default 5) }}{{ end }}
  {{- if eq .route "mutate" }}
  reinvocationPolicy: IfNeeded
  {{- end }}
  clientConfig:
    {{- include "gpuslice.webhookClient" (list .root $path) | trim | nindent 4 }}
  rules:
  {{- range .rules }}
    - {{ toJson . }}
  {{- end }}
{{- end }}
