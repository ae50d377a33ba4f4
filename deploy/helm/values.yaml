# The image that deploy/Dockerfile builds. Workers copy their binary from it too.
image:
  repository: tusk
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []  # names; workers get them too

# Where data lives. With no URL it is a volume.
store:
  url: ""  # s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX
  # Variables for the provider's client, such as AWS_REGION or AWS_ENDPOINT_URL.
  env: {}
  # The same for keys, which go into a Secret.
  secretEnv: {}
  # A Secret of your own whose entries become such variables.
  existingSecret: ""
  volume:
    size: 50Gi
    storageClassName: ""
    existingClaim: ""

auth:
  # A Secret with the entries root-token, secrets-key and metrics-token. Without one, the server's
  # first pod creates NAME-auth with random entries.
  existingSecret: ""

# A kubernetes.io/tls Secret. With one, the server speaks only TLS.
tls:
  secretName: ""

service:
  type: ClusterIP
  port: 1650
  nodePort: null
  annotations: {}

# The controller must pass gRPC on. Most need an annotation for that.
ingress:
  enabled: false
  className: ""
  host: ""
  annotations: {}
  tlsSecretName: ""

server:
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  logLevel: info
  # Where every user's imports, exports and egress may use the server's cloud credentials, as in
  # s3://BUCKET/PREFIX. Elsewhere only admins' may.
  allowedBuckets: []
  extraArgs: []
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  # Leaves the pod's user and group IDs to an admission controller. OpenShift is detected without it.
  clusterAssignsUserIds: false
  # For a cloud's workload identity, which can stand in for keys.
  serviceAccountAnnotations: {}

workers:
  # How a pipeline's tag is looked up. Empty asks the registry, and failing that takes a loaded image.
  imagePullPolicy: ""
  serviceAccountAnnotations: {}

# Whether the server applies the namespace's Pipeline resources.
pipelineResources: true
