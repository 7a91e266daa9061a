# A virtual machine for each named node of cluster.yaml, on the Proxmox host that its zone label names.
# The provider takes PROXMOX_VE_ENDPOINT and PROXMOX_VE_API_TOKEN, and needs no SSH for any of this.

terraform {
  required_providers {
    proxmox = {
      source  = "bpg/proxmox"
      version = ">= 0.80"
    }
  }
}

variable "image" {
  description = "The disk from `postern image build nocloud`, unpacked."
  type        = string
  default     = "out/nocloud-amd64.raw"
}

variable "file_store" {
  description = "A datastore that takes the content types iso and import."
  type        = string
  default     = "local"
}

variable "disk_store" {
  description = "The datastore for the machines' disks."
  type        = string
  default     = "local-lvm"
}

locals {
  pools = yamldecode(file("${path.module}/cluster.yaml")).pools
  nodes = merge([for pool in local.pools : {
    for node in pool.nodes : node.name => { host = node.labels["topology.kubernetes.io/zone"], role = pool.role }
  }]...)
}

resource "proxmox_virtual_environment_file" "image" {
  for_each     = toset(values(local.nodes)[*].host)
  node_name    = each.key
  datastore_id = var.file_store
  content_type = "import"

  source_file {
    path = var.image
  }
}

resource "proxmox_virtual_environment_file" "seed" {
  for_each     = local.nodes
  node_name    = each.value.host
  datastore_id = var.file_store
  content_type = "iso"

  source_file {
    path = "${path.module}/seeds/${each.key}.iso"
  }
}

resource "proxmox_virtual_environment_vm" "node" {
  for_each        = local.nodes
  name            = each.key
  node_name       = each.value.host
  boot_order      = ["virtio0"]
  stop_on_destroy = true

  cpu {
    type  = "x86-64-v2-AES"
    cores = each.value.role == "worker" ? 4 : 2
  }

  memory {
    dedicated = each.value.role == "worker" ? 8192 : 4096
  }

  # Talos calls it /dev/vda.
  disk {
    interface    = "virtio0"
    datastore_id = var.disk_store
    import_from  = proxmox_virtual_environment_file.image[each.value.host].id
    size         = 50
  }

  cdrom {
    file_id = proxmox_virtual_environment_file.seed[each.key].id
  }

  network_device {
    bridge = "vmbr0"
  }

  # A new Talos comes by `postern apply`, and must not replace the machine.
  lifecycle {
    ignore_changes = [disk[0].import_from]
  }
}
