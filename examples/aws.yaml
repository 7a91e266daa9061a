# A cluster on two Auto Scaling groups. The demo and the tests run this very file.
name: prod
talos: v1.12.6
kubernetes: v1.34.3
endpoint: https://api.prod.internal:6443
endpointAddresses: [10.20.0.10]
network:
  nodes: [10.20.0.0/16]
aws:
  account: "111122223333"
  region: eu-west-1
pools:
  - name: control
    role: controlplane
    asg: prod-control
  - name: workers
    role: worker
    asg: prod-workers
    approval: auto
    labels: {tier: general}
egress:
  allow:
    - host: files.example.com
