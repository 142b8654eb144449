{{- with .Values.tenantGroups }}
{{- $name := print $.Release.Name "-tenants" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuslice.metadata" (list $ $name) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ $.Release.Name }}-settings]
    verbs: [get]
  # A POST to this one port, which changes nothing, and tells the use of the pods whose UIDs the caller knows.
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: [{{ print (include "gpuslice.name" $) ":usage" | quote }}]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpuslice.metadata" (list $ $name) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  {{- range . }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: {{ quote . }}}
  {{- end }}
{{- end }}
