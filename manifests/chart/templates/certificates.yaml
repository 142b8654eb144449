{{- $name := include "gpuslice.name" . -}}
{{- if and .Values.tls.caBundle (eq .Values.tls.source "selfManaged") }}
{{- fail "tls.caBundle: gpuslice injects its own CA while tls.source is selfManaged; remove one of the two" }}
{{- end }}
{{- if and .Values.tls.secretName (ne .Values.tls.source "secret") }}
{{- fail "tls.secretName: it is used only with tls.source=secret; set that too" }}
{{- end }}
{{- if and .Values.tls.issuerRef (ne .Values.tls.source "certManager") }}
{{- fail "tls.issuerRef: it is used only with tls.source=certManager; set that too" }}
{{- end }}
{{- if eq .Values.tls.source "selfManaged" }}
# `serve` fills it. With no data here an upgrade keeps the certificates, and an uninstall removes them.
apiVersion: v1
kind: Secret
type: Opaque
metadata:
  {{- include "gpuslice.metadata" (list . (print $name "-tls")) | nindent 2 }}
{{- else if eq .Values.tls.source "certManager" }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpuslice.metadata" (list . (include "gpuslice.mountedSecret" .)) | nindent 2 }}
spec:
  secretName: {{ include "gpuslice.mountedSecret" . }}
  dnsNames: [{{ printf "%s.%s.svc" $name .Release.Namespace | quote }}]
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef:
    {{- .Values.tls.issuerRef | default (dict "kind" "Issuer" "name" (print $name "-ca")) | toYaml | nindent 4 }}
{{- if not .Values.tls.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpuslice.metadata" (list . (print $name "-self-signed")) | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpuslice.metadata" (list . (print $name "-ca")) | nindent 2 }}
spec:
  isCA: true
  commonName: {{ $name }}-ca
  secretName: {{ $name }}-ca
  # As cert-manager writes it back, or GitOps tools would report a difference.
  duration: 87600h0m0s
  privateKey: {algorithm: ECDSA, size: 256}
  issuerRef: {kind: Issuer, name: {{ $name }}-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpuslice.metadata" (list . (print $name "-ca")) | nindent 2 }}
spec:
  ca: {secretName: {{ $name }}-ca}
{{- end }}
{{- end }}
