# Workload identity: GCP trusts the cluster's service-account tokens. It is handed the keys, so nothing is published.

# A deleted pool keeps its name for 30 days, so each pool's has a new ending.
resource "terraform_data" "pool" {
  count = length(var.workload_identity[*])
}

resource "google_iam_workload_identity_pool" "pods" {
  count = length(var.workload_identity[*])

  workload_identity_pool_id = "postern-${substr(terraform_data.pool[0].id, 0, 13)}"
  display_name              = substr(local.title, 0, 32)
}

resource "google_iam_workload_identity_pool_provider" "pods" {
  count = length(google_iam_workload_identity_pool.pods)

  workload_identity_pool_id          = google_iam_workload_identity_pool.pods[0].workload_identity_pool_id
  workload_identity_pool_provider_id = "cluster"
  attribute_mapping                  = { "google.subject" = "assertion.sub" }

  oidc {
    issuer_uri        = var.workload_identity.issuer
    allowed_audiences = ["sts.googleapis.com"]
    jwks_json         = var.workload_identity.keys
  }
}
