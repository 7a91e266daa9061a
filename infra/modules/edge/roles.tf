locals {
  partition = data.aws_partition.this.partition
  secrets   = { for name, secret in aws_secretsmanager_secret.this : name => secret.arn }

  iam_name = coalesce(var.iam_name, var.name)
  # A group or a role that its owner has opened to this edge.
  is_opened = { StringEquals = { "aws:ResourceTag/postern:hub" = "${local.iam_name}-hub" } }
  group_actions = [
    "autoscaling:CompleteLifecycleAction", "autoscaling:RecordLifecycleActionHeartbeat", "autoscaling:TerminateInstanceInAutoScalingGroup",
  ]

  statements = {
    hub = [
      {
        Action = [
          "autoscaling:DescribeAutoScalingGroups", "autoscaling:DescribeLifecycleHooks", "autoscaling:DescribeScalingActivities",
          "ec2:DescribeInstances",
        ]
        Resource = ["*"]
      },
      {
        Action    = local.group_actions
        Resource  = ["arn:${local.partition}:autoscaling:*:*:autoScalingGroup:*:autoScalingGroupName/postern.*"]
        Condition = { StringEqualsIfExists = { "aws:ResourceTag/postern:role" = local.infra_name } }
      },
      { Action = concat(local.group_actions, ["sts:AssumeRole"]), Resource = ["*"], Condition = local.is_opened },
      { Action = ["s3:ListBucket"], Resource = ["arn:${local.partition}:s3:::${local.bucket}"] },
      {
        Action   = ["s3:AbortMultipartUpload", "s3:DeleteObject", "s3:DeleteObjectVersion", "s3:GetObject", "s3:PutObject"]
        Resource = ["arn:${local.partition}:s3:::${local.bucket}/backups/${var.name}/*"]
      },
      # The hub may add to its archive, and neither read it nor delete from it.
      { Action = ["s3:AbortMultipartUpload", "s3:PutObject"], Resource = ["arn:${local.partition}:s3:::${local.bucket}/archive/${var.name}/*"] },
      # As the admin, the first hub makes join tokens for the gateways of new zones.
      {
        Action   = ["secretsmanager:DescribeSecret", "secretsmanager:GetSecretValue"]
        Resource = concat([local.secrets.key, local.secrets.admin], var.database_secret[*], values(var.hub_secrets))
      },
      { Action = ["secretsmanager:PutSecretValue"], Resource = values(local.secrets) },
    ]
    gateway = [
      { Action = ["secretsmanager:GetSecretValue"], Resource = [local.secrets.join] },
    ]
  }

  # `postern infra role` prints these two as well.
  infra_name = "${local.iam_name}-infra"
  templates = { for name in ["infra", "nodes"] : name => templatefile("${path.module}/policies/${name}.json", {
    partition = local.partition, account = local.account, region = local.region, edge = var.name, role = local.infra_name
  }) }
  # IAM takes 6,144 characters in a policy, so the statements' names stay in the source.
  documents = { for name, text in local.templates : name => replace(text, "/\"Sid\": \"[A-Za-z]+\",/", "") }
}

resource "aws_iam_role" "this" {
  for_each = local.roles
  name     = "${local.iam_name}-${each.key}"
  tags     = local.tags
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy" "this" {
  for_each = local.roles
  name     = "postern"
  role     = aws_iam_role.this[each.key].name
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [for statement in concat(local.statements[each.key], [
      { Action = ["s3:GetObject"], Resource = [for it in local.programs[each.key] : replace(it.url, "s3://", "arn:${local.partition}:s3:::")] },
      { Action = ["ec2:AttachVolume"], Resource = [for key, it in local.machines : aws_ebs_volume.data[key].arn if it.role == each.key] },
      {
        Action    = ["ec2:AttachVolume"]
        Resource  = ["arn:${local.partition}:ec2:*:*:instance/*"]
        Condition = { StringEquals = { "aws:ResourceTag/Name" = [for key, it in local.machines : "${var.name}-${key}" if it.role == each.key] } }
      },
    ]) : merge(statement, { Effect = "Allow" })]
  })
}

resource "aws_iam_instance_profile" "this" {
  for_each = local.roles
  name     = aws_iam_role.this[each.key].name
  role     = aws_iam_role.this[each.key].name
  tags     = local.tags
}

resource "aws_iam_policy" "infra" {
  name   = local.infra_name
  policy = local.documents.infra
  tags   = local.tags
}

resource "aws_iam_policy" "nodes" {
  name   = "${local.infra_name}-nodes"
  policy = local.documents.nodes
  tags   = local.tags
}

# OpenTofu's, on the hub. Its policy is also its boundary, so nothing that is attached later widens it.
resource "aws_iam_role" "infra" {
  name                 = local.infra_name
  permissions_boundary = aws_iam_policy.infra.arn
  tags                 = local.tags
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { AWS = aws_iam_role.this["hub"].arn } }]
  })
}

resource "aws_iam_role_policy_attachment" "infra" {
  role       = aws_iam_role.infra.name
  policy_arn = aws_iam_policy.infra.arn
}
