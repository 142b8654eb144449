# Three workers of 20 GiB that start together or not at all. Each finds the first by its name in the Service's domain.
apiVersion: v1
kind: Service
metadata:
  name: resnet
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: resnet}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: resnet
spec:
  completionMode: Indexed
  parallelism: 3
  completions: 3
  template:
    metadata:
      annotations:
        gpuslice.io/gang-size: "3"
    spec:
      subdomain: resnet
      restartPolicy: Never
      containers:
        - name: worker
          image: registry.example/trainer:1 # yours, with PyTorch and train.py
          command:
            - torchrun
            - --nnodes=3
            - --nproc-per-node=1
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=resnet-0.resnet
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
