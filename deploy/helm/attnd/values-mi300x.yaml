# MI300X nodes with AMD's device plugin or GPU Operator.
image:
  variant: rocm
resources:
  limits:
    amd.com/gpu: 1  # One server takes them all: 8 for a whole node.
    cpu: 8
    memory: 48Gi
# If you turn this off, put the id of the node's group `render` in supplementalGroups.
hardwareCounters: true
numaBinding: true  # ROCm binds its host buffers.
nodeSelector:
  kubernetes.io/arch: amd64
tolerations:
  - key: amd.com/gpu
    operator: Exists
    effect: NoSchedule
