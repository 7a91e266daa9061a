# It needs no provider, and an apply lasts until the test says.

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
variable "service_account" { default = null }
variable "resource_group" { default = null }

resource "terraform_data" "quick" {
  input = var.image
}

resource "terraform_data" "slow" {
  triggers_replace = terraform_data.quick.output

  provisioner "local-exec" {
    command = "printf 'waiting <b>\\033[31m\\n'; until rm /run/lab/go 2>/dev/null; do sleep 0.1; done"
  }
}

output "boundary" {
  value = var.permissions_boundary
}
