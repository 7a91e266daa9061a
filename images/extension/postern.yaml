# The agent as a Talos extension service. In an image this is /usr/local/etc/containers/postern.yaml, and the
# container's root, /usr/local/lib/containers/postern/, holds the static binary and nothing else.
name: postern
restart: always
# Talos has no shell, so a waiting node shows its fingerprint on the console.
logToConsole: true
container:
  entrypoint: /postern-agent
  # On Talos the agent closes the way out at once. A plain host keeps its network until it is admitted.
  environment:
    - POSTERN_OS=talos
    - POSTERN_CRI_SOCKET=/host/run/containerd/containerd.sock
  mounts:
    - {source: /dev/net/tun, destination: /dev/net/tun, type: bind, options: [bind, rw]}
    # It outlives a restart of the agent and not a reboot. /var is read-only until there is a full config.
    - {source: /run/postern, destination: /run/postern, type: bind, options: [bind, rw]}
    # For containerd's socket. Its own folder is not there yet, and Talos would make that with a mode that pods in user
    # namespaces cannot pass.
    - {source: /run, destination: /host/run, type: bind, options: [bind, ro, rprivate]}
# Not on `cri` or on the time: both wait for the config, which this service fetches.
depends:
  - path: /dev/net/tun
  - network: [addresses]
  - configuration: true
