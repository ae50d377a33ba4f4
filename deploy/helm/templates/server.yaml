{{- $name := include "tusk.name" . }}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- $health := dict "path" "/healthz" "port" "grpc" "scheme" (ternary "HTTP" "HTTPS" (empty .Values.tls.secretName)) }}
{{- $containerSecurity := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "tusk.labels" . | nindent 4 }}
spec:
  # A store has one server. A second would take it from the first.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "tusk.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tusk.labels" . | nindent 8 }}
        {{- with .Values.server.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        checksum/store: {{ toJson .Values.store.secretEnv | sha256sum }}
        {{- with .Values.server.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      nodeSelector: {{ toJson .Values.server.nodeSelector }}
      tolerations: {{ toJson .Values.server.tolerations }}
      priorityClassName: {{ quote .Values.server.priorityClassName }}
      imagePullSecrets:
        {{- range .Values.imagePullSecrets }}
        - name: {{ quote . }}
        {{- end }}
      securityContext:
        runAsNonRoot: true
        {{- /* OpenShift assigns these from the namespace's range, and refuses others. */}}
        {{- if not (or .Values.server.clusterAssignsUserIds (.Capabilities.APIVersions.Has "security.openshift.io/v1")) }}
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        {{- end }}
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- if not .Values.auth.existingSecret }}
      # A Secret that the chart rendered would get a new key from each render without a cluster.
      initContainers:
        - name: create-auth-secret
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/usr/local/bin/tusk, bootstrap, {{ include "tusk.authSecret" . | quote }}]
          resources: {{ toJson .Values.server.resources }}
          securityContext: {{ toJson $containerSecurity }}
          terminationMessagePolicy: FallbackToLogsOnError
      {{- end }}
      containers:
        - name: tusk
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/usr/local/bin/tusk, serve]
          args:
            - --dir=/data/server
            - {{ printf "--store=%s" (.Values.store.url | default "/data/store") | quote }}
            - --listen=0.0.0.0:1650
            - --s3-listen=0.0.0.0:1600
            - --log-format=json
            - --log-level={{ .Values.server.logLevel }}
            - --runner=kubernetes
            - {{ printf "--worker-image=%s" $image | quote }}
            - --worker-address={{ $name }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
            - --worker-service-account={{ $name }}-worker
            {{- range compact (list $name (printf "%s-store" $name) (include "tusk.authSecret" .) (include "tusk.claim" .) .Values.store.existingSecret .Values.tls.secretName .Values.ingress.tlsSecretName) | uniq }}
            - {{ printf "--private=%s" . | quote }}
            {{- end }}
            {{- range .Values.imagePullSecrets }}
            - {{ printf "--image-pull-secret=%s" . | quote }}
            {{- end }}
            {{- with .Values.workers.imagePullPolicy }}
            - --image-pull-policy={{ . }}
            {{- end }}
            {{- if .Values.pipelineResources }}
            - --pipeline-resources
            {{- end }}
            {{- if .Values.tls.secretName }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
            {{- range .Values.server.allowedBuckets }}
            - {{ printf "--allow-bucket=%s" . | quote }}
            {{- end }}
            {{- range .Values.server.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            # So that `kubectl exec` finds the server, and no copy of the token is on a kept volume.
            - {name: PACH_CONFIG, value: /tmp/config.json}
            {{- range $variable, $key := dict "TUSK_ROOT_TOKEN" "root-token" "TUSK_SECRETS_KEY" "secrets-key" "TUSK_METRICS_TOKEN" "metrics-token" }}
            - name: {{ $variable }}
              valueFrom:
                secretKeyRef: {name: {{ include "tusk.authSecret" $ | quote }}, key: {{ $key }}}
            {{- end }}
            {{- range $variable, $value := .Values.store.env }}
            - {name: {{ quote $variable }}, value: {{ quote $value }}}
            {{- end }}
          envFrom:
            {{- if .Values.store.secretEnv }}
            - secretRef: {name: {{ $name }}-store}
            {{- end }}
            {{- with .Values.store.existingSecret }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 1650}
            - {name: s3, containerPort: 1600}
          # With an empty disk it first rebuilds its indexes, which for a large store takes a while.
          startupProbe: {httpGet: {{ toJson $health }}, periodSeconds: 1, failureThreshold: 3600}
          readinessProbe: {httpGet: {{ toJson $health }}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 6}
          livenessProbe: {httpGet: {{ toJson $health }}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          resources: {{ toJson .Values.server.resources }}
          securityContext: {{ toJson $containerSecurity }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        - name: data
          {{- if .Values.store.url }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim: {claimName: {{ include "tusk.claim" . | quote }}}
          {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
