# Prometheus recording rules for GPU-hours by namespace; see docs/tasks/monitoring.md.
#
# Each evaluation records the GPU-hours since the one before, so `sum_over_time` adds them up over any range.
# The rules read each other's results, and must stay in one group and in this order.
groups:
  - name: gpuslice-gpu-hours
    rules:
      # The replica to believe: of those whose ledger is current, the one scraped last. The `max` of all replicas would
      # count each pod from the first scrape that shows it to the last, which is too long.
      - record: instance:gpuslice_ledger_current:newest
        expr: topk(1, timestamp(gpuslice_ledger_current) and gpuslice_ledger_current == 1)

      # The time that this evaluation accounts for. It includes any gap of up to an hour in which no replica reported.
      - record: cluster:gpuslice_accounted:hours
        expr: |
          (
            max(timestamp(instance:gpuslice_ledger_current:newest))
            - max(last_over_time(cluster:gpuslice_accounted:timestamp_seconds[1h]))
          ) / 3600
      - record: cluster:gpuslice_accounted:timestamp_seconds
        expr: max(timestamp(instance:gpuslice_ledger_current:newest))

      # A scrape without honor_labels moves the tenant's labels to `exported_`. Each `label_replace` moves one back.
      - record: namespace_model:gpuslice_gpus:granted
        expr: |
          max by (namespace, model) (
            label_replace(gpuslice_namespace_gpus_granted, "namespace", "$1", "exported_namespace", "(.+)")
            and on (job, instance) instance:gpuslice_ledger_current:newest
          )

      # What a pod uses of a card, from 0 to 1. `max` counts a plugin that is scraped twice only once, and `topk` keeps
      # a card with two names from failing the rule.
      - record: pod_uuid:gpuslice_memory_used:ratio
        expr: |
          sum by (namespace, pod, uuid) (max by (namespace, pod, container, uuid) (
            label_replace(label_replace(label_replace(gpuslice_container_memory_used_bytes,
              "namespace", "$1", "exported_namespace", "(.+)"),
              "pod", "$1", "exported_pod", "(.+)"),
              "container", "$1", "exported_container", "(.+)")
          ))
          / on (uuid) group_left (model) topk by (uuid) (1, gpuslice_card_memory_capacity_bytes > 0)
      - record: pod_uuid:gpuslice_cores_used:ratio
        expr: |
          sum by (namespace, pod, uuid) (max by (namespace, pod, container, uuid) (
            label_replace(label_replace(label_replace(gpuslice_container_cores_used,
              "namespace", "$1", "exported_namespace", "(.+)"),
              "pod", "$1", "exported_pod", "(.+)"),
              "container", "$1", "exported_container", "(.+)")
          )) / 100

      # The larger of the two, as for a grant. It is absent unless both are known.
      - record: namespace_model:gpuslice_gpus:used
        expr: |
          sum by (namespace, model) (clamp_max(
            pod_uuid:gpuslice_memory_used:ratio + ignoring (model) group_left ()
            clamp_min(pod_uuid:gpuslice_cores_used:ratio - ignoring (model) pod_uuid:gpuslice_memory_used:ratio, 0),
            1
          ))

      - record: namespace_model:gpuslice_gpu_hours:granted
        expr: namespace_model:gpuslice_gpus:granted * on () group_left () cluster:gpuslice_accounted:hours
      - record: namespace_model:gpuslice_gpu_hours:used
        expr: namespace_model:gpuslice_gpus:used * on () group_left () cluster:gpuslice_accounted:hours
