mock_provider "google" {
  mock_resource "google_service_account" {
    defaults = { name = "projects/acme/serviceAccounts/someone@acme.iam.gserviceaccount.com" }
  }
  mock_resource "google_project_iam_custom_role" {
    defaults = { name = "projects/acme/roles/a" }
  }
}

# The names of secrets and roles follow from this id.
override_resource {
  target = terraform_data.edge
  values = { id = "0123456789abcdef" }
}

variables {
  project   = "acme"
  zone      = "europe-west1-b"
  operators = ["203.0.113.7/32"]
  programs = {
    postern = { url = "gs://bucket/programs/postern", sha256 = "1111111111111111111111111111111111111111111111111111111111111111" }
    tofu    = { url = "gs://bucket/programs/tofu", sha256 = "2222222222222222222222222222222222222222222222222222222222222222" }
  }
}

run "only_operators_and_peers_get_in_and_nobody_logs_in" {
  command = plan
  variables {
    gateway_settings = { POSTERN_METRICS_LISTEN = "0.0.0.0:9464" }
  }
  assert {
    condition = [
      for rule in google_compute_firewall.operators : "${one(rule.source_ranges)} ${one(rule.target_tags)} ${one(one(rule.allow).ports)}"
    ] == ["203.0.113.7/32 gateway 9464", "203.0.113.7/32 hub 8443"]
    error_message = "The operators' ports are open to others."
  }
  assert {
    condition = { for rule in google_compute_firewall.in : "${one(rule.target_tags)} ${one(rule.allow).protocol} ${one(one(rule.allow).ports)}" => join(" ", rule.source_ranges) } == {
      "hub tcp 7443"      = "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.168.0.0/16"
      "gateway udp 51820" = "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.168.0.0/16"
      "gateway tcp 51820" = "10.10.0.0/25"
    }
    error_message = "Another port is open, or one is open to the internet."
  }
  assert {
    condition = join(" ", one(google_compute_firewall.hub_out.allow).ports) == "443" && [for rule in [google_compute_firewall.hub_closed] : [
      rule.direction, one(rule.destination_ranges), one(rule.deny).protocol, rule.target_tags == google_compute_instance.this["hub"].tags, rule.priority > 1000
    ]] == [["EGRESS", "0.0.0.0/0", "all", true, true]]
    error_message = "A lone hub may reach more or less than HTTPS."
  }
  assert {
    condition = alltrue([for it in google_compute_instance.this : (
      it.metadata == tomap({ block-project-ssh-keys = "TRUE", enable-oslogin = "FALSE", serial-port-enable = "FALSE" }) &&
      strcontains(it.metadata_startup_script, "\nsystemctl mask --now ssh.service ssh.socket\n")
    )])
    error_message = "An instance takes a login."
  }
}

run "the_gateway_gets_nothing_of_the_hubs" {
  command = plan
  assert {
    condition     = [for right in values(local.secret_rights) : [right.role, right.secret] if right.account == "gateway"] == [["secretAccessor", local.secrets.join]]
    error_message = "The gateway can do more with secrets than read its join token."
  }
  assert {
    condition = [
      for key, it in google_storage_bucket_iam_member.objects : [it.role, it.condition[0].expression] if local.object_rights[key].account == "gateway"
    ] == [["roles/storage.objectViewer", "resource.name.startsWith(\"projects/_/buckets/bucket/objects/programs/\")"]]
    error_message = "The gateway can do more in the bucket than read programs."
  }
  assert {
    condition     = keys(google_project_iam_member.this) == ["hub", "infra"] && !strcontains(google_compute_instance.this["gateway"].metadata_startup_script, output.key_secret)
    error_message = "The gateway or the nodes have a role in the project, or the gateway is told of the hub's key."
  }
  assert {
    condition     = !can(regex("(?i)setIamPolicy|actAs|iam[.]roles|secretmanager", jsonencode(values(google_project_iam_custom_role.this)[*].permissions)))
    error_message = "The hub could widen its own rights."
  }
  assert {
    condition     = google_secret_manager_secret.this["key"].deletion_policy == "ABANDON" && google_compute_disk.data["hub"].create_snapshot_before_destroy
    error_message = "Destroying the edge would lose the hub's disk, or the key to its backups."
  }
  assert {
    condition     = google_service_account.this["infra-nodes"].account_id == "${regex("POSTERN_INFRA_ROLE=(.*)", local.user_data.hub)[0]}-nodes"
    error_message = "The hub would not find the nodes' service account."
  }
}

run "each_zone_has_a_gateway_and_one_has_the_hub" {
  command = plan
  variables {
    zones = ["europe-west1-d"]
    arch  = "arm64"
  }
  assert {
    condition = { for key, it in google_compute_instance.this : key => "${it.zone} ${google_compute_disk.data[key].zone} ${it.network_interface[0].network_ip} ${it.machine_type}" } == {
      hub       = "europe-west1-b europe-west1-b 10.10.0.10 t2a-standard-1"
      gateway   = "europe-west1-b europe-west1-b 10.10.0.11 t2a-standard-2"
      gateway-d = "europe-west1-d europe-west1-d 10.10.0.19 t2a-standard-2"
    }
    error_message = "An instance or its disk is missing, or has the wrong zone, address or type."
  }
  assert {
    condition = output.edge == {
      account       = "acme", region = "europe-west1", network_id = google_compute_network.this.id, range = "10.10.0.0/24"
      hub_addresses = ["10.10.0.10"], gateway_addresses = ["10.10.0.11", "10.10.0.19"]
    }
    error_message = "A cluster would be told the wrong things."
  }
  assert {
    condition     = !strcontains(local.user_data.gateway, "10.10.0.19") && strcontains(local.user_data.gateway-d, "POSTERN_ZONE=europe-west1-d\n")
    error_message = "A new zone would replace the first gateway, or is not made known to its own."
  }
}

run "with_a_database_each_zone_has_a_hub" {
  command = plan
  variables {
    zones           = ["europe-west1-d"]
    database_secret = "projects/acme/secrets/database"
    database_port   = 6432
  }
  assert {
    condition     = output.edge.hub_addresses == ["10.10.0.10", "10.10.0.18"] && [for key, text in local.user_data : key if strcontains(text, "IS_FIRST_HUB=true")] == ["hub"]
    error_message = "Each zone needs a hub, and just one may fill the database."
  }
  assert {
    condition     = join(" ", one(google_compute_firewall.hub_out.allow).ports) == "443 7443 6432"
    error_message = "Hubs do not reach each other and the database."
  }
  assert {
    condition     = [for right in values(local.secret_rights) : right.account if right.secret == var.database_secret] == ["hub"]
    error_message = "The database's secret is not the hubs' alone."
  }
}

run "a_name_that_no_service_account_could_have_is_refused" {
  command = plan
  variables {
    name = "a"
  }
  expect_failures = [google_service_account.this]
}

run "mistakes_are_refused" {
  command = plan
  variables {
    zones           = ["us-east1-b"]
    database_secret = "postgres://postern:hunter2@db.example.com/postern"
    hub_secrets     = { POSTERN_WEBHOOK_URL = "https://hooks.example.com/key" }
  }
  expect_failures = [var.zones, var.database_secret, var.hub_secrets]
}
