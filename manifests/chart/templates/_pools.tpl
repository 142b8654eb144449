{{/* Fails on the clashes among pools that the schema cannot express. */}}
{{- define "gpuslice.checkPools" -}}
{{- $settings := include "gpuslice.settings" . | fromJson -}}
{{- $ours := include "gpuslice.resources" . | fromJson -}}
{{- $pools := $settings.pools | default list -}}
{{- $headroom := $settings.headroomMiB | default 0 | float64 -}}
{{- if and (include "gpuslice.isOn" ($settings.consolidation | default dict).enabled) (not $pools) -}}
  {{- fail "settings.consolidation.enabled: it empties only the nodes of pools; declare one under pools" -}}
{{- end -}}
{{- range $position, $pool := $pools -}}
  {{- $key := printf "settings.pools[%d]" $position -}}
  {{- if le (float64 $pool.memoryMiB) $headroom -}}
    {{- fail (printf "%s.memoryMiB: headroomMiB leaves nothing of it; write the size of one card in MiB" $key) -}}
  {{- else if regexMatch "^[0-9]{1,7}(\\.[0-9]*)?m?$" (toJson $pool.memory | trimAll "\"") -}}
    {{- fail (printf "%s.memory: this is a number of bytes; add a unit, as in 60Gi" $key) -}}
  {{- end -}}
  {{- range $field := list "nodeSelector" "labels" "resources" -}}
    {{- range $name, $_ := get $pool $field | default dict -}}
      {{- if not (regexMatch "^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$" $name) -}}
        {{- fail (printf "%s.%s: %q is not a valid key; write a name such as pool or example.com/pool" $key $field $name) -}}
      {{- else if eq $name "kubernetes.io/hostname" -}}
        {{- fail (printf "%s.%s: %s differs on each node; use a label that all nodes of the pool have" $key $field $name) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- range $label, $_ := $pool.labels -}}
    {{- if hasKey $pool.nodeSelector $label -}}
      {{- fail (printf "%s.labels: %s is in nodeSelector already; remove it here" $key $label) -}}
    {{- end -}}
  {{- end -}}
  {{- range $name, $_ := $pool.resources -}}
    {{- if or (hasKey $ours $name) (has $name (list "cpu" "memory" "gpuslice.io/slot" "gpuslice.io/total-memory")) -}}
      {{- fail (printf "%s.resources: %s follows from other keys of the pool; remove it" $key $name) -}}
    {{- end -}}
  {{- end -}}
  {{- range $pool.tolerations -}}
    {{- if and (eq (.operator | default "") "Exists") .value -}}
      {{- fail (printf "%s.tolerations: the operator Exists takes no value; remove the operator, or the value" $key) -}}
    {{- end -}}
  {{- end -}}
  {{- range $otherPosition, $other := $pools -}}
    {{- if ne $position $otherPosition -}}
      {{- if eq $pool.name $other.name -}}
        {{- fail (printf "settings.pools[%d].name: %s is also the name of pools[%d]; rename one" $otherPosition $pool.name $position) -}}
      {{- end -}}
      {{- $labels := merge dict $other.nodeSelector ($other.labels | default dict) -}}
      {{- $selects := true -}}
      {{- range $label, $value := $pool.nodeSelector -}}
        {{- $selects = and $selects (hasKey $labels $label) (eq (get $labels $label) $value) -}}
      {{- end -}}
      {{- if $selects -}}
        {{- fail (printf "%s.nodeSelector: it also selects the nodes of pool %s; add a label that only those of pool %s have" $key $other.name $pool.name) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
