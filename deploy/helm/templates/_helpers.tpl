{{/* The name of the Deployment and the Service, and the start of all other names. */}}
{{- define "tusk.name" -}}
{{- ternary .Release.Name (printf "%s-tusk" .Release.Name) (contains "tusk" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "tusk.selector" -}}
app.kubernetes.io/name: tusk
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tusk.labels" -}}
{{ include "tusk.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "tusk.authSecret" -}}
{{- .Values.auth.existingSecret | default (printf "%s-auth" (include "tusk.name" .)) -}}
{{- end -}}

{{- define "tusk.claim" -}}
{{- .Values.store.volume.existingClaim | default (printf "%s-store" (include "tusk.name" .)) -}}
{{- end -}}
