# These defaults run one small CPU server, with TLS and a token that the chart makes.
# values-nvidia.yaml, values-mi300x.yaml, values-a64fx.yaml and values-x86.yaml fit those nodes.

fullnameOverride: ""
replicas: 1
clusterDomain: cluster.local

image:
  # No image is published: build the Dockerfile, and push it where your nodes can pull it.
  repository: attnd
  # Empty is the chart's appVersion, followed by -VARIANT unless the variant is cpu.
  tag: ""
  variant: cpu
  pullPolicy: IfNotPresent
  pullSecrets: []

# The server sizes its threads, queue and pools by these limits. With a limit of nvidia.com/gpu or
# amd.com/gpu, it opens that many GPUs or fails, and never falls back to the CPU.
resources:
  limits:
    cpu: 2
    memory: 6Gi

# The server's flags, without their dashes. They win over those that the chart sets.
options: {}

# Reads the L2 hit rate from the hardware, where false exports the model's. The container then
# starts as root, and the server runs as user 65532 with profilingCapability alone. The namespace's
# Pod Security level must be privileged.
hardwareCounters: false
# SYS_ADMIN where PERFMON is not enough, as with Debian's and Ubuntu's kernel.perf_event_paranoid.
profilingCapability: PERFMON
# Lets the server bind memory to a NUMA node, which the runtime's seccomp profile allows only in a
# container with SYS_NICE. This too needs the privileged level.
numaBinding: false

# For a GPU that a model shares: the pipe folder of the node's MPS daemon, which must run as user
# 65532. The pod then has the node's IPC namespace, and so needs the privileged level.
mpsPipeDirectory: ""

# How long a stopping pod goes on serving the caches that it holds.
drainSeconds: 300

tls:
  enabled: true
  # A Secret with tls.crt and tls.key, as cert-manager writes. Empty makes a CA and a certificate.
  existingSecret: ""
  # A Secret whose ca.crt must have signed each client's certificate, for mutual TLS.
  clientCASecret: ""

tokens:
  enabled: true
  # A Secret whose key `tokens` has lines of IDENTITY TOKEN [QUOTA]. Empty makes a token.
  existingSecret: ""

# Needed to go without both tokens and mutual TLS.
allowUnauthenticated: false

# clients and scrapers are lists of NetworkPolicy peers. An empty one admits no one.
networkPolicy:
  enabled: true
  clients:
    - podSelector: {}  # The pods of this namespace.
  scrapers:
    - namespaceSelector: {}  # The pods of any namespace.
  egress: []  # Rules for a sidecar. The server itself connects to nothing.

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# OnDelete lets you choose when each pod loses its caches.
updateStrategy: RollingUpdate

# `auto` is true where the cluster has Prometheus Operator. kube-prometheus-stack takes only objects
# with the label `release: ITS_RELEASE_NAME`, unless it is told otherwise.
serviceMonitor:
  enabled: auto
  interval: 15s
  labels: {}
prometheusRule:
  enabled: auto
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: true
  namespace: ""
  labels:
    grafana_dashboard: "1"

# Adds pods as pools fill, and never removes one. See values-autoscaling.yaml.
autoscaling:
  enabled: false
  maxReplicas: 8
  targetPoolFill: 700m

nodeSelector: {}
tolerations: []
# Empty prefers one pod on a node.
affinity: {}
runtimeClassName: ""
priorityClassName: ""
supplementalGroups: []
podLabels: {}
podAnnotations: {}
env: []
volumes: []
volumeMounts: []
