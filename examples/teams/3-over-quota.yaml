# A second training run. The cards have room for it, and its team's quota of cores does not.
apiVersion: v1
kind: Pod
metadata:
  name: train-2
  namespace: research
spec:
  containers:
    - name: main
      image: localhost/gpuslice:0.1.0
      command: [python3, /load/load.py, "6144", "60"]
      resources:
        limits:
          nvidia.com/gpumem: 12Gi
          nvidia.com/gpucores: 75
      volumeMounts: [{name: load, mountPath: /load}]
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
  volumes: [{name: load, configMap: {name: load}}]
