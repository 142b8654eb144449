{{/*
The CEL that decides which requests reach each hook. An expression that fails counts as a failed call, so every optional
field is guarded. Names from the settings enter as JSON strings, which CEL reads as text whatever they hold.
*/}}

{{/*
All the containers of the pod spec given. Mutating hooks run before Kubernetes validates, and there a missing `containers`
is null instead of absent.
*/}}
{{- define "gpuslice.cel.containers" -}}
((has({{ . }}.containers) && {{ . }}.containers != null ? {{ . }}.containers : []) + {{ . }}.?initContainers.orValue([]))
{{- end }}

{{/* Whether a container of the pod spec `spec` has a resource `k` for which `test` holds. */}}
{{- define "gpuslice.cel.anyResource" -}}
{{ include "gpuslice.cel.containers" .spec }}.exists(c,
  [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(m, m.exists(k, {{ .test }})))
{{- end }}

{{- define "gpuslice.cel.setsVisibleDevices" -}}
{{ . }}.exists(c, c.?env.orValue([]).exists(e, e.?name.orValue('') == 'NVIDIA_VISIBLE_DEVICES'))
{{- end }}

{{/* Whether the advisory checks could have anything to say about the pod spec given. */}}
{{- define "gpuslice.cel.mayConcernGpus" -}}
{{ include "gpuslice.cel.anyResource" (dict "spec" . "test" "k.contains('/')") }}
|| {{ include "gpuslice.cel.setsVisibleDevices" (include "gpuslice.cel.containers" .) }}
{{- end }}

{{/*
Whether an annotation or label of one of `objects` could be a GPU request that we do not read. The pattern is that of
webhook/validation/metadata.py. Only for hooks that fail open: most pods that match have nothing to do with GPUs.
*/}}
{{- define "gpuslice.cel.metadataMayConcernGpus" -}}
[{{ join ", " .objects }}].exists(o, [o.?annotations.orValue({}), o.?labels.orValue({})].exists(m, m.exists(k,
  k.matches('(?i)gpu|cuda|vram|nvidia|hami[.]io/|queue|gang|group-|koordinator[.]sh/')
  || k in {{ include "gpuslice.resources" .root | fromJson | keys | sortAlpha | toJson }})))
{{- end }}

{{- define "gpuslice.cel.podMayConcernGpus" -}}
{{ include "gpuslice.cel.mayConcernGpus" "object.spec" }}
|| {{ include "gpuslice.cel.metadataMayConcernGpus" (dict "root" . "objects" (list "object.?metadata")) }}
{{- end }}

{{- define "gpuslice.cel.hasOwnResource" -}}
{{ include "gpuslice.cel.anyResource" (dict "spec" "object.spec" "test" "k.startsWith('gpuslice.io/')") }}
{{- end }}

{{- define "gpuslice.cel.record" -}}
{{ . }}.?metadata.?annotations[?'gpuslice.io/allocation']
{{- end }}

{{/* A new pod that must not be created without us. No label or namespace exempts one, so none can be borrowed. */}}
{{- define "gpuslice.cel.isGpuPod" -}}
{{- $ignored := (include "gpuslice.settings" . | fromJson).ignoredSchedulers | default list -}}
{{- $claimed := include "gpuslice.claimedResources" . | fromJsonArray -}}
{{ include "gpuslice.cel.record" "object" }}.hasValue()
|| {{ include "gpuslice.cel.hasOwnResource" . }}
|| {{ include "gpuslice.cel.anyResource" (dict "spec" "object.spec" "test" (printf "k in %s" (toJson $claimed))) }}
{{- with $ignored }}
  && !(object.spec.?schedulerName.orValue('') in {{ toJson . }})
{{- end }}
{{- end }}

{{- define "gpuslice.cel.isNotMirror" -}}
!object.?metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()
{{- end }}

{{/* The label alone would not do: anyone can write it. */}}
{{- define "gpuslice.cel.isNotPartOfGpuslice" -}}
request.?namespace.orValue('') != {{ toJson .Release.Namespace }}
|| object.?metadata.?labels[?'app.kubernetes.io/name'].orValue('') != 'gpuslice'
{{- end }}

{{- define "gpuslice.cel.isNotAllocator" -}}
request.userInfo.?username.orValue('') != {{ include "gpuslice.allocatorUser" . | toJson }}
{{- end }}

{{- define "gpuslice.cel.changesRecord" -}}
oldObject == null
  ? {{ include "gpuslice.cel.record" "object" }}.hasValue()
  : {{ include "gpuslice.cel.record" "object" }} != {{ include "gpuslice.cel.record" "oldObject" }}
{{- end }}

{{- define "gpuslice.cel.changesGang" -}}
['gpuslice.io/gang', 'gpuslice.io/gang-size'].exists(k,
  object.?metadata.?annotations[?k] != oldObject.?metadata.?annotations[?k])
{{- end }}

{{/* Kubernetes' own kinds are many and busy, so those with nothing for us are filtered here. */}}
{{- define "gpuslice.cel.workloadMayConcernGpus" -}}
{{- $metadata := list "object.?metadata" "object.?spec.?template.?metadata" "object.?spec.?jobTemplate.?metadata" "object.?spec.?jobTemplate.?spec.?template.?metadata" -}}
!(request.kind.group in ['', 'apps', 'batch']) ? true
: {{ include "gpuslice.cel.metadataMayConcernGpus" (dict "root" . "objects" $metadata) }} ? true
: object.?spec.?template.?spec.hasValue() ? ({{ include "gpuslice.cel.mayConcernGpus" "object.spec.template.spec" }})
: object.?spec.?jobTemplate.?spec.?template.?spec.hasValue() ? ({{ include "gpuslice.cel.mayConcernGpus" "object.spec.jobTemplate.spec.template.spec" }})
: true
{{- end }}

{{/* Controllers update their objects all the time, and Argo writes a Workflow's status through the main resource. */}}
{{- define "gpuslice.cel.mayChangePods" -}}
oldObject == null || request.?dryRun.orValue(false) || !object.?spec.hasValue()
|| object.?spec != oldObject.?spec || object.?metadata.?annotations != oldObject.?metadata.?annotations
{{- end }}
