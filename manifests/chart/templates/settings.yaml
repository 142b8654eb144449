{{- /* Clashes that the schema cannot express. `serve` would refuse them too, but only after the hooks are in place. */ -}}
{{- $settings := include "gpuslice.settings" . | fromJson -}}
{{- $bases := list -}}
{{- range $settings.dialects -}}
  {{- if kindIs "string" . }}{{ $bases = append $bases . }}{{ else }}{{ $bases = append $bases .base }}{{ end -}}
{{- end -}}
{{- if not $bases -}}
  {{- fail "settings.dialects: list at least one dialect, such as [hami]" -}}
{{- else if not (include "gpuslice.usesOtherPlugin" .) -}}
  {{- if include "gpuslice.isOn" $settings.movingToOwnPlugin -}}
    {{- fail "settings.movingToOwnPlugin: it needs devicePlugin to name the plugin being replaced" -}}
  {{- end -}}
{{- else if not (has $settings.devicePlugin $bases) -}}
  {{- fail (printf "settings.devicePlugin: %s serves only its own dialect; add it to dialects" $settings.devicePlugin) -}}
{{- end -}}
{{- $enforce := dig "plugin" "enforce" list $settings -}}
{{- if and $enforce (not (include "gpuslice.usesOwnPlugin" .)) -}}
  {{- fail "settings.plugin.enforce: only our own device plugin enforces; remove this key, or set movingToOwnPlugin" -}}
{{- else if and (include "gpuslice.isOn" (dig "plugin" "strictCores" false $settings)) (not (has "compute" $enforce)) -}}
  {{- fail "settings.plugin.strictCores: it needs compute in plugin.enforce; add that, or remove this key" -}}
{{- end -}}
{{- include "gpuslice.checkPools" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuslice.metadata" (list . (printf "%s-settings" .Release.Name)) | nindent 2 }}
data:
  settings.yaml: |
    {{- toYaml (.Values.settings | default dict) | nindent 4 }}
