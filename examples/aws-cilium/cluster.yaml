# Three control planes and two groups of workers, with Cilium and AWS's cloud controller. The tests run this very file.
# Render both charts into manifests/ first, as the values files say.
name: prod
talos: v1.12.6
kubernetes: v1.34.3
# An internal load balancer that forwards TCP 6443 and 50001 to the control planes.
endpoint: https://api.prod.internal:6443
endpointAddresses: [10.20.0.10]
network:
  nodes: [10.20.0.0/16]
aws:
  account: "111122223333"
  region: eu-west-1
patches:
  - cluster:
      network: {cni: {name: none}}
      proxy: {disabled: true}
      externalCloudProvider: {enabled: true}
manifests: [manifests/]
pools:
  - name: control
    role: controlplane
    asg: prod-control # of three instances, each approved by a person
  - name: general
    role: worker
    asg: prod-general
    approval: auto
    labels: {tier: general}
  - name: batch
    role: worker
    asg: prod-batch
    approval: auto
    labels: {tier: batch}
    patches:
      - machine:
          kubelet:
            extraConfig:
              registerWithTaints: [{key: tier, value: batch, effect: NoSchedule}]
egress:
  presets: [aws]
  images: [quay.io/cilium/*, registry.k8s.io/provider-aws/*]
