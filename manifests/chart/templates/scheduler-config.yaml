apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuslice.metadata" (list . (include "gpuslice.scheduler" .)) | nindent 2 }}
data:
  kube-scheduler.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    leaderElection:
      leaderElect: true
      resourceName: {{ include "gpuslice.scheduler" . | quote }}
      resourceNamespace: {{ .Release.Namespace | quote }}
    clientConnection:
      qps: {{ int .Values.kubeScheduler.qps }}
      burst: {{ int .Values.kubeScheduler.burst }}
    # With sampling, a pod whose only fitting node lies outside the sample stays Pending.
    percentageOfNodesToScore: 100
    # The allocator wakes a waiting pod only when it fits, so backing off further only delays it.
    podInitialBackoffSeconds: 1
    podMaxBackoffSeconds: 1
    profiles:
      {{- range include "gpuslice.ourSchedulers" . | fromJsonArray }}
      - schedulerName: {{ quote . }}
        plugins:
          # Not under `score`, where Kubernetes 1.25 would run each plugin twice and fail on the result.
          multiPoint:
            # Twenty times the usual weights, so that a user's preference beats the extender's.
            enabled:
              - {name: NodeAffinity, weight: 40}
              - {name: InterPodAffinity, weight: 40}
              - {name: PodTopologySpread, weight: 40}
              - {name: TaintToleration, weight: 60}
            {{- if ne (toString .) (include "gpuslice.draScheduler" $) }}
            # It would refuse every node to a pod that names nvidia.com/gpu, once a DeviceClass answers for that name.
            disabled:
              - {name: DynamicResources}
            {{- end }}
        pluginConfig:
          # A sample would usually miss the node where a card is free, or has just been freed for the pod.
          - {name: DefaultPreemption, args: {minCandidateNodesPercentage: 100}}
      {{- end }}
    extenders:
      - urlPrefix: http://127.0.0.1:{{ int .Values.scheduler.extenderPort }}
        prioritizeVerb: prioritize
        bindVerb: bind
        weight: 2
        nodeCacheCapable: true
        httpTimeout: 30s
        managedResources:
          {{- range include "gpuslice.managedResources" . | fromJsonArray }}
          - {name: {{ quote . }}, ignoredByScheduler: true}
          {{- end }}
      # Filters every pod, not only those with a GPU: without DynamicResources, claims would go unallocated.
      - urlPrefix: http://127.0.0.1:{{ int .Values.scheduler.extenderPort }}
        filterVerb: filter
        # For every pod too, since any could evict one member of a gang.
        preemptVerb: preempt
        nodeCacheCapable: true
        httpTimeout: 30s
