# Eight virtual machines on three Proxmox hosts, with static addresses and no DHCP. The tests run this very file.
name: home
talos: v1.12.6
kubernetes: v1.34.3
endpoint: https://10.20.8.10:6443
installImage: registry.example.com/postern-installer:v1.12.6
network:
  nodes: [10.20.8.0/24]
patches: [patches/no-cni.yaml]
# Render a CNI into this folder; ../aws-cilium/cilium-values.yaml suits these machines too.
manifests: [manifests/]
pools:
  - name: control
    role: controlplane
    approval: auto # each token admits one machine, under its name
    interface: eth0
    installDisk: /dev/vda
    vip: 10.20.8.10
    nodes:
      - {name: control01, address: 10.20.8.11/24, gateway: 10.20.8.1, labels: &pve1 {topology.kubernetes.io/zone: pve1}}
      - {name: control02, address: 10.20.8.12/24, gateway: 10.20.8.1, labels: &pve2 {topology.kubernetes.io/zone: pve2}}
      - {name: control03, address: 10.20.8.13/24, gateway: 10.20.8.1, labels: &pve3 {topology.kubernetes.io/zone: pve3}}
  - name: workers
    role: worker
    approval: auto
    interface: eth0
    installDisk: /dev/vda
    nodes:
      - {name: worker01, address: 10.20.8.21/24, gateway: 10.20.8.1, labels: *pve1}
      - {name: worker02, address: 10.20.8.22/24, gateway: 10.20.8.1, labels: *pve2}
      - {name: worker03, address: 10.20.8.23/24, gateway: 10.20.8.1, labels: *pve3}
      - {name: worker04, address: 10.20.8.24/24, gateway: 10.20.8.1, labels: *pve1}
      - name: worker05
        address: 10.20.8.25/24
        gateway: 10.20.8.1
        labels: *pve2
        patches:
          - machine: {sysctls: {vm.nr_hugepages: 1024}}
egress:
  images: [quay.io/cilium/*]
