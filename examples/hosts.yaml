# Plain Linux machines and stock WireGuard clients, which get the tunnel and no Talos config.
name: site
network:
  nodes: [10.20.0.0/16]
pools:
  - {name: hosts, role: host, approval: auto}
egress:
  allow:
    - host: files.example.com
