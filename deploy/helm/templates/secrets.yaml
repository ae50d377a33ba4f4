{{- with .Values.store.secretEnv }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tusk.name" $ }}-store
  labels: {{- include "tusk.labels" $ | nindent 4 }}
data:
  {{- range $name, $value := . }}
  {{ $name | quote }}: {{ toString $value | b64enc | quote }}
  {{- end }}
{{- end }}
