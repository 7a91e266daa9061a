#!/bin/bash
# User-data that makes the guest a Kubernetes node. Its seed holds agent.env, kubeconfig, kubelet and kube-proxy.
set -euo pipefail
install -m 600 /mnt/agent.env /etc/postern/
install /mnt/kubelet /mnt/kube-proxy /usr/local/bin/
install -D -m 600 -t /etc/kubernetes /mnt/kubeconfig
install -D -m 644 /mnt/ca.pem /etc/lab-ca.pem

echo br_netfilter >/etc/modules-load.d/kubernetes.conf
install -D -m 644 /dev/stdin /etc/sysctl.d/kubernetes.conf <<<net.ipv4.ip_forward=1
systemctl restart systemd-modules-load.service systemd-sysctl.service

cat >/etc/containerd/config.toml <<'END'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.example.org/public/pause"
cni.bin_dir = "/usr/lib/cni"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.options.SystemdCgroup = true
registry.config_path = "/etc/containerd/hosts"
END
# As Talos writes it for a mirror of `*` with no fall-back, but that containerd 1.7 needs the empty table.
install -D /dev/stdin /etc/containerd/hosts/_default/hosts.toml <<'END'
server = "http://198.18.0.1:5000"
capabilities = ["pull", "resolve"]
[host]
END
install -D /dev/stdin /etc/systemd/system/containerd.service.d/lab.conf <<'END'
[Service]
Environment=SSL_CERT_FILE=/etc/lab-ca.pem
END

# With no masquerade of its own, an MTU above the tunnel's, and so few addresses that pods reuse them.
install -D /dev/stdin /etc/cni/net.d/10-pods.conflist <<'END'
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
  "ipam": {"type": "host-local", "dataDir": "/run/addresses", "ranges": [[{"subnet": "10.244.50.0/24", "rangeEnd": "10.244.50.5"}]]}
}]}
END

cat >/etc/kubernetes/kubelet.yaml <<'END'
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
clusterDNS: [10.96.0.10]
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
END

service() {
    printf '%s\n' '[Unit]' 'After=containerd.service postern-agent.service' '[Service]' Restart=always \
        "ExecStart=/usr/local/bin/$* --kubeconfig /etc/kubernetes/kubeconfig" '[Install]' WantedBy=multi-user.target \
        >"/etc/systemd/system/$1.service"
}
service kubelet --config /etc/kubernetes/kubelet.yaml
service kube-proxy --cluster-cidr 10.244.0.0/16
# The test starts Kubernetes, once it knows the name that the hub gives the node.
systemctl daemon-reload
systemctl enable --now --no-block postern-agent.service containerd.service
