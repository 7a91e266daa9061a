# All that a cluster on AWS needs, once there is an edge. The tests run this very file.
name: prod
talos: v1.12.6
kubernetes: v1.34.3
aws: {account: "111122223333", region: eu-west-1}
infra:
  zones: [a, b, c]
  range: 10.20.0.0/16
  image: ami-0123456789abcdef0 # what `postern image upload` printed
  instanceTypes: [m6i.large]
  pools:
    control: {size: 3}
    workers: {size: {min: 2, max: 10}}
egress:
  images: [docker.io/library/*]
