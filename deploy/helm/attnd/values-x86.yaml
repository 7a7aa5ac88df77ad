# x86 nodes. With the kubelet's static CPU policy, the pod gets these cores to itself.
resources:
  limits:
    cpu: 16
    memory: 48Gi
# Most virtual machines have no counters. On those, turn this off and spare the permission.
hardwareCounters: true
numaBinding: true
nodeSelector:
  kubernetes.io/arch: amd64
