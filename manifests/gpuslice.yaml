# Rendered from manifests/chart by `make manifests`, with default values, for Kubernetes 1.34.3.
# Before you apply it, replace localhost/gpuslice with your image, and give kube-scheduler your cluster's version.
# Below Kubernetes 1.30 the hooks must differ, so use Helm there.
apiVersion: v1
kind: Namespace
metadata:
  name: gpuslice-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpuslice
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
    - scopeName: PriorityClass
      operator: In
      values:
      - system-cluster-critical
      - system-node-critical
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpuslice-scheduler
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/instance: gpuslice
      app.kubernetes.io/component: scheduler
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuslice-device-plugin
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuslice-scheduler
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
---
apiVersion: v1
kind: Secret
type: Opaque
metadata:
  name: gpuslice-tls
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuslice-scheduler
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
data:
  kube-scheduler.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    leaderElection:
      leaderElect: true
      resourceName: "gpuslice-scheduler"
      resourceNamespace: "gpuslice-system"
    clientConnection:
      qps: 500
      burst: 1000
    # With sampling, a pod whose only fitting node lies outside the sample stays Pending.
    percentageOfNodesToScore: 100
    # The allocator wakes a waiting pod only when it fits, so backing off further only delays it.
    podInitialBackoffSeconds: 1
    podMaxBackoffSeconds: 1
    profiles:
      - schedulerName: "gpuslice"
        plugins:
          # Not under `score`, where Kubernetes 1.25 would run each plugin twice and fail on the result.
          multiPoint:
            # Twenty times the usual weights, so that a user's preference beats the extender's.
            enabled:
              - {name: NodeAffinity, weight: 40}
              - {name: InterPodAffinity, weight: 40}
              - {name: PodTopologySpread, weight: 40}
              - {name: TaintToleration, weight: 60}
            # It would refuse every node to a pod that names nvidia.com/gpu, once a DeviceClass answers for that name.
            disabled:
              - {name: DynamicResources}
        pluginConfig:
          # A sample would usually miss the node where a card is free, or has just been freed for the pod.
          - {name: DefaultPreemption, args: {minCandidateNodesPercentage: 100}}
      - schedulerName: "gpuslice-dra"
        plugins:
          # Not under `score`, where Kubernetes 1.25 would run each plugin twice and fail on the result.
          multiPoint:
            # Twenty times the usual weights, so that a user's preference beats the extender's.
            enabled:
              - {name: NodeAffinity, weight: 40}
              - {name: InterPodAffinity, weight: 40}
              - {name: PodTopologySpread, weight: 40}
              - {name: TaintToleration, weight: 60}
        pluginConfig:
          # A sample would usually miss the node where a card is free, or has just been freed for the pod.
          - {name: DefaultPreemption, args: {minCandidateNodesPercentage: 100}}
    extenders:
      - urlPrefix: http://127.0.0.1:8888
        prioritizeVerb: prioritize
        bindVerb: bind
        weight: 2
        nodeCacheCapable: true
        httpTimeout: 30s
        managedResources:
          - {name: "nvidia.com/gpu", ignoredByScheduler: true}
          - {name: "nvidia.com/gpucores", ignoredByScheduler: true}
          - {name: "nvidia.com/gpumem", ignoredByScheduler: true}
          - {name: "nvidia.com/gpumem-percentage", ignoredByScheduler: true}
          - {name: "nvidia.com/priority", ignoredByScheduler: true}
          - {name: "gpuslice.io/slot", ignoredByScheduler: true}
          - {name: "gpuslice.io/total-memory", ignoredByScheduler: true}
      # Filters every pod, not only those with a GPU: without DynamicResources, claims would go unallocated.
      - urlPrefix: http://127.0.0.1:8888
        filterVerb: filter
        # For every pod too, since any could evict one member of a gang.
        preemptVerb: preempt
        nodeCacheCapable: true
        httpTimeout: 30s
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuslice-settings
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
data:
  settings.yaml: |
    {}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-device-plugin
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
rules:
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - nodes
  verbs:
  - list
  - watch
  - patch
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - node.k8s.io
  resources:
  - runtimeclasses
  verbs:
  - get
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceslices
  verbs:
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - namespaces
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-scheduler
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
rules:
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - get
  - list
  - watch
  - patch
- apiGroups:
  - ''
  resources:
  - pods/binding
  - events
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - nodes
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - resourcequotas
  verbs:
  - list
  - watch
- apiGroups:
  - apps
  resources:
  - deployments
  verbs:
  - get
- apiGroups:
  - scheduling.k8s.io
  resources:
  - priorityclasses
  verbs:
  - list
  - watch
- apiGroups:
  - resource.k8s.io
  resources:
  - deviceclasses
  verbs:
  - list
  - watch
- apiGroups:
  - scheduling.k8s.io
  - scheduling.x-k8s.io
  - scheduling.sigs.k8s.io
  - scheduling.volcano.sh
  resources:
  - podgroups
  verbs:
  - list
  - watch
- apiGroups:
  - scheduling.k8s.io
  resources:
  - workloads
  verbs:
  - list
  - watch
- apiGroups:
  - ''
  resources:
  - pods/eviction
  verbs:
  - create
- apiGroups:
  - policy
  resources:
  - poddisruptionbudgets
  verbs:
  - list
- apiGroups:
  - authorization.k8s.io
  resources:
  - subjectaccessreviews
  verbs:
  - create
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - mutatingwebhookconfigurations
  - validatingwebhookconfigurations
  resourceNames:
  - gpuslice
  verbs:
  - list
  - watch
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-device-plugin
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuslice-device-plugin
subjects:
- kind: ServiceAccount
  name: gpuslice-device-plugin
  namespace: gpuslice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-scheduler
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuslice-scheduler
subjects:
- kind: ServiceAccount
  name: gpuslice-scheduler
  namespace: gpuslice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-scheduler-kube
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:kube-scheduler
subjects:
- kind: ServiceAccount
  name: gpuslice-scheduler
  namespace: gpuslice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-scheduler-volumes
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:volume-scheduler
subjects:
- kind: ServiceAccount
  name: gpuslice-scheduler
  namespace: gpuslice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-moves
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
rules:
- apiGroups:
  - ''
  resources:
  - configmaps
  resourceNames:
  - gpuslice-moves
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ''
  resources:
  - configmaps
  resourceNames:
  - gpuslice-settings
  verbs:
  - get
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  resourceNames:
  - gpuslice-scheduler
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-scheduler
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  resourceNames:
  - gpuslice-scheduler
  verbs:
  - get
  - update
- apiGroups:
  - ''
  resources:
  - configmaps
  resourceNames:
  - gpuslice-moves
  verbs:
  - get
  - list
  - watch
  - create
  - patch
- apiGroups:
  - ''
  resources:
  - configmaps
  resourceNames:
  - gpuslice-settings
  verbs:
  - get
- apiGroups:
  - ''
  resources:
  - pods/proxy
  verbs:
  - get
- apiGroups:
  - ''
  resources:
  - secrets
  resourceNames:
  - gpuslice-tls
  verbs:
  - create
  - list
  - watch
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-tenants
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
rules:
- apiGroups:
  - ''
  resources:
  - configmaps
  resourceNames:
  - gpuslice-settings
  verbs:
  - get
- apiGroups:
  - ''
  resources:
  - services/proxy
  resourceNames:
  - gpuslice:usage
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuslice-scheduler
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuslice-scheduler
subjects:
- kind: ServiceAccount
  name: gpuslice-scheduler
  namespace: gpuslice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuslice-tenants
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuslice-tenants
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: system:authenticated
---
apiVersion: v1
kind: Service
metadata:
  name: gpuslice
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
    app.kubernetes.io/component: scheduler
spec:
  selector:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/component: scheduler
  ports:
  - name: webhook
    port: 443
    targetPort: webhook
  - name: status
    port: 8080
    targetPort: status
  - name: usage
    port: 9403
    targetPort: usage
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuslice-device-plugin
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
    app.kubernetes.io/component: device-plugin
spec:
  updateStrategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/instance: gpuslice
      app.kubernetes.io/component: device-plugin
  template:
    metadata:
      labels:
        app.kubernetes.io/component: device-plugin
        app.kubernetes.io/instance: gpuslice
        app.kubernetes.io/name: gpuslice
        app.kubernetes.io/version: 0.1.0
      annotations:
        checksum/settings: 44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a
    spec:
      serviceAccountName: gpuslice-device-plugin
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false
      hostPID: true
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - key: nvidia.com/gpu
        operator: Exists
      - effect: NoSchedule
        key: sku
        operator: Equal
        value: gpu
      - key: CriticalAddonsOnly
        operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: gpuslice.io/enabled
                operator: In
                values:
                - 'true'
              - key: nvidia.com/gpu.deploy.operator-validator
                operator: NotIn
                values:
                - paused-for-driver-upgrade
            - matchExpressions:
              - key: nvidia.com/gpu.present
                operator: In
                values:
                - 'true'
              - key: gpuslice.io/enabled
                operator: NotIn
                values:
                - 'false'
              - key: nvidia.com/gpu.deploy.operator-validator
                operator: NotIn
                values:
                - paused-for-driver-upgrade
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-10de.present
                operator: In
                values:
                - 'true'
              - key: gpuslice.io/enabled
                operator: NotIn
                values:
                - 'false'
              - key: nvidia.com/gpu.deploy.operator-validator
                operator: NotIn
                values:
                - paused-for-driver-upgrade
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-0302_10de.present
                operator: In
                values:
                - 'true'
              - key: gpuslice.io/enabled
                operator: NotIn
                values:
                - 'false'
              - key: nvidia.com/gpu.deploy.operator-validator
                operator: NotIn
                values:
                - paused-for-driver-upgrade
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-0300_10de.present
                operator: In
                values:
                - 'true'
              - key: gpuslice.io/enabled
                operator: NotIn
                values:
                - 'false'
              - key: nvidia.com/gpu.deploy.operator-validator
                operator: NotIn
                values:
                - paused-for-driver-upgrade
      containers:
      - name: device-plugin
        image: localhost/gpuslice:0.1.0
        imagePullPolicy: IfNotPresent
        args:
        - device-plugin
        - --config=/etc/gpuslice/settings/settings.yaml
        - --host-root=/host
        - --listen-host=
        - --status-port=9402
        - --log-level=info
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        - name: NVIDIA_VISIBLE_DEVICES
          value: void
        ports:
        - name: status
          containerPort: 9402
        startupProbe:
          httpGet:
            path: /healthz
            port: status
          periodSeconds: 1
          timeoutSeconds: 3
          failureThreshold: 180
        readinessProbe:
          httpGet:
            path: /readyz
            port: status
          periodSeconds: 5
          timeoutSeconds: 3
        livenessProbe:
          httpGet:
            path: /healthz
            port: status
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
        resources:
          requests:
            cpu: 20m
            memory: 128Mi
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          runAsUser: 0
          readOnlyRootFilesystem: true
          privileged: true
        volumeMounts:
        - name: settings
          mountPath: /etc/gpuslice/settings
          readOnly: true
        - name: device-plugins
          mountPath: /var/lib/kubelet/device-plugins
        - name: pod-resources
          mountPath: /var/lib/kubelet/pod-resources
          readOnly: true
        - name: host
          mountPath: /host
          readOnly: true
          mountPropagation: HostToContainer
        - name: host-cdi
          mountPath: /host/run/cdi
      volumes:
      - name: settings
        configMap:
          name: gpuslice-settings
      - name: device-plugins
        hostPath:
          path: /var/lib/kubelet/device-plugins
          type: Directory
      - name: pod-resources
        hostPath:
          path: /var/lib/kubelet/pod-resources
          type: Directory
      - name: host
        hostPath:
          path: /
      - name: host-cdi
        hostPath:
          path: /run/cdi
          type: DirectoryOrCreate
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuslice-scheduler
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
    app.kubernetes.io/component: scheduler
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/instance: gpuslice
      app.kubernetes.io/component: scheduler
  template:
    metadata:
      labels:
        app.kubernetes.io/component: scheduler
        app.kubernetes.io/instance: gpuslice
        app.kubernetes.io/name: gpuslice
        app.kubernetes.io/version: 0.1.0
      annotations:
        checksum/settings: 44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a
        checksum/kube-scheduler: 879da4b8873fb31a7630d0e569a808d6b9ab0a3ebb9c7c8929075880e0ecda9f
        kubectl.kubernetes.io/default-container: serve
    spec:
      serviceAccountName: gpuslice-scheduler
      priorityClassName: system-cluster-critical
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: gpuslice
                  app.kubernetes.io/instance: gpuslice
                  app.kubernetes.io/component: scheduler
          - weight: 50
            podAffinityTerm:
              topologyKey: topology.kubernetes.io/zone
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: gpuslice
                  app.kubernetes.io/instance: gpuslice
                  app.kubernetes.io/component: scheduler
      containers:
      - name: serve
        image: localhost/gpuslice:0.1.0
        imagePullPolicy: IfNotPresent
        args:
        - serve
        - --config=/etc/gpuslice/settings/settings.yaml
        - --release=gpuslice
        - --namespace=gpuslice-system
        - --listen-host=
        - --webhook-port=8443
        - --status-port=8080
        - --usage-port=9403
        - --extender-port=8888
        - --drain-seconds=5
        - --log-level=info
        ports:
        - name: webhook
          containerPort: 8443
        - name: status
          containerPort: 8080
        - name: usage
          containerPort: 9403
        startupProbe:
          httpGet:
            path: /healthz
            port: status
          periodSeconds: 1
          timeoutSeconds: 3
          failureThreshold: 120
        readinessProbe:
          httpGet:
            path: /readyz
            port: status
          periodSeconds: 2
          timeoutSeconds: 3
          failureThreshold: 2
        livenessProbe:
          httpGet:
            path: /healthz
            port: status
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 6
        resources:
          requests:
            cpu: 100m
            memory: 192Mi
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: settings
          mountPath: /etc/gpuslice/settings
          readOnly: true
      - name: kube-scheduler
        image: registry.k8s.io/kube-scheduler:v1.34.3
        imagePullPolicy: IfNotPresent
        command:
        - kube-scheduler
        args:
        - --config=/etc/gpuslice/kube-scheduler/kube-scheduler.yaml
        - --secure-port=0
        startupProbe:
          httpGet:
            path: /healthz
            port: 8080
          periodSeconds: 1
          timeoutSeconds: 3
          failureThreshold: 120
        livenessProbe:
          httpGet:
            path: /healthz
            port: 8080
          periodSeconds: 3
          timeoutSeconds: 3
          failureThreshold: 4
        resources:
          requests:
            cpu: 100m
            memory: 128Mi
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: kube-scheduler
          mountPath: /etc/gpuslice/kube-scheduler
          readOnly: true
      volumes:
      - name: settings
        configMap:
          name: gpuslice-settings
      - name: kube-scheduler
        configMap:
          name: gpuslice-scheduler
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpuslice
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
webhooks:
- name: gpu-pods.gpuslice.io
  admissionReviewVersions:
  - v1
  sideEffects: None
  failurePolicy: Fail
  timeoutSeconds: 10
  reinvocationPolicy: IfNeeded
  clientConfig:
    service:
      name: gpuslice
      namespace: gpuslice-system
      port: 443
      path: /mutate
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    operations:
    - CREATE
    resources:
    - pods
  matchConditions:
  - name: gpu-pod
    expression: |-
      object.?metadata.?annotations[?'gpuslice.io/allocation'].hasValue()
      || ((has(object.spec.containers) && object.spec.containers != null ? object.spec.containers : []) + object.spec.?initContainers.orValue([])).exists(c,
        [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(m, m.exists(k, k.startsWith('gpuslice.io/'))))
      || ((has(object.spec.containers) && object.spec.containers != null ? object.spec.containers : []) + object.spec.?initContainers.orValue([])).exists(c,
        [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(m, m.exists(k, k in ["nvidia.com/gpucores","nvidia.com/gpumem","nvidia.com/gpumem-percentage","nvidia.com/priority"])))
  - name: not-a-mirror-pod
    expression: '!object.?metadata.?annotations[?''kubernetes.io/config.mirror''].hasValue()'
- name: late-requests.gpuslice.io
  admissionReviewVersions:
  - v1
  sideEffects: None
  failurePolicy: Ignore
  timeoutSeconds: 2
  reinvocationPolicy: IfNeeded
  clientConfig:
    service:
      name: gpuslice
      namespace: gpuslice-system
      port: 443
      path: /mutate/fail-open
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    operations:
    - CREATE
    resources:
    - pods
  matchConditions:
  - name: not-a-mirror-pod
    expression: '!object.?metadata.?annotations[?''kubernetes.io/config.mirror''].hasValue()'
  - name: not-part-of-gpuslice
    expression: |-
      request.?namespace.orValue('') != "gpuslice-system"
      || object.?metadata.?labels[?'app.kubernetes.io/name'].orValue('') != 'gpuslice'
  - name: not-routed-yet
    expression: |-
      !((has(object.spec.containers) && object.spec.containers != null ? object.spec.containers : []) + object.spec.?initContainers.orValue([])).exists(c,
        [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(m, m.exists(k, k.startsWith('gpuslice.io/'))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: gpuslice
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
webhooks:
- name: gpu-pods.gpuslice.io
  admissionReviewVersions:
  - v1
  sideEffects: None
  failurePolicy: Fail
  timeoutSeconds: 10
  clientConfig:
    service:
      name: gpuslice
      namespace: gpuslice-system
      port: 443
      path: /validate
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    operations:
    - CREATE
    resources:
    - pods
  matchConditions:
  - name: gpu-pod
    expression: |-
      object.?metadata.?annotations[?'gpuslice.io/allocation'].hasValue()
      || ((has(object.spec.containers) && object.spec.containers != null ? object.spec.containers : []) + object.spec.?initContainers.orValue([])).exists(c,
        [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(m, m.exists(k, k.startsWith('gpuslice.io/'))))
      || ((has(object.spec.containers) && object.spec.containers != null ? object.spec.containers : []) + object.spec.?initContainers.orValue([])).exists(c,
        [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(m, m.exists(k, k in ["nvidia.com/gpucores","nvidia.com/gpumem","nvidia.com/gpumem-percentage","nvidia.com/priority"])))
  - name: not-a-mirror-pod
    expression: '!object.?metadata.?annotations[?''kubernetes.io/config.mirror''].hasValue()'
- name: allocation-record.gpuslice.io
  admissionReviewVersions:
  - v1
  sideEffects: None
  failurePolicy: Fail
  timeoutSeconds: 10
  clientConfig:
    service:
      name: gpuslice
      namespace: gpuslice-system
      port: 443
      path: /validate
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    operations:
    - UPDATE
    resources:
    - pods
    - pods/status
  - apiGroups:
    - ''
    apiVersions:
    - v1
    operations:
    - CREATE
    resources:
    - pods/binding
    - bindings
  matchConditions:
  - name: by-someone-else
    expression: request.userInfo.?username.orValue('') != "system:serviceaccount:gpuslice-system:gpuslice-scheduler"
  - name: changes-the-record
    expression: |-
      oldObject == null
        ? object.?metadata.?annotations[?'gpuslice.io/allocation'].hasValue()
        : object.?metadata.?annotations[?'gpuslice.io/allocation'] != oldObject.?metadata.?annotations[?'gpuslice.io/allocation']
- name: other-pods.gpuslice.io
  admissionReviewVersions:
  - v1
  sideEffects: None
  failurePolicy: Ignore
  timeoutSeconds: 5
  clientConfig:
    service:
      name: gpuslice
      namespace: gpuslice-system
      port: 443
      path: /validate/fail-open
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    operations:
    - CREATE
    resources:
    - pods
  matchConditions:
  - name: may-concern-gpus
    expression: |-
      ((has(object.spec.containers) && object.spec.containers != null ? object.spec.containers : []) + object.spec.?initContainers.orValue([])).exists(c,
        [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(m, m.exists(k, k.contains('/'))))
      || ((has(object.spec.containers) && object.spec.containers != null ? object.spec.containers : []) + object.spec.?initContainers.orValue([])).exists(c, c.?env.orValue([]).exists(e, e.?name.orValue('') == 'NVIDIA_VISIBLE_DEVICES'))
      || [object.?metadata].exists(o, [o.?annotations.orValue({}), o.?labels.orValue({})].exists(m, m.exists(k,
        k.matches('(?i)gpu|cuda|vram|nvidia|hami[.]io/|queue|gang|group-|koordinator[.]sh/')
        || k in ["nvidia.com/gpu","nvidia.com/gpucores","nvidia.com/gpumem","nvidia.com/gpumem-percentage","nvidia.com/priority"])))
  - name: not-a-gpu-pod
    expression: |-
      !(object.?metadata.?annotations[?'gpuslice.io/allocation'].hasValue()
      || ((has(object.spec.containers) && object.spec.containers != null ? object.spec.containers : []) + object.spec.?initContainers.orValue([])).exists(c,
        [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(m, m.exists(k, k.startsWith('gpuslice.io/'))))
      || ((has(object.spec.containers) && object.spec.containers != null ? object.spec.containers : []) + object.spec.?initContainers.orValue([])).exists(c,
        [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(m, m.exists(k, k in ["nvidia.com/gpucores","nvidia.com/gpumem","nvidia.com/gpumem-percentage","nvidia.com/priority"]))))
  - name: not-a-mirror-pod
    expression: '!object.?metadata.?annotations[?''kubernetes.io/config.mirror''].hasValue()'
  - name: not-part-of-gpuslice
    expression: |-
      request.?namespace.orValue('') != "gpuslice-system"
      || object.?metadata.?labels[?'app.kubernetes.io/name'].orValue('') != 'gpuslice'
- name: gang-edits.gpuslice.io
  admissionReviewVersions:
  - v1
  sideEffects: None
  failurePolicy: Ignore
  timeoutSeconds: 2
  clientConfig:
    service:
      name: gpuslice
      namespace: gpuslice-system
      port: 443
      path: /validate/fail-open
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    operations:
    - UPDATE
    resources:
    - pods
  matchConditions:
  - name: changes-the-gang
    expression: |-
      ['gpuslice.io/gang', 'gpuslice.io/gang-size'].exists(k,
        object.?metadata.?annotations[?k] != oldObject.?metadata.?annotations[?k])
- name: ephemeral-containers.gpuslice.io
  admissionReviewVersions:
  - v1
  sideEffects: None
  failurePolicy: Ignore
  timeoutSeconds: 5
  clientConfig:
    service:
      name: gpuslice
      namespace: gpuslice-system
      port: 443
      path: /validate/fail-open
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    operations:
    - UPDATE
    resources:
    - pods/ephemeralcontainers
  matchConditions:
  - name: sets-visible-devices
    expression: object.spec.?ephemeralContainers.orValue([]).exists(c, c.?env.orValue([]).exists(e, e.?name.orValue('') ==
      'NVIDIA_VISIBLE_DEVICES'))
- name: workloads.gpuslice.io
  admissionReviewVersions:
  - v1
  sideEffects: None
  failurePolicy: Ignore
  timeoutSeconds: 5
  clientConfig:
    service:
      name: gpuslice
      namespace: gpuslice-system
      port: 443
      path: /validate/fail-open
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - '*'
    operations:
    - CREATE
    - UPDATE
    resources:
    - replicationcontrollers
  - apiGroups:
    - apps
    apiVersions:
    - '*'
    operations:
    - CREATE
    - UPDATE
    resources:
    - deployments
    - statefulsets
    - replicasets
    - daemonsets
  - apiGroups:
    - argoproj.io
    apiVersions:
    - '*'
    operations:
    - CREATE
    - UPDATE
    resources:
    - rollouts
    - workflows
    - cronworkflows
    - workflowtemplates
    - clusterworkflowtemplates
  - apiGroups:
    - batch
    apiVersions:
    - '*'
    operations:
    - CREATE
    - UPDATE
    resources:
    - jobs
    - cronjobs
  - apiGroups:
    - batch.volcano.sh
    apiVersions:
    - '*'
    operations:
    - CREATE
    - UPDATE
    resources:
    - jobs
  - apiGroups:
    - jobset.x-k8s.io
    apiVersions:
    - '*'
    operations:
    - CREATE
    - UPDATE
    resources:
    - jobsets
  - apiGroups:
    - kubeflow.org
    apiVersions:
    - '*'
    operations:
    - CREATE
    - UPDATE
    resources:
    - notebooks
    - pytorchjobs
    - mpijobs
  - apiGroups:
    - leaderworkerset.x-k8s.io
    apiVersions:
    - '*'
    operations:
    - CREATE
    - UPDATE
    resources:
    - leaderworkersets
  - apiGroups:
    - ray.io
    apiVersions:
    - '*'
    operations:
    - CREATE
    - UPDATE
    resources:
    - rayclusters
    - rayservices
    - rayjobs
    - raycronjobs
  - apiGroups:
    - serving.knative.dev
    apiVersions:
    - '*'
    operations:
    - CREATE
    - UPDATE
    resources:
    - services
    - configurations
    - revisions
  - apiGroups:
    - serving.kserve.io
    apiVersions:
    - '*'
    operations:
    - CREATE
    - UPDATE
    resources:
    - inferenceservices
    - servingruntimes
    - clusterservingruntimes
    - llminferenceservices
    - llminferenceserviceconfigs
  - apiGroups:
    - trainer.kubeflow.org
    apiVersions:
    - '*'
    operations:
    - CREATE
    - UPDATE
    resources:
    - trainjobs
    - trainingruntimes
    - clustertrainingruntimes
  matchConditions:
  - name: may-change-pods
    expression: |-
      oldObject == null || request.?dryRun.orValue(false) || !object.?spec.hasValue()
      || object.?spec != oldObject.?spec || object.?metadata.?annotations != oldObject.?metadata.?annotations
  - name: may-concern-gpus
    expression: |-
      !(request.kind.group in ['', 'apps', 'batch']) ? true
      : [object.?metadata, object.?spec.?template.?metadata, object.?spec.?jobTemplate.?metadata, object.?spec.?jobTemplate.?spec.?template.?metadata].exists(o, [o.?annotations.orValue({}), o.?labels.orValue({})].exists(m, m.exists(k,
        k.matches('(?i)gpu|cuda|vram|nvidia|hami[.]io/|queue|gang|group-|koordinator[.]sh/')
        || k in ["nvidia.com/gpu","nvidia.com/gpucores","nvidia.com/gpumem","nvidia.com/gpumem-percentage","nvidia.com/priority"]))) ? true
      : object.?spec.?template.?spec.hasValue() ? (((has(object.spec.template.spec.containers) && object.spec.template.spec.containers != null ? object.spec.template.spec.containers : []) + object.spec.template.spec.?initContainers.orValue([])).exists(c,
        [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(m, m.exists(k, k.contains('/'))))
      || ((has(object.spec.template.spec.containers) && object.spec.template.spec.containers != null ? object.spec.template.spec.containers : []) + object.spec.template.spec.?initContainers.orValue([])).exists(c, c.?env.orValue([]).exists(e, e.?name.orValue('') == 'NVIDIA_VISIBLE_DEVICES')))
      : object.?spec.?jobTemplate.?spec.?template.?spec.hasValue() ? (((has(object.spec.jobTemplate.spec.template.spec.containers) && object.spec.jobTemplate.spec.template.spec.containers != null ? object.spec.jobTemplate.spec.template.spec.containers : []) + object.spec.jobTemplate.spec.template.spec.?initContainers.orValue([])).exists(c,
        [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(m, m.exists(k, k.contains('/'))))
      || ((has(object.spec.jobTemplate.spec.template.spec.containers) && object.spec.jobTemplate.spec.template.spec.containers != null ? object.spec.jobTemplate.spec.template.spec.containers : []) + object.spec.jobTemplate.spec.template.spec.?initContainers.orValue([])).exists(c, c.?env.orValue([]).exists(e, e.?name.orValue('') == 'NVIDIA_VISIBLE_DEVICES')))
      : true
  - name: not-part-of-gpuslice
    expression: |-
      request.?namespace.orValue('') != "gpuslice-system"
      || object.?metadata.?labels[?'app.kubernetes.io/name'].orValue('') != 'gpuslice'
- name: quotas.gpuslice.io
  admissionReviewVersions:
  - v1
  sideEffects: None
  failurePolicy: Ignore
  timeoutSeconds: 2
  clientConfig:
    service:
      name: gpuslice
      namespace: gpuslice-system
      port: 443
      path: /validate/fail-open
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    operations:
    - CREATE
    - UPDATE
    resources:
    - resourcequotas
  matchConditions:
  - name: changes-the-spec
    expression: oldObject == null || request.?dryRun.orValue(false) || object.?spec != oldObject.?spec
  - name: names-an-extended-resource
    expression: object.?spec.?hard.orValue({}).exists(k, k.contains('/') && !k.startsWith('count/'))
- name: scale-previews.gpuslice.io
  admissionReviewVersions:
  - v1
  sideEffects: None
  failurePolicy: Ignore
  timeoutSeconds: 5
  clientConfig:
    service:
      name: gpuslice
      namespace: gpuslice-system
      port: 443
      path: /validate/fail-open
  rules:
  - apiGroups:
    - apps
    apiVersions:
    - v1
    operations:
    - UPDATE
    resources:
    - deployments/scale
    - replicasets/scale
    - statefulsets/scale
  - apiGroups:
    - ''
    apiVersions:
    - v1
    operations:
    - UPDATE
    resources:
    - replicationcontrollers/scale
  matchConditions:
  - name: dry-run
    expression: request.?dryRun.orValue(false)
- name: move-plans.gpuslice.io
  admissionReviewVersions:
  - v1
  sideEffects: None
  failurePolicy: Fail
  timeoutSeconds: 30
  clientConfig:
    service:
      name: gpuslice
      namespace: gpuslice-system
      port: 443
      path: /validate/move-plans
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    operations:
    - CREATE
    - UPDATE
    resources:
    - configmaps
  namespaceSelector:
    matchLabels:
      kubernetes.io/metadata.name: gpuslice-system
  objectSelector:
    matchLabels:
      gpuslice.io/moves: gpuslice
  matchConditions:
  - name: by-someone-else
    expression: request.userInfo.?username.orValue('') != "system:serviceaccount:gpuslice-system:gpuslice-scheduler"
  - name: the-plan
    expression: object.?metadata.?name.orValue('') == 'gpuslice-moves'
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: gpuslice-scheduler
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
spec:
  priorityLevelConfiguration:
    name: leader-election
  matchingPrecedence: 200
  distinguisherMethod:
    type: ByUser
  rules:
  - subjects:
    - kind: ServiceAccount
      serviceAccount:
        name: gpuslice-scheduler
        namespace: gpuslice-system
    resourceRules:
    - apiGroups:
      - coordination.k8s.io
      resources:
      - leases
      verbs:
      - get
      - create
      - update
      namespaces:
      - gpuslice-system
---
apiVersion: v1
kind: PodTemplate
metadata:
  name: gpuslice-verify
  namespace: gpuslice-system
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/instance: gpuslice
    app.kubernetes.io/version: 0.1.0
template:
  spec:
    restartPolicy: Never
    enableServiceLinks: false
    securityContext:
      runAsNonRoot: true
      seccompProfile:
        type: RuntimeDefault
    automountServiceAccountToken: false
    dnsPolicy: Default
    terminationGracePeriodSeconds: 1
    tolerations:
    - operator: Exists
    containers:
    - name: verify
      image: localhost/gpuslice:0.1.0
      imagePullPolicy: IfNotPresent
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop:
          - ALL
      command:
      - python3
      - -m
      - gpuslice.deviceplugin.selfcheck
      - /dev/termination-log
