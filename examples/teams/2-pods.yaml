# A pod for each team. The arguments of load.py are the MiB and the cores that it really uses.
apiVersion: v1
kind: Pod
metadata:
  name: train-1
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
---
apiVersion: v1
kind: Pod
metadata:
  name: chat
  namespace: serving
spec:
  containers:
    - name: main
      image: localhost/gpuslice:0.1.0
      command: [python3, /load/load.py, "9216", "10"]
      resources:
        limits:
          nvidia.com/gpumem: 12Gi
          nvidia.com/gpucores: 25
      volumeMounts: [{name: load, mountPath: /load}]
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
  volumes: [{name: load, configMap: {name: load}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: notebook
  namespace: analytics
spec:
  containers:
    - name: main
      image: localhost/gpuslice:0.1.0
      command: [python3, /load/load.py, "1536", "0"]
      resources:
        limits:
          nvidia.com/gpumem: 6Gi
      volumeMounts: [{name: load, mountPath: /load}]
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
  volumes: [{name: load, configMap: {name: load}}]
