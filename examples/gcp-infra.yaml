# All that a cluster on GCP needs, once there is an edge. The tests run this very file.
name: prod
talos: v1.12.6
kubernetes: v1.34.3
gcp: {project: acme-prod, region: europe-west1}
infra:
  zones: [b, c, d]
  range: 10.20.0.0/16
  image: projects/acme-prod/global/images/postern-amd64-0123456789abcdef # what `postern image upload` printed
  instanceTypes: [e2-standard-2]
  pools:
    control: {size: 3}
    workers: {size: {min: 2, max: 10}}
egress:
  images: [docker.io/library/*]
