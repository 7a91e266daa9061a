# The script that starts each instance. It is the same in every cloud, but for cloud.sh.

locals {
  programs = { hub = var.programs, gateway = { postern = var.programs.postern } }

  settings = merge(
    { for key in keys(local.hubs) : key => merge({
      POSTERN_OPERATOR_LISTEN    = "0.0.0.0:8443"
      POSTERN_OPERATOR_ADVERTISE = local.public_addresses[key]
      POSTERN_SECRETS_KEY_FILE   = "/run/postern-hub/secrets.key"
      POSTERN_EDGE_FILE          = "/etc/postern/edge.json"
      POSTERN_BACKUP_TO          = local.storage.backups
      POSTERN_ARCHIVE_TO         = local.storage.archive
      KEY_SECRET                 = local.secrets.key
      ADMIN_SECRET               = local.secrets.admin
      DATABASE_SECRET            = local.has_database ? var.database_secret : ""
      IS_FIRST_HUB               = tostring(key == "hub")
      GATEWAYS                   = join(",", local.edge.gateway_addresses)
      SECRET_SETTINGS            = join(",", [for name, secret in var.hub_secrets : "${name}=${secret}"])
    }, var.hub_settings) },
    { for key, it in local.gateways : key => merge({
      POSTERN_HUB  = join(",", formatlist("%s:7443", values(local.hubs)[*].address))
      POSTERN_ZONE = it.zone
    }, var.gateway_settings) },
  )

  # A gateway's say nothing of the other gateways, so that it stays when one is added.
  files = { for key, it in local.machines : key => merge(
    {
      "/etc/postern/environment" = join("", [for name, value in merge(local.settings[key], local.cloud_settings[it.role], {
        JOIN_SECRET       = local.secrets.join
        POSTERN_ADVERTISE = it.address
        POSTERN_DATA_DIR  = "/var/lib/postern/data"
      }) : "${name}=${value}\n"])

      "/etc/postern/programs"               = join("", [for name, program in local.programs[it.role] : "${name} ${program.url} ${program.sha256}\n"])
      "/etc/postern/volume"                 = "${local.volumes[key]}\n"
      "/etc/postern/cloud.sh"               = file("${path.module}/cloud.sh")
      "/etc/postern/secrets.sh"             = file("${path.module}/secrets.sh")
      "/etc/systemd/system/postern.service" = file("${path.module}/${it.role}.service")
    },
    it.role == "hub" ? { "/etc/postern/edge.json" = "${jsonencode(local.edge)}\n" } : {},
  ) }

  # EC2 takes 16 KiB, so the comments stay in the source.
  user_data = { for key, files in local.files : key => replace(join("\n", concat(
    ["#!/bin/bash"],
    [for name, text in files : "install -D -m 644 /dev/stdin ${name} <<'END_OF_FILE'\n${text}END_OF_FILE\n"],
    [file("${path.module}/boot.sh")],
  )), "/(?m)^ *# .*\n/", "") }
}

resource "terraform_data" "release" {
  for_each = local.machines

  triggers_replace = sha256(local.user_data[each.key])
}
