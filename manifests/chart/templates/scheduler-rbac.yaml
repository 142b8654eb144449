{{- $name := include "gpuslice.scheduler" . -}}
{{- $settings := include "gpuslice.settings" . | fromJson -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuslice.metadata" (list . $name) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [pods/binding, events]
    verbs: [create]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  {{- if include "gpuslice.usesOtherPlugin" . }}
  # Another system's plugin expects a lock or a handshake in the node's annotations.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
  # Kubernetes ignores `limits.` keys on GPU memory and cores, so the allocator holds namespaces to them.
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list, watch]
  # To preview `kubectl scale`. kube-scheduler's role lets us read ReplicaSets and the other kinds that scale.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    verbs: [list, watch]
  # For the sizes of gangs. A rule for a kind that the cluster lacks does nothing.
  - apiGroups: [scheduling.k8s.io, scheduling.x-k8s.io, scheduling.sigs.k8s.io, scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [workloads]
    verbs: [list, watch]
  {{- if has "JobSet" (dig "gangsFrom" list $settings | default list) }}
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [list, watch]
  {{- end }}
  # For preemption, a gang that stays partial, and a pod that another system's plugin has not taken up in time.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- if include "gpuslice.isOn" (dig "preemption" true $settings) }}
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list]
  {{- end }}
  # To ask whether the user who stores a plan of moves may evict its pods.
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # To inject the CA bundle.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [{{ include "gpuslice.name" . | quote }}]
    verbs: [list, watch, patch]
{{- /* The built-in roles follow what each version of kube-scheduler needs. */}}
{{- $roles := dict $name $name (print $name "-kube") "system:kube-scheduler" (print $name "-volumes") "system:volume-scheduler" }}
{{- range $binding, $role := $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $binding }}
  labels:
    {{- include "gpuslice.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuslice.metadata" (list . $name) | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
  # The plan of moves, and its owner.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ .Release.Name }}-moves]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ .Release.Name }}-settings]
    verbs: [get]
  {{- if include "gpuslice.isOn" (dig "enabled" false ($settings.consolidation | default dict)) }}
  # What consolidation has done, for the next leader.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ .Release.Name }}-consolidation]
    verbs: [get, create, patch]
  {{- end }}
  {{- if include "gpuslice.usesOwnPlugin" . }}
  # To ask the device plugins what pods use.
  - apiGroups: [""]
    resources: [pods/proxy]
    verbs: [get]
  {{- end }}
  {{- if not (include "gpuslice.mountedSecret" .) }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ .Release.Name }}-tls]
    verbs: [create, list, watch, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpuslice.metadata" (list . $name) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
