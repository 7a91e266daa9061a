# As if an earlier release had held it: a cluster module that makes only the VPC, and has no `ingress`.

variable "name" { default = null }
variable "zones" { default = null }
variable "range" { default = null }
variable "image" { default = null }
variable "user_data" { default = null }
variable "edge" { default = null }
variable "egress" { default = null }
variable "control" { default = null }
variable "workers" { default = null }
variable "permissions_boundary" { default = null }

resource "aws_vpc" "this" {
  cidr_block         = var.range
  enable_dns_support = true
  tags               = { "postern:cluster" = var.name, "postern:role" = "postern-infra" }
}
