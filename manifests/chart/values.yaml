# The gpuslice settings file, key for key. A change rolls the pods.
settings: {}

# Replaces the registry of every image, for a mirror.
imageRegistry: ""
imagePullSecrets: []

# Built from the project's Dockerfile. There is no published image, so name the registry that you pushed it to.
image:
  registry: localhost
  repository: gpuslice
  # Default: the chart's appVersion.
  tag: ""
  # Wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent

# Who may read the settings, and ask what their own pods use, as `gpuslice top` does. With [], only administrators.
tenantGroups: [system:authenticated]

# debug, info, warning or error.
logLevel: info

# The Deployment whose pods run `gpuslice serve` beside a stock kube-scheduler.
scheduler:
  replicas: 2
  priorityClassName: system-cluster-critical
  # How long a stopping replica keeps answering, while the Service takes it out of rotation.
  drainSeconds: 5
  # For a control plane that cannot reach pod addresses, as on EKS with another CNI.
  hostNetwork: false
  webhookPort: 8443
  statusPort: 8080
  # For `gpuslice top`, which calls it through the API server.
  usagePort: 9403
  # On loopback only.
  extenderPort: 8888
  resources:
    requests: {cpu: 100m, memory: 192Mi}
  # Set runAsUser to null where the platform assigns one. On OpenShift the chart leaves it out.
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    seccompProfile: {type: RuntimeDefault}
  podDisruptionBudget: true
  nodeSelector: {}
  tolerations: []
  # Replaces the default, which keeps replicas on different nodes and, where it can, in different zones.
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  env: []

kubeScheduler:
  image:
    registry: registry.k8s.io
    repository: kube-scheduler
    # Default: the cluster's version.
    tag: ""
    digest: ""
    pullPolicy: IfNotPresent
  qps: 500
  burst: 1000
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}

# Its pod is privileged and mounts the node's /, unless settings.plugin.passCardsBy is envvar.
# Left out when settings.devicePlugin names another system's, unless settings.movingToOwnPlugin is set.
devicePlugin:
  # It runs on nodes labelled gpuslice.io/enabled=true, and on those that match any one of these and are not
  # labelled gpuslice.io/enabled=false. With settings.movingToOwnPlugin, only the label counts.
  gpuNodes:
    # NVIDIA GPU Operator
    - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
    # Node Feature Discovery
    - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
    - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
    - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
    - {key: sku, operator: Equal, value: gpu, effect: NoSchedule}
    - {key: CriticalAddonsOnly, operator: Exists}
  # Usually `nvidia`, to have NVIDIA's runtime mount NVML. Needed only with settings.plugin.passCardsBy: envvar.
  runtimeClassName: ""
  priorityClassName: system-node-critical
  # kubelet's --root-dir, which holds pod-resources.
  kubeletDir: /var/lib/kubelet
  statusPort: 9402
  # Nodes updated at once. Each takes no new GPU pod while its plugin restarts.
  maxUnavailable: 1
  resources:
    requests: {cpu: 20m, memory: 128Mi}
  podAnnotations: {}
  podLabels: {}
  env: []
  extraVolumes: []
  extraVolumeMounts: []

# The pods that ask an autoscaler for the nodes of settings.pools. They do nothing, and hold no GPU.
placeholders:
  image:
    registry: registry.k8s.io
    repository: pause
    tag: "3.10"
    digest: ""
    pullPolicy: IfNotPresent
  # Only if a quota requires some. What they request is lost to a pod that needs all of a node.
  resources: {}

webhook:
  # The hook on plans of moves always waits 30.
  timeoutSeconds: 10
  # On both webhook configurations.
  annotations: {}

# The webhook's serving certificate.
tls:
  # selfManaged: gpuslice issues and renews it. certManager: cert-manager does. secret: you do.
  source: selfManaged
  # For certManager. Default: a private CA that this chart declares.
  issuerRef: {}
  # For secret: it holds tls.crt, tls.key and ca.crt, and is valid for <release>.<namespace>.svc.
  secretName: ""
  # The CA in PEM, if the Secret has no ca.crt.
  caBundle: ""

# Objects for the Prometheus Operator.
monitoring:
  podMonitor: false
  prometheusRule: false
  interval: 30s
  # What your Prometheus selects them by, such as {release: kube-prometheus-stack}.
  labels: {}
