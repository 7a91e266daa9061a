# Workload identity: IAM trusts the cluster's service-account tokens, and verifies them by two public documents.

locals {
  issuer_host = one([for it in var.workload_identity[*] : trimprefix(it.issuer, "https://")])
  issuer_documents = merge([for it in var.workload_identity[*] : {
    "openid-configuration" = it.discovery
    "jwks.json"            = it.keys
  }]...)

  # Each is for one service account in kube-system, and has the statements of `control_actions` that it needs.
  pod_roles = { for name, role in {
    ebs = {
      service_account = "ebs-csi-controller-sa"
      statements      = ["Look", "MakeVolumes", "MakeSnapshots", "TagThemAsTheyAreMade", "UseOurOwn"]
    }
    autoscaler = {
      service_account = "cluster-autoscaler"
      statements      = ["Look", "ScaleWorkers"]
    }
  } : name => role if var.workload_identity != null }
}

resource "aws_s3_bucket" "issuer" {
  count  = length(var.workload_identity[*])
  bucket = split(".", local.issuer_host)[0]
  tags   = local.tags
}

resource "aws_s3_bucket_public_access_block" "issuer" {
  count              = length(aws_s3_bucket.issuer)
  bucket             = aws_s3_bucket.issuer[0].id
  block_public_acls  = true
  ignore_public_acls = true
}

resource "aws_s3_object" "issuer" {
  for_each     = local.issuer_documents
  bucket       = aws_s3_bucket.issuer[0].id
  key          = ".well-known/${each.key}"
  content      = each.value
  content_type = "application/json"
  # With this, a key that someone else has published there shows as drift.
  etag = md5(each.value)
}

resource "aws_s3_bucket_policy" "issuer" {
  count  = length(aws_s3_bucket.issuer)
  bucket = aws_s3_bucket_public_access_block.issuer[0].bucket
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Principal = "*"
      Action    = "s3:GetObject"
      Resource  = [for name in keys(local.issuer_documents) : "${aws_s3_bucket.issuer[0].arn}/.well-known/${name}"]
    }]
  })
}

resource "aws_iam_openid_connect_provider" "issuer" {
  count          = length(aws_s3_bucket.issuer)
  url            = var.workload_identity.issuer
  client_id_list = ["sts.amazonaws.com"]
  tags           = local.tags
  # IAM must never trust a bucket's name while someone else could take it.
  depends_on = [aws_s3_bucket_policy.issuer, aws_s3_object.issuer]
}

resource "aws_iam_role" "pod" {
  for_each             = local.pod_roles
  name_prefix          = "${substr(var.name, 0, 24)}.${each.key}."
  path                 = "/postern/clusters/"
  permissions_boundary = var.permissions_boundary
  tags                 = local.tags
  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Action    = "sts:AssumeRoleWithWebIdentity"
      Principal = { Federated = aws_iam_openid_connect_provider.issuer[0].arn }
      Condition = { StringEquals = {
        "${local.issuer_host}:aud" = "sts.amazonaws.com"
        "${local.issuer_host}:sub" = "system:serviceaccount:kube-system:${each.value.service_account}"
      } }
    }]
  })
}

resource "aws_iam_role_policy" "pod" {
  for_each = local.pod_roles
  name     = "postern"
  role     = aws_iam_role.pod[each.key].name
  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [for it in local.control_actions : merge(it, { Effect = "Allow" }) if contains(each.value.statements, it.Sid)]
  })
}
