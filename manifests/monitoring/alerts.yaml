# Prometheus alert rules. They need honor_labels and a `node` label on each target; see docs/tasks/monitoring.md.
groups:
  - name: gpuslice-control
    rules:
      - alert: GpusliceWebhookDown
        expr: absent(gpuslice_ready == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gpuslice replica is ready, so new GPU pods are refused.
          description: Running pods are not affected. Run `gpuslice doctor`. If it finds nothing, Prometheus has stopped scraping gpuslice.
          runbook: docs/troubleshooting.md#gpu-pods-cannot-be-created
      - alert: GpusliceNoLeader
        expr: absent(gpuslice_leader == 1) and on () count(gpuslice_ready == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gpuslice replica binds pods, so new GPU pods stay Pending.
          description: Run `gpuslice doctor`, then read the log of the scheduler pods' kube-scheduler container.
          runbook: docs/troubleshooting.md#no-gpu-pod-is-placed
      - alert: GpusliceReplicaNotReady
        expr: gpuslice_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The gpuslice replica {{ $labels.instance }} is not ready."
          description: Run `gpuslice doctor`. That replica's /readyz says what it waits for.
          runbook: docs/troubleshooting.md#gpu-pods-cannot-be-created
      - alert: GpusliceLedgerStale
        expr: gpuslice_watch_lag_seconds > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The gpuslice replica {{ $labels.instance }} has not seen {{ $labels.resource }} for {{ $value | humanizeDuration }}."
          description: Check that it reaches the API server, and run `gpuslice doctor` to find a missing permission.
          runbook: docs/troubleshooting.md#no-gpu-pod-is-placed
      - alert: GpusliceAdmissionErrors
        expr: sum(increase(gpuslice_admission_reviews_total{outcome="error"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The gpuslice webhook failed on an object, rather than allowing or denying it.
          description: This is a bug. Find the `traceback` in the log of `serve`, and report it with the object.
          runbook: docs/troubleshooting.md#admission-is-slow-or-fails
      - alert: GpusliceAdmissionSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(gpuslice_admission_duration_seconds_bucket[5m]))) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The slowest 1% of gpuslice's admission reviews take {{ $value | humanizeDuration }} or more."
          description: Raise the CPU request in the chart's scheduler.resources, and remove any CPU limit.
          runbook: docs/troubleshooting.md#admission-is-slow-or-fails
      - alert: GpusliceBindingsFail
        expr: sum by (verb) (increase(gpuslice_extender_failures_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The allocator keeps failing kube-scheduler's {{ $labels.verb }} calls."
          description: Run `gpuslice explain` on a Pending GPU pod, and read the warnings in the log of `serve`.
          runbook: docs/troubleshooting.md#no-gpu-pod-is-placed
      - alert: GpusliceCertificateExpiresSoon
        expr: (gpuslice_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The gpuslice webhook's certificate expires in {{ $value | humanizeDuration }}, and then GPU pods are refused."
          description: Read why in the log of `serve`. If the certificate is your own or cert-manager's, renew it there.
          runbook: docs/troubleshooting.md#the-certificate-is-not-renewed-or-not-trusted
      - alert: GpusliceCertificateUpkeepFails
        expr: gpuslice_certificate_upkeep_failing == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The gpuslice replica {{ $labels.instance }} cannot renew or load its certificate, or inject its CA."
          description: Read why in its log, and run `gpuslice doctor` to find a missing permission.
          runbook: docs/troubleshooting.md#the-certificate-is-not-renewed-or-not-trusted
      - alert: GpusliceCaBundleContested
        expr: sum(increase(gpuslice_ca_bundle_writes_total[15m])) > 6
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Something keeps overwriting the gpuslice webhook's CA bundle, and calls fail each time.
          description: Make your GitOps tool or CA injector leave caBundle in both webhook configurations alone.
          runbook: docs/troubleshooting.md#the-certificate-is-not-renewed-or-not-trusted
      - alert: GpusliceSettingsDiffer
        expr: count(count by (settings_digest) (gpuslice_info)) > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The gpuslice replicas run with different settings.
          description: Run `gpuslice doctor`, which names what to restart or which rollout is stuck.
          runbook: docs/troubleshooting.md#components-have-different-settings
      - alert: GpuslicePodsWaitLong
        expr: max(gpuslice_longest_wait_seconds) > 1800
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "A pod has waited {{ $value | humanizeDuration }} for GPU room."
          description: Run `gpuslice status` to see who waits and who holds the cards; add cards or shrink requests.
          runbook: docs/troubleshooting.md#one-pod-stays-pending

  - name: gpuslice-nodes
    rules:
      - alert: GpusliceCardOverbooked
        expr: max by (node, uuid) (gpuslice_card_memory_granted_bytes - gpuslice_card_memory_capacity_bytes) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Card {{ $labels.uuid }} on {{ $labels.node }} has {{ $value | humanize1024 }}B more granted than it offers."
          description: Run `gpuslice doctor` to find a second scheduler, and `gpuslice status` to choose a pod to delete.
          runbook: docs/troubleshooting.md#a-card-is-overbooked
      - alert: GpusliceNodeTakesNoPods
        expr: max by (node) (gpuslice_card_schedulable) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "No card of {{ $labels.node }} takes new pods."
          description: Run `gpuslice doctor`. If you cordoned every card of that node, silence this.
          runbook: docs/troubleshooting.md#a-node-or-card-is-missing
      - alert: GpusliceObjectUnreadable
        expr: max by (kind) (gpuslice_unreadable_objects) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "gpuslice cannot read {{ $value }} {{ $labels.kind }} object(s), which may keep a node's cards out of use."
          description: Run `gpuslice doctor`, which names each one and says whether it closes its node.
          runbook: docs/troubleshooting.md#a-node-or-card-is-missing
      - alert: GpuslicePluginNotRegistered
        expr: gpuslice_plugin_registered == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Kubelet on {{ $labels.node }} is not connected to the gpuslice device plugin."
          description: Read that plugin's log, and check that the chart's devicePlugin.kubeletDir is kubelet's root directory.
          runbook: docs/troubleshooting.md#a-node-or-card-is-missing
      - alert: GpuslicePluginOffersNoCard
        expr: gpuslice_plugin_registered == 1 unless on (node) gpuslice_gpu_healthy
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The gpuslice device plugin on {{ $labels.node }} runs and offers no card."
          description: Run `gpuslice doctor` for the reason. If you left that node's cards to MIG or another plugin, label it gpuslice.io/enabled=false.
          runbook: docs/troubleshooting.md#a-node-or-card-is-missing
      - alert: GpusliceCardUnhealthy
        expr: gpuslice_gpu_healthy == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Card {{ $labels.uuid }} on {{ $labels.node }} is unhealthy and takes no new pod."
          description: Run `gpuslice status` for the reason and its tenants, then reset or replace the card.
          runbook: docs/troubleshooting.md#a-card-is-unhealthy
      - alert: GpuslicePluginRefusesPods
        expr: sum by (node) (increase(gpuslice_plugin_calls_total{outcome="refused"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The gpuslice device plugin on {{ $labels.node }} refused to start a container."
          description: Find the pod with `kubectl get events -A --field-selector reason=GpuRefused`, and run `gpuslice explain` on it.
          runbook: docs/troubleshooting.md#a-pod-fails-on-its-node
      - alert: GpusliceHandoverUnanswered
        expr: sum(increase(gpuslice_handovers_unanswered_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Another system's device plugin did not answer for a pod that gpuslice placed.
          description: Find the node in the events GpuHandoverUnconfirmed, GpuHandoverTimedOut and GpuHandoverBlocked, and read that plugin's log there.
          runbook: docs/troubleshooting.md#a-pod-fails-on-its-node
      - alert: GpusliceContainerOverShare
        expr: gpuslice_container_memory_used_bytes > gpuslice_container_memory_granted_bytes
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Container {{ $labels.container }} of {{ $labels.namespace }}/{{ $labels.pod }} uses {{ $value | humanize1024 }}B of GPU memory, more than its share."
          description: Its neighbours may run out. Have its owner raise the request or cap the program, or set plugin.overuse.evict.
          runbook: docs/troubleshooting.md#a-container-runs-out-of-gpu-memory
      - alert: GpusliceMemoryUsedOutsideKubernetes
        expr: gpuslice_gpu_memory_outside_bytes > 512 * 1024 * 1024
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Processes in no pod use {{ $value | humanize1024 }}B of card {{ $labels.uuid }} on {{ $labels.node }}."
          description: Pods that already share the card may run out, and new ones have less room. Find the processes with `nvidia-smi` and stop them.
          runbook: docs/troubleshooting.md#a-container-runs-out-of-gpu-memory
