# A small pod that would fit on the free card.
apiVersion: v1
kind: Pod
metadata:
  name: small
spec:
  containers:
    - name: main
      image: nvidia/cuda:12.8.1-base-ubuntu24.04
      command: [sleep, infinity]
      resources:
        limits:
          nvidia.com/gpumem: 8Gi
      securityContext: # for Pod Security `restricted`; gpuslice does not need it
        runAsNonRoot: true
        runAsUser: 65532
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
