# A third run, whose priority lets it evict a whole gang.
apiVersion: v1
kind: Service
metadata:
  name: urgent
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: urgent}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: urgent
spec:
  completionMode: Indexed
  parallelism: 3
  completions: 3
  template:
    metadata:
      annotations:
        gpuslice.io/gang-size: "3"
    spec:
      subdomain: urgent
      priorityClassName: deadline
      restartPolicy: Never
      containers:
        - name: worker
          image: registry.example/trainer:1 # yours, with PyTorch and train.py
          command:
            - torchrun
            - --nnodes=3
            - --nproc-per-node=1
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=urgent-0.urgent
            - --master-port=29500
            - train.py
          resources:
            limits:
              nvidia.com/gpumem: 20Gi
          securityContext: # for Pod Security `restricted`; gpuslice does not need it
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
