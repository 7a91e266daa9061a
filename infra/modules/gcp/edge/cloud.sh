# shellcheck shell=bash
# What boot.sh and secrets.sh ask of GCP.

# Takes curl's arguments. The token is in none of them.
call() {
    local token url=http://${GCE_METADATA_HOST:-169.254.169.254}/computeMetadata/v1/instance/service-accounts/default/token
    token=$(curl --fail --silent --show-error --max-time 30 --header 'Metadata-Flavor: Google' "$url") || return
    token=$(python3 -c 'import json, sys; print(json.load(sys.stdin)["access_token"])' <<<"$token") || return
    curl --silent --show-error --max-time 600 --header @<(echo "Authorization: Bearer $token") "$@"
}

prepare() {
    :
}

download() {
    call --fail --output "$2" "https://storage.googleapis.com/${1#gs://}"
}

device_of() {
    echo "/dev/disk/by-id/google-$1"
}

# The disk is attached before the instance starts.
attach() {
    :
}

get() {
    call --fail "https://secretmanager.googleapis.com/v1/$1/versions/latest:access" |
        python3 -c 'import base64, json, sys; print(base64.b64decode(json.load(sys.stdin)["payload"]["data"]).decode())'
}

put() {
    call --fail --output /dev/null --json @- "https://secretmanager.googleapis.com/v1/$1:addVersion" \
        <<<"{\"payload\": {\"data\": \"$(base64 --wrap 0 "$2")\"}}"
}

# Any doubt ends the script, since a new key would take the place of one that opens the backups.
is_empty() {
    case $(call --output /dev/null --write-out '%{http_code}' "https://secretmanager.googleapis.com/v1/$1/versions/latest:access") in
    404) return 0 ;;
    200) return 1 ;;
    *) fail "cannot read $1" ;;
    esac
}
