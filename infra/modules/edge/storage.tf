resource "aws_ebs_volume" "data" {
  for_each          = local.machines
  availability_zone = each.value.zone
  type              = "gp3"
  size              = each.value.role == "hub" ? 20 : 12
  encrypted         = true
  final_snapshot    = each.key == "hub"
  tags              = merge(local.tags, { Name = "${var.name}-${each.key}" })
}

# The first hub fills these at its first start, so no secret is ever in a plan or a state.
resource "aws_secretsmanager_secret" "this" {
  for_each = {
    key   = "The key that encrypts the hub's store"
    admin = "The CLI config of the user admin"
    join  = "The hub's pin, and the gateway's join token"
  }
  name_prefix = "${var.name}/${each.key}-"
  description = each.value
  tags        = local.tags
}
