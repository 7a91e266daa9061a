variable "resource_group" {
  description = "The name of the resource group that holds the cluster. It must exist."
  type        = string
}
