# Three teams, each with a namespace and a quota, and one member of the third.
apiVersion: v1
kind: Namespace
metadata:
  name: research
---
# gpuslice honours these two keys: a pod over either is created, and waits.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpu
  namespace: research
spec:
  hard:
    limits.nvidia.com/gpumem: 32Gi
    limits.nvidia.com/gpucores: 100
---
apiVersion: v1
kind: Namespace
metadata:
  name: serving
---
# Kubernetes enforces this key: a pod over it is refused.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpu
  namespace: serving
spec:
  hard:
    requests.gpuslice.io/total-memory: 24Gi
---
apiVersion: v1
kind: Namespace
metadata:
  name: analytics
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpu
  namespace: analytics
spec:
  hard:
    limits.nvidia.com/gpumem: 8Gi
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: analysts
  namespace: analytics
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edit}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: analyst}
