# Two pods of 6 GiB and 30 cores. Kueue admits both or neither, and charges 12 GiB and 60 cores.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  labels:
    kueue.x-k8s.io/queue-name: research
spec:
  parallelism: 2
  completions: 2
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: nvidia/cuda:12.8.1-base-ubuntu24.04
          command: [sleep, "600"]
          resources:
            limits:
              nvidia.com/gpumem: 6144 # in MiB, since Kueue would misread 6Gi
              nvidia.com/gpucores: 30
          securityContext: # for Pod Security `restricted`; gpuslice does not need it
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
