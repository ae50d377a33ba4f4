{{- $name := include "tusk.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "tusk.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.server.serviceAccountAnnotations }}
---
# It has no rights. It owns the workers' pods, so that they go with the chart.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-worker
  labels: {{- include "tusk.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.workers.serviceAccountAnnotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- include "tusk.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
  # Only events tell why a volume does not mount.
  - {apiGroups: [""], resources: [events], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services], verbs: [list, create, patch, delete]}
  # To check the secrets that a spec names, and to keep those of `tusk create secret` and the workers' tokens.
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, patch, delete]}
  - {apiGroups: [""], resources: [serviceaccounts], resourceNames: [{{ $name }}-worker], verbs: [get]}
  {{- if .Values.pipelineResources }}
  - {apiGroups: [tusk.dev], resources: [pipelines], verbs: [list, watch]}
  - {apiGroups: [tusk.dev], resources: [pipelines/status], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "tusk.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
