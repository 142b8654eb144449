{{- if (include "gpuslice.settings" . | fromJson).pools }}
{{- $name := printf "%s-placeholder" .Release.Name }}
{{- $values := .Values.placeholders }}
# Cluster Autoscaler adds no node for a pod below -10. With the default policy, a placeholder would evict GPU pods.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
value: 0
preemptionPolicy: Never
description: For the pods by which gpuslice asks an autoscaler for nodes.
---
# The allocator makes placeholders from this. It owns them, so Kubernetes deletes them with it.
apiVersion: v1
kind: PodTemplate
metadata:
  {{- include "gpuslice.metadata" (list . $name) | nindent 2 }}
template:
  spec:
    {{- include "gpuslice.restrictedPod" . | nindent 4 }}
    priorityClassName: {{ $name }}
    automountServiceAccountToken: false
    terminationGracePeriodSeconds: 0
    containers:
      - name: pause
        {{- include "gpuslice.image" (list . $values.image "3.10") | nindent 8 }}
        resources:
          {{- toYaml $values.resources | nindent 10 }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuslice.metadata" (list . $name) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete]
  - apiGroups: [""]
    resources: [podtemplates]
    resourceNames: [{{ $name }}]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpuslice.metadata" (list . $name) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "gpuslice.scheduler" . }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
