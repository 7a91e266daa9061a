# All that a cluster on Azure needs, once there is an edge. The tests run this very file.
name: prod
talos: v1.12.6
kubernetes: v1.34.3
azure: {subscription: 11111111-2222-3333-4444-555555555555, resourceGroup: prod, region: westeurope}
infra:
  zones: [1, 2, 3]
  range: 10.20.0.0/16
  # What `postern image upload` printed.
  image: /subscriptions/11111111-2222-3333-4444-555555555555/resourceGroups/postern-westeurope/providers/Microsoft.Compute/galleries/postern/images/postern-amd64-0123456789abcdef/versions/1.0.0
  instanceTypes: [Standard_D2s_v5]
  pools:
    control: {size: 3}
    workers: {size: {min: 2, max: 10}}
egress:
  images: [docker.io/library/*]
