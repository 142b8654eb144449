{{- $conditional := include "gpuslice.hasMatchConditions" . }}
{{- $admission := (include "gpuslice.settings" . | fromJson).admission | default dict }}
{{- $core := dict "apiGroups" (list "") "apiVersions" (list "v1") }}
{{- $newPods := list (merge (dict "operations" (list "CREATE") "resources" (list "pods")) $core) }}
{{- $isGpuPod := include "gpuslice.cel.isGpuPod" . }}
{{- $notMirror := include "gpuslice.cel.isNotMirror" . }}
{{- $notOurs := include "gpuslice.cel.isNotPartOfGpuslice" . }}
{{- $gpuPods := dict "root" . "name" "gpu-pods" "failClosed" true "rules" $newPods "conditions" (dict "gpu-pod" $isGpuPod "not-a-mirror-pod" $notMirror) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "gpuslice.name" . }}
  labels:
    {{- include "gpuslice.labels" . | trim | nindent 4 }}
  {{- with include "gpuslice.webhookAnnotations" . | trim }}
  annotations:
    {{- . | nindent 4 }}
  {{- end }}
webhooks:
{{- include "gpuslice.hook" (merge (dict "route" "mutate") $gpuPods) }}
{{- /* The API server calls a hook again only if it called it the first time round. */}}
{{- if and $conditional (or (kindIs "invalid" $admission.lateRequests) (include "gpuslice.isOn" $admission.lateRequests)) }}
{{- include "gpuslice.hook" (dict "root" . "name" "late-requests" "route" "mutate" "patience" 2 "rules" $newPods "conditions" (dict
  "not-routed-yet" (printf "!%s" (include "gpuslice.cel.hasOwnResource" .))
  "not-a-mirror-pod" $notMirror
  "not-part-of-gpuslice" $notOurs)) }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ include "gpuslice.name" . }}
  labels:
    {{- include "gpuslice.labels" . | trim | nindent 4 }}
  {{- with include "gpuslice.webhookAnnotations" . | trim }}
  annotations:
    {{- . | nindent 4 }}
  {{- end }}
webhooks:
{{- include "gpuslice.hook" (merge (dict "route" "validate") $gpuPods) }}

{{- $annotationWrites := list
  (merge (dict "operations" (list "UPDATE") "resources" (list "pods" "pods/status")) $core)
  (merge (dict "operations" (list "CREATE") "resources" (list "pods/binding" "bindings")) $core) }}
{{- include "gpuslice.hook" (dict "root" . "name" "allocation-record" "route" "validate" "failClosed" true "patience" 2 "rules" $annotationWrites "conditions" (dict
  "by-someone-else" (include "gpuslice.cel.isNotAllocator" .)
  "changes-the-record" (include "gpuslice.cel.changesRecord" .))) }}

{{- if $conditional }}
{{- include "gpuslice.hook" (dict "root" . "name" "other-pods" "route" "validate" "rules" $newPods "conditions" (dict
  "may-concern-gpus" (include "gpuslice.cel.podMayConcernGpus" .)
  "not-a-gpu-pod" (printf "!(%s)" $isGpuPod)
  "not-a-mirror-pod" $notMirror
  "not-part-of-gpuslice" $notOurs)) }}
{{- $podUpdates := list (merge (dict "operations" (list "UPDATE") "resources" (list "pods")) $core) }}
{{- include "gpuslice.hook" (dict "root" . "name" "gang-edits" "route" "validate" "patience" 2 "rules" $podUpdates "conditions" (dict
  "changes-the-gang" (include "gpuslice.cel.changesGang" .))) }}
{{- end }}

{{- $debugging := list (merge (dict "operations" (list "UPDATE") "resources" (list "pods/ephemeralcontainers")) $core) }}
{{- include "gpuslice.hook" (dict "root" . "name" "ephemeral-containers" "route" "validate" "rules" $debugging "conditions" (dict
  "sets-visible-devices" (include "gpuslice.cel.setsVisibleDevices" "object.spec.?ephemeralContainers.orValue([])"))) }}

{{- $resources := dict }}
{{- range concat (.Files.Get "files/workloads.yaml" | fromYamlArray) ($admission.workloads | default list) }}
{{- $_ := set $resources .group (append (get $resources .group | default list) .resource | uniq) }}
{{- end }}
{{- $workloads := list }}
{{- range $group, $names := $resources }}
{{- $workloads = append $workloads (dict "apiGroups" (list $group) "apiVersions" (list "*") "operations" (list "CREATE" "UPDATE") "resources" $names) }}
{{- end }}
{{- include "gpuslice.hook" (dict "root" . "name" "workloads" "route" "validate" "rules" $workloads "conditions" (dict
  "may-change-pods" (include "gpuslice.cel.mayChangePods" .)
  "may-concern-gpus" (include "gpuslice.cel.workloadMayConcernGpus" .)
  "not-part-of-gpuslice" $notOurs)) }}

{{- /* Kubernetes keeps a quota's books through resourcequotas/status, which this leaves out. */}}
{{- $quotas := list (merge (dict "operations" (list "CREATE" "UPDATE") "resources" (list "resourcequotas")) $core) }}
{{- include "gpuslice.hook" (dict "root" . "name" "quotas" "route" "validate" "patience" 2 "rules" $quotas "conditions" (dict
  "names-an-extended-resource" "object.?spec.?hard.orValue({}).exists(k, k.contains('/') && !k.startsWith('count/'))"
  "changes-the-spec" "oldObject == null || request.?dryRun.orValue(false) || object.?spec != oldObject.?spec")) }}

{{- if $conditional }}
{{- $scales := list
  (dict "apiGroups" (list "apps") "apiVersions" (list "v1") "operations" (list "UPDATE") "resources" (list "deployments/scale" "replicasets/scale" "statefulsets/scale"))
  (merge (dict "operations" (list "UPDATE") "resources" (list "replicationcontrollers/scale")) $core) }}
{{- include "gpuslice.hook" (dict "root" . "name" "scale-previews" "route" "validate" "rules" $scales "conditions" (dict
  "dry-run" "request.?dryRun.orValue(false)")) }}
{{- end }}

{{- /*
Selectors alone confine this hook, so it fails closed on every version. The allocator ignores the object unless it has the
label, and an update is matched by its old labels and by its new ones. A deletion only withdraws a plan, and is left out.
*/}}
{{- $configMaps := list (merge (dict "operations" (list "CREATE" "UPDATE") "resources" (list "configmaps")) $core) }}
{{ include "gpuslice.hookBody" (dict "root" . "name" "move-plans" "route" "validate/move-plans" "failClosed" true "seconds" 30 "rules" $configMaps) }}
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
  objectSelector:
    matchLabels: {gpuslice.io/moves: {{ quote .Release.Name }}}
{{- if $conditional }}
  matchConditions:
    - name: by-someone-else
      expression: {{ include "gpuslice.cel.isNotAllocator" . | quote }}
    - name: the-plan
      expression: {{ printf "object.?metadata.?name.orValue('') == '%s-moves'" .Release.Name | quote }}
{{- end }}
