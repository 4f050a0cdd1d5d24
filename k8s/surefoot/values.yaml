image:
  repository: surefoot  # built from k8s/Dockerfile, and pushed where the cluster can pull it
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # names of Secrets

# Kinds of worker pod, by name. Each takes what it leaves out from `workerDefaults`.
workerGroups:
  gpu:
    gpus: 1

workerDefaults:
  enabled: true
  minReplicas: 0
  maxReplicas: 8
  cpus: 4
  gpus: 0
  memory: 16Gi
  gpuResource: nvidia.com/gpu
  accelerator: ""  # what a job's `resources.accelerator` must say to come here, such as A100
  labels: {}  # for a job's `resources.labels`, such as {market: spot}
  image: ""  # a whole reference, in place of `image`
  runtimeClassName: ""
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {}

ray:
  version: 2.61.0  # of the Ray in the image
  idleTimeoutSeconds: 60  # before a pod without workers is removed
  # How long the workers of an evicted pod get to finish their step, and to write a checkpoint if
  # they are the job's last.
  drainSeconds: 120
  existingSecret: ""  # with the key auth_token; otherwise one is made
  # Each running job has a supervisor process here. Keep it off spot machines.
  head:
    resources:
      requests: {cpu: "1", memory: 4Gi}
      limits: {memory: 4Gi}
    priorityClassName: ""
    nodeSelector: {}
    tolerations: []
    affinity: {}
    annotations: {}

server:
  replicas: 1  # more need PostgreSQL
  existingSecret: ""  # with the keys token and secret-key; otherwise one is made
  env: {}  # further settings, such as SUREFOOT_DEFAULT_CPU
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 2Gi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {}

# SQLite on a volume of the server's own, unless `url` or `existingSecret` names PostgreSQL.
database:
  url: ""
  existingSecret: ""  # with the key url
  volume:
    existingClaim: ""
    storageClass: ""
    size: 20Gi

# Code, checkpoints and artifacts: on a ReadWriteMany volume, unless `url` names a bucket.
storage:
  url: ""  # s3://bucket/prefix
  existingSecret: ""  # its keys, such as AWS_ACCESS_KEY_ID, become variables in every pod
  volume:
    existingClaim: ""
    storageClass: ""
    size: 200Gi

env: {}  # for every pod, such as AWS_ENDPOINT_URL
extraVolumes: []  # for worker pods, such as datasets
extraVolumeMounts: []

serviceAccountAnnotations: {}  # such as a cloud role that can reach the bucket

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

service:
  type: ClusterIP
  port: 8470
  annotations: {}

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: true
  apiFrom: []  # NetworkPolicy peers that may call the API; empty lets in all

serviceMonitor:
  enabled: false
  tokenSecret: ""  # with a viewer's token under the key token; otherwise the admin's is used
  interval: 30s
  labels: {}
