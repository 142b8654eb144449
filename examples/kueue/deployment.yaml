# Two replicas of 4 GiB. Kueue admits each pod by itself, and charges 8 GiB in all.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: embed
  labels:
    kueue.x-k8s.io/queue-name: research
spec:
  replicas: 2
  selector:
    matchLabels: {app: embed}
  template:
    metadata:
      labels: {app: embed}
    spec:
      containers:
        - name: server
          image: nvidia/cuda:12.8.1-base-ubuntu24.04
          command: [sleep, infinity]
          resources:
            limits:
              nvidia.com/gpumem: 4096
          securityContext: # for Pod Security `restricted`; gpuslice does not need it
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
