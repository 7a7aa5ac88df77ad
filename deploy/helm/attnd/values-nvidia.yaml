# Nodes with NVIDIA's device plugin or GPU Operator, and driver 580 or later.
image:
  variant: cuda
resources:
  limits:
    nvidia.com/gpu: 1  # One server takes them all: 8 for a whole node.
    cpu: 8
    memory: 48Gi
hardwareCounters: true
# Where a model runs on the same GPU, with `nvidia-cuda-mps-control -d` on the node:
# mpsPipeDirectory: /tmp/nvidia-mps
# Where NVIDIA's runtime is not the default one, as on k3s:
# runtimeClassName: nvidia
nodeSelector:
  kubernetes.io/arch: amd64
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
