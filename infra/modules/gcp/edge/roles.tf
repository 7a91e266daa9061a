# `infra` is OpenTofu's, on the hub. `infra-nodes` is the nodes', and has no role.
resource "google_service_account" "this" {
  for_each = toset(["hub", "gateway", "infra", "infra-nodes"])

  account_id = "${var.name}-${each.key}"

  # An account's id has 6 to 30 characters.
  lifecycle {
    precondition {
      condition     = can(regex("^[a-z].{1,17}$", var.name))
      error_message = "On GCP an edge's name starts with a letter, and has 2 to 18 characters."
    }
  }
}

locals {
  members = { for name, account in google_service_account.this : name => "serviceAccount:${account.email}" }

  # `postern infra role` prints these two as well.
  role_files = { for name in ["hub", "infra"] : name => jsondecode(file("${path.module}/policies/${name}.json")) }

  object_rights = {
    hub-programs     = { account = "hub", role = "objectViewer", prefix = "programs/" }
    gateway-programs = { account = "gateway", role = "objectViewer", prefix = "programs/" }
    backups          = { account = "hub", role = "objectUser", prefix = "backups/${var.name}/" }
    archive          = { account = "hub", role = "objectUser", prefix = "archive/${var.name}/" }
    states           = { account = "infra", role = "objectUser", prefix = "clusters/" }
  }

  own_secret_rights = merge(
    { for name in keys(local.secrets) : "hub writes ${name}" => { account = "hub", role = "secretVersionAdder", secret = local.secrets[name] } },
    # As the admin, the first hub makes join tokens for the gateways of new zones.
    { for name in ["key", "admin"] : "hub reads ${name}" => { account = "hub", role = "secretAccessor", secret = local.secrets[name] } },
    { "gateway reads join" = { account = "gateway", role = "secretAccessor", secret = local.secrets.join } },
  )
  secret_rights = merge(local.own_secret_rights, {
    for secret in toset(concat(var.database_secret[*], values(var.hub_secrets))) : secret => { account = "hub", role = "secretAccessor", secret = secret }
  })
}

resource "google_project_iam_custom_role" "this" {
  for_each = local.role_files

  # A deleted role keeps its id for weeks, so each edge has ids of its own.
  role_id     = replace("${var.name}_${each.key}_${substr(terraform_data.edge.id, 0, 8)}", "-", "_")
  title       = each.value.title
  permissions = each.value.includedPermissions
}

resource "google_project_iam_member" "this" {
  for_each = local.role_files

  project = var.project
  role    = google_project_iam_custom_role.this[each.key].name
  member  = local.members[each.key]
}

resource "google_service_account_iam_member" "hub_runs_tofu" {
  service_account_id = google_service_account.this["infra"].name
  role               = "roles/iam.serviceAccountTokenCreator"
  member             = local.members.hub
}

# OpenTofu may give instances this account and no other, so it cannot get at a stronger one through them.
resource "google_service_account_iam_member" "tofu_launches_nodes" {
  service_account_id = google_service_account.this["infra-nodes"].name
  role               = "roles/iam.serviceAccountUser"
  member             = local.members.infra
}

resource "google_storage_bucket_iam_member" "objects" {
  for_each = local.object_rights

  bucket = local.bucket
  role   = "roles/storage.${each.value.role}"
  member = local.members[each.value.account]

  condition {
    title      = "${var.name}-${each.key}"
    expression = "resource.name.startsWith(\"projects/_/buckets/${local.bucket}/objects/${each.value.prefix}\")"
  }
}

# Listing cannot be held to a prefix. This role reads no object.
resource "google_storage_bucket_iam_member" "listing" {
  for_each = toset(["hub", "infra"])

  bucket = local.bucket
  role   = "roles/storage.legacyBucketReader"
  member = local.members[each.key]
}

resource "google_secret_manager_secret_iam_member" "this" {
  for_each = local.secret_rights

  secret_id = each.value.secret
  role      = "roles/secretmanager.${each.value.role}"
  member    = local.members[each.value.account]
}
