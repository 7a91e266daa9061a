output "endpoint_addresses" {
  description = "For the cluster file's `endpointAddresses`."
  value       = [local.endpoint_address]
}

output "groups" {
  description = "For each pool, its `mig` in the cluster file."
  value       = { for pool, group in google_compute_region_instance_group_manager.pool : pool => group.name }
}

output "network_id" {
  description = "For a database, or whatever else lives beside the nodes."
  value       = google_compute_network.this.id
}

output "ingress_address" {
  description = "The address of the public load balancer, if there is one."
  value       = one(google_compute_global_address.ingress[*].address)
}

output "oidc_issuer" {
  description = "With workload identity, the issuer of service accounts' tokens."
  value       = one(var.workload_identity[*].issuer)
}

output "identity_provider" {
  description = "With workload identity, the `audience` of a pod's credential configuration."
  value       = one(formatlist("//iam.googleapis.com/%s", google_iam_workload_identity_pool_provider.pods[*].name))
}

output "principal_prefix" {
  description = "Followed by NAMESPACE:NAME, the member to give a role to for that service account."
  value       = one(formatlist("principal://iam.googleapis.com/%s/subject/system:serviceaccount:", google_iam_workload_identity_pool.pods[*].name))
}
