{{- $name := print .Release.Name "-moves" -}}
# Bound to nobody. It allows `gpuslice defrag --apply`, for pods that the user may also evict.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuslice.metadata" (list . $name) | nindent 2 }}
rules:
  # With a name, `create` allows a server-side apply of that object, and no POST.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ $name }}]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ .Release.Name }}-settings]
    verbs: [get]
  # To tell a slow move from an allocator that is down.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "gpuslice.scheduler" . }}]
    verbs: [get]
