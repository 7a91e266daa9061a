variable "service_account" {
  description = "The email of the nodes' service account. It needs no role: an instance proves itself with its identity token."
  type        = string
}
