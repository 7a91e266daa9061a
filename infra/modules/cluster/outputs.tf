output "endpoint_addresses" {
  description = "For the cluster file's `endpointAddresses`."
  value       = values(local.endpoint_addresses)
}

output "groups" {
  description = "For each pool, its `asg` in the cluster file."
  value       = { for pool, group in aws_autoscaling_group.pool : pool => group.name }
}

output "vpc_id" {
  description = "For a database, or whatever else lives beside the nodes."
  value       = aws_vpc.this.id
}

output "subnet_ids" {
  description = "The nodes' subnets."
  value       = values(aws_subnet.nodes)[*].id
}

output "node_security_group_id" {
  description = "Every node is in it, so it is the source to name in a database's own group."
  value       = aws_security_group.nodes.id
}

output "role_names" {
  description = "The IAM roles of `controlplane` and `worker` instances."
  value       = { for role, it in aws_iam_role.node : role => it.name }
}

output "ingress_name" {
  description = "The DNS name of the public load balancer, if there is one."
  value       = one(aws_lb.ingress[*].dns_name)
}

output "oidc_issuer" {
  description = "With workload identity, the issuer of service accounts' tokens."
  value       = one(var.workload_identity[*].issuer)
}

output "oidc_provider_arn" {
  description = "The principal to trust in a role for pods."
  value       = one(aws_iam_openid_connect_provider.issuer[*].arn)
}

output "ebs_driver_role_arn" {
  description = "The role for the service account kube-system/ebs-csi-controller-sa."
  value       = try(aws_iam_role.pod["ebs"].arn, null)
}

output "autoscaler_role_arn" {
  description = "The role for the service account kube-system/cluster-autoscaler."
  value       = try(aws_iam_role.pod["autoscaler"].arn, null)
}
