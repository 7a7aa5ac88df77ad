# A64FX nodes, with 48 compute cores and 32 GiB. The image must have been built for arm64.
resources:
  # The server gets all four CMGs, and the request leaves room for the node's own pods.
  requests:
    cpu: 44
  limits:
    cpu: 48
    memory: 24Gi
hardwareCounters: true
numaBinding: true
# If the cluster has other Arm nodes, add a label of your own.
nodeSelector:
  kubernetes.io/arch: arm64
