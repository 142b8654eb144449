{{- $values := .Values.monitoring -}}
{{- $metadata := include "gpuslice.metadata" (list . (include "gpuslice.name" .)) | fromYaml -}}
{{- $_ := merge $metadata.labels $values.labels -}}
{{- if $values.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuslice.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: status
      interval: {{ $values.interval }}
      # Our `namespace`, `pod` and `container` labels name the tenant, not the pod that is scraped.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], targetLabel: component}
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if $values.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- merge (dict "name" (printf "%s-gpu-hours" $metadata.name)) $metadata | toYaml | nindent 2 }}
spec:
  {{- .Files.Get "files/gpu-hours.yaml" | trim | nindent 2 }}
{{- end }}
