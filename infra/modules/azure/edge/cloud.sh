# shellcheck shell=bash
# What boot.sh and secrets.sh ask of Azure.

# Takes the resource that the token is for, and then curl's arguments. The token is in none of them.
call() {
    local token url=${AZURE_POD_IDENTITY_AUTHORITY_HOST:-http://169.254.169.254}/metadata/identity/oauth2/token
    token=$(curl --fail --silent --show-error --max-time 30 --header 'Metadata: true' \
        "$url?api-version=2018-02-01&client_id=$AZURE_CLIENT_ID&resource=$1") || return
    token=$(field access_token <<<"$token") || return
    curl --silent --show-error --max-time 600 --header @<(echo "Authorization: Bearer $token") "${@:2}"
}

field() {
    python3 -c 'import json, sys; print(json.load(sys.stdin)[sys.argv[1]])' "$1"
}

# cloud-init runs custom data only at the first start.
prepare() {
    [[ $0 == */per-boot/* ]] || install -D -m 700 "$0" /var/lib/cloud/scripts/per-boot/postern
}

download() {
    local place=${1#az://}
    call https://storage.azure.com/ --fail --header 'x-ms-version: 2023-11-03' --output "$2" \
        "https://${place%%/*}.blob.core.windows.net/${place#*/}"
}

# The links of azure-vm-utils cover NVMe too. An image without that package has the guest agent's, for SCSI only.
device_of() {
    if [[ -e /dev/disk/azure/os ]]; then
        echo "/dev/disk/azure/data/by-lun/$1"
    else
        echo "/dev/disk/azure/scsi1/lun$1"
    fi
}

# OpenTofu attaches the disk as the machine starts, and systemd waits for it.
attach() {
    :
}

get() {
    call https://vault.azure.net --fail "$1?api-version=7.4" | field value
}

put() {
    python3 -c 'import json, sys; print(json.dumps({"value": sys.stdin.read()}))' <"$2" |
        call https://vault.azure.net --fail --output /dev/null --request PUT --json @- "$1?api-version=7.4"
}

# Any doubt ends the script, since a new key would take the place of one that opens the backups.
is_empty() {
    case $(call https://vault.azure.net --output /dev/null --write-out '%{http_code}' "$1?api-version=7.4") in
    404) return 0 ;;
    200) return 1 ;;
    *) fail "cannot read $1" ;;
    esac
}
