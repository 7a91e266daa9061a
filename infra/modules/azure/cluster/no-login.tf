# Azure demands a password or an SSH key for every machine. This public key is the SHA-256 of the words
# "Postern has no SSH.", so nobody has a private key for it.

locals {
  no_user = "nobody-logs-in"
  no_key  = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIND+mZAg4BUEVvArkpjIOdwqNGJ6IDanTtIFxRS7wjNr"
}
