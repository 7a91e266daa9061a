# helm template aws-cloud-controller-manager aws-cloud-controller-manager --namespace kube-system \
#   --repo https://kubernetes.github.io/cloud-provider-aws \
#   --values cloud-controller-values.yaml > manifests/cloud-controller.yaml
#
# The control planes need an instance profile with the controller's permissions.

image:
  tag: v1.34.0
# Cilium carries pod traffic, so the VPC needs no route for it.
args: [--v=2, --cloud-provider=aws, --configure-cloud-routes=false]
# It must run before any pod network or CoreDNS does, and a hop limit of 1 keeps pods from the instance's credentials.
hostNetworking: true
dnsPolicy: Default
