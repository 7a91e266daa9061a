# A control plane's role is for the controllers that run on its own network, such as the cloud controller.

locals {
  is_ours      = { StringEquals = { "aws:ResourceTag/kubernetes.io/cluster/${var.name}" = "owned" } }
  will_be_ours = { StringEquals = { "aws:RequestTag/kubernetes.io/cluster/${var.name}" = "owned" } }
  worker_actions = [{
    Sid      = "PullFromEcr"
    Action   = ["ecr:GetAuthorizationToken", "ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]
    Resource = "*"
  }]
  control_actions = [
    {
      Sid = "Look"
      Action = [
        "autoscaling:Describe*", "ec2:DescribeAvailabilityZones", "ec2:DescribeImages", "ec2:DescribeInstances",
        "ec2:DescribeInstanceTopology", "ec2:DescribeInstanceTypes", "ec2:DescribeLaunchTemplateVersions", "ec2:DescribeRegions",
        "ec2:DescribeRouteTables", "ec2:DescribeSecurityGroups", "ec2:DescribeSnapshots", "ec2:DescribeSubnets", "ec2:DescribeTags",
        "ec2:DescribeVolumes*", "ec2:DescribeVpcs", "ec2:GetInstanceTypesFromInstanceRequirements",
      ]
      Resource = "*"
    },
    {
      Sid       = "ScaleWorkers"
      Action    = ["autoscaling:SetDesiredCapacity", "autoscaling:TerminateInstanceInAutoScalingGroup"]
      Resource  = "*"
      Condition = { StringEquals = { "aws:ResourceTag/k8s.io/cluster-autoscaler/${var.name}" = "owned" } }
    },
    {
      Sid       = "MakeVolumes"
      Action    = "ec2:CreateVolume"
      Resource  = "arn:*:ec2:*:*:volume/*"
      Condition = local.will_be_ours
    },
    {
      Sid       = "MakeSnapshots"
      Action    = "ec2:CreateSnapshot"
      Resource  = "arn:*:ec2:*:*:snapshot/*"
      Condition = local.will_be_ours
    },
    {
      Sid       = "TagThemAsTheyAreMade"
      Action    = "ec2:CreateTags"
      Resource  = "*"
      Condition = { StringEquals = { "ec2:CreateAction" = ["CreateVolume", "CreateSnapshot"] } }
    },
    {
      # Not the hub's, nor another cluster's. Nodes' own disks have no such tag.
      Sid = "UseOurOwn"
      Action = [
        "ec2:AttachVolume", "ec2:CreateSnapshot", "ec2:CreateVolume", "ec2:DeleteSnapshot", "ec2:DeleteVolume", "ec2:DetachVolume",
        "ec2:ModifyVolume",
      ]
      Resource  = "*"
      Condition = local.is_ours
    },
  ]
  policies = {
    worker       = jsonencode({ Version = "2012-10-17", Statement = [for it in local.worker_actions : merge(it, { Effect = "Allow" })] })
    controlplane = jsonencode({ Version = "2012-10-17", Statement = [for it in concat(local.worker_actions, local.control_actions) : merge(it, { Effect = "Allow" })] })
  }
}

resource "aws_iam_role" "node" {
  for_each             = local.policies
  name_prefix          = "${substr(var.name, 0, 24)}.${each.key}."
  path                 = "/postern/clusters/"
  permissions_boundary = var.permissions_boundary
  tags                 = local.tags
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy" "node" {
  for_each = local.policies
  name     = "postern"
  role     = aws_iam_role.node[each.key].name
  policy   = each.value
}

resource "aws_iam_instance_profile" "node" {
  for_each = local.policies
  name     = aws_iam_role.node[each.key].name
  path     = "/postern/clusters/"
  role     = aws_iam_role.node[each.key].name
  tags     = local.tags
}
