locals {
  usual_types = {
    amd64 = { hub = "e2-medium", gateway = "n2-highcpu-2" }
    arm64 = { hub = "t2a-standard-1", gateway = "t2a-standard-2" }
  }

  bucket = split("/", var.programs.postern.url)[2]

  # What startup.tf needs of a cloud.
  public_addresses = { for key, address in google_compute_address.public : key => address.address }
  volumes          = { for key in keys(local.machines) : key => "data" }
  storage          = { backups = "gs://${local.bucket}/backups/${var.name}", archive = "gs://${local.bucket}/archive/${var.name}" }
  secrets          = { for name, secret in google_secret_manager_secret.this : name => "projects/${var.project}/secrets/${secret.secret_id}" }
  cloud_settings   = { hub = { POSTERN_INFRA_ROLE = "${var.name}-infra" }, gateway = {} }
}

resource "google_compute_disk" "data" {
  for_each = local.machines

  name = "${var.name}-${each.key}-data"
  zone = each.value.zone
  type = "pd-balanced"
  size = each.value.role == "hub" ? 20 : 12

  create_snapshot_before_destroy = each.key == "hub"
}

# Its id is new with each edge, so a later edge of this name finds none of this one's secrets.
resource "terraform_data" "edge" {}

# The first hub fills these at its first start, so no secret is ever in a plan or a state.
resource "google_secret_manager_secret" "this" {
  for_each = toset(["key", "admin", "join"])

  secret_id = "${var.name}-${each.key}-${substr(terraform_data.edge.id, 0, 8)}"

  # A deleted secret cannot be brought back, and no backup opens without the key.
  deletion_policy = each.key == "key" ? "ABANDON" : "DELETE"

  replication {
    auto {}
  }
}

# GCP restarts an instance whose host fails, with the same disks and addresses. So it needs no group.
resource "google_compute_instance" "this" {
  for_each = local.machines

  name                      = "${var.name}-${each.key}"
  zone                      = each.value.zone
  machine_type              = local.types[each.value.role]
  tags                      = [each.value.role]
  metadata_startup_script   = local.user_data[each.key]
  allow_stopping_for_update = true

  metadata = {
    block-project-ssh-keys = "TRUE"
    enable-oslogin         = "FALSE"
    serial-port-enable     = "FALSE"
  }

  boot_disk {
    initialize_params {
      image = coalesce(var.image, var.arch == "arm64" ? "debian-cloud/debian-13-arm64" : "debian-cloud/debian-13")
    }
  }

  attached_disk {
    source      = google_compute_disk.data[each.key].id
    device_name = local.volumes[each.key]
  }

  network_interface {
    subnetwork = google_compute_subnetwork.this.id
    network_ip = google_compute_address.private[each.key].address
    nic_type   = "GVNIC"

    access_config {
      nat_ip = local.public_addresses[each.key]
    }
  }

  service_account {
    email  = google_service_account.this[each.value.role].email
    scopes = ["cloud-platform"]
  }

  lifecycle {
    replace_triggered_by = [terraform_data.release[each.key]]
  }

  depends_on = [
    google_compute_firewall.hub_closed,
    google_compute_firewall.hub_out,
    google_compute_firewall.in,
    google_compute_firewall.operators,
    google_secret_manager_secret_iam_member.this,
    google_storage_bucket_iam_member.objects,
  ]
}
