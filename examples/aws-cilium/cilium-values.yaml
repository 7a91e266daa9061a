# helm template cilium cilium --repo https://helm.cilium.io --namespace kube-system \
#   --values cilium-values.yaml > manifests/cilium.yaml

# For the tunnel: pod egress must pass netfilter, where the agent masquerades it.
bpf:
  hostLegacyRouting: true
  masquerade: false
# For the tunnel: left to itself, Cilium may take postern0 for one of the node's links, and its MTU for every pod.
devices: [eth+, ens+, enp+]

# In place of kube-proxy, it finds the API server through Talos's balancer on each node.
kubeProxyReplacement: true
k8sServiceHost: localhost
k8sServicePort: 7445
ipam:
  mode: kubernetes

# Talos has mounted the cgroups, and lets no pod load a kernel module.
cgroup:
  autoMount: {enabled: false}
  hostRoot: /sys/fs/cgroup
securityContext:
  capabilities:
    ciliumAgent: [CHOWN, DAC_OVERRIDE, FOWNER, IPC_LOCK, KILL, NET_ADMIN, NET_RAW, SETGID, SETUID, SYS_ADMIN, SYS_RESOURCE]
    cleanCiliumState: [NET_ADMIN, SYS_ADMIN, SYS_RESOURCE]

# Each rendering would make Hubble new keys, and so a change to roll out.
hubble:
  enabled: false
