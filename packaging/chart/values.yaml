image:
  repository: "" # Required: where you pushed the image that packaging/Containerfile builds.
  tag: "" # The chart's appVersion by default. Quote one that looks like a number.
  digest: "" # Such as sha256:..., which then decides in place of the tag.
  pullPolicy: IfNotPresent
imagePullSecrets: []

fullnameOverride: "" # The name of what the chart makes, in place of the release's.
# The label app.kubernetes.io/name, in place of dvfsd. Kubernetes lets nobody change it after the install.
nameOverride: ""

# dvfsd's configuration, with the keys of docs/reference/configuration.md. Running pods reload a change. Only turning
# control on or off, or moving `listen` or `state_dir`, replaces them.
config:
  mode: observe
  slowdown_budget: 5%
  slowdown_of: busy_time # run_time saves more, but suits only pods that run to an end.
  listen: 0.0.0.0:19480 # The pod's own addresses. In an IPv6 cluster, write "[::]:19480".
  state_dir: /var/lib/dvfsd # On the host too, so that history outlives the pod.
  kubernetes:
    watch: true

gpuOperator:
  # Run on the Operator's GPU nodes, wait for its toolkit, and leave a node for a driver upgrade or a MIG
  # change. Without the Operator, turn this off and set nodeSelector.
  enabled: true
  # The node label by which it evicts dvfsd. By default that is nvidia.com/gpu.deploy.client if a node has it
  # when Helm runs, and otherwise nvidia.com/gpu.deploy.device-plugin.
  nodeLabel: ""

# The NVIDIA Container Toolkit's runtime. Write "" if it is the nodes' default and has no RuntimeClass.
# Where the Operator uses its NRI plugin instead, write "", install in the Operator's namespace, and add to
# podAnnotations: {nvidia.cdi.k8s.io/container.dvfsd: management.nvidia.com/gpu=all}, and the same for
# container.restore.
runtimeClassName: nvidia
# Only for nodes where the toolkit ignores NVIDIA_VISIBLE_DEVICES in other containers, or where SELinux keeps
# them from the host's directories.
privileged: false
nodeSelector: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
affinity: {}
# By default the chart makes a class of its own, above every job's. No job can then push dvfsd off a node, and
# dvfsd pushes no job off either.
priorityClassName: ""
podAnnotations: {}
podLabels: {}
commonLabels: {} # For everything that the chart makes.
extraEnv: []
# For the daemon's container. This mounts a Secret for `key_file: /etc/dvfsd-keys/llama`:
#   extraVolumes: [{name: keys, secret: {secretName: dvfsd-keys, defaultMode: 0400}}]
#   extraVolumeMounts: [{name: keys, mountPath: /etc/dvfsd-keys, readOnly: true}]
extraVolumes: []
extraVolumeMounts: []
# There is no limit by default. A CPU limit would delay the lifting of caps, and the kernel kills a whole
# container at its memory limit, which leaves the caps until the restart.
resources:
  requests:
    cpu: 20m
    memory: 128Mi

# These two need the Prometheus Operator. Give them the labels that your Prometheus selects by.
podMonitor:
  enabled: false
  interval: 30s # The rules and the dashboard need 1m or less.
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar to load.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
