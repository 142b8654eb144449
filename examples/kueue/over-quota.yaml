# 4 GiB on each of two cards. After job.yaml and deployment.yaml the queue has 4 GiB left, so Kueue holds it back.
apiVersion: batch/v1
kind: Job
metadata:
  name: tune
  labels:
    kueue.x-k8s.io/queue-name: research
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: tune
          image: nvidia/cuda:12.8.1-base-ubuntu24.04
          command: [sleep, "600"]
          resources:
            limits:
              nvidia.com/gpu: 2
              nvidia.com/gpumem: 4096
          securityContext: # for Pod Security `restricted`; gpuslice does not need it
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
