# One team's queue: 24 GiB and 200 cores in shares, and one whole card. Kueue needs configuration.yaml first.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: any-card
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: research
spec:
  namespaceSelector: {}
  resourceGroups:
    # Kueue holds back a pod that requests anything which is not listed here.
    - coveredResources: [cpu, memory, gpuslice.io/total-memory, gpuslice.io/total-cores, nvidia.com/gpu]
      flavors:
        - name: any-card
          resources:
            - {name: cpu, nominalQuota: 32}
            - {name: memory, nominalQuota: 128Gi}
            - {name: gpuslice.io/total-memory, nominalQuota: 24Gi}
            - {name: gpuslice.io/total-cores, nominalQuota: 200}
            - {name: nvidia.com/gpu, nominalQuota: 1}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: research
spec:
  clusterQueue: research
