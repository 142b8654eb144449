# A second run like the first. Four cards hold only one of the two.
apiVersion: v1
kind: Service
metadata:
  name: bert
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: bert}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: bert
spec:
  completionMode: Indexed
  parallelism: 3
  completions: 3
  template:
    metadata:
      annotations:
        gpuslice.io/gang-size: "3"
    spec:
      subdomain: bert
      restartPolicy: Never
      containers:
        - name: worker
          image: registry.example/trainer:1 # yours, with PyTorch and train.py
          command:
            - torchrun
            - --nnodes=3
            - --nproc-per-node=1
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=bert-0.bert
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
