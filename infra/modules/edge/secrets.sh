#!/bin/bash
# Moves the edge's secrets between AWS's secret store and a service, around that service's start.
set -euo pipefail
umask 077
unpublished=$STATE_DIRECTORY/unpublished

get() {
    aws secretsmanager get-secret-value --secret-id "$1" --query SecretString --output text
}

put() {
    aws secretsmanager put-secret-value --secret-id "$1" --secret-string "file://$2" >/dev/null
}

case $1 in
before-hub)
    if [[ ! -e $POSTERN_DATA_DIR/hub.db ]]; then
        touch "$unpublished"
        # shellcheck disable=SC2016 # The backticks are JMESPath's.
        versions=$(aws secretsmanager describe-secret --secret-id "$KEY_SECRET" --query 'length(VersionIdsToStages || `[]`)')
        if ((versions == 0)); then
            od --address-radix n --format x1 --output-duplicates --read-bytes 32 /dev/urandom | tr -d ' \n' >"$POSTERN_SECRETS_KEY_FILE"
            put "$KEY_SECRET" "$POSTERN_SECRETS_KEY_FILE"
        fi
    fi
    get "$KEY_SECRET" >"$POSTERN_SECRETS_KEY_FILE"
    ;;
after-hub)
    [[ -e $unpublished ]] || exit 0
    admin=$POSTERN_DATA_DIR/admin.yaml
    until token=$(postern --config <(sed 's/^hub:.*/hub: 127.0.0.1:8443/' "$admin") tokens create --gateway --ttl 1d); do
        sleep 1
    done
    awk '$1 == "token" { print "POSTERN_TOKEN=" $2 } $2 == "pin" { print "POSTERN_HUB_PIN=" $3 }' <<<"$token" >"$RUNTIME_DIRECTORY/join"
    put "$JOIN_SECRET" "$RUNTIME_DIRECTORY/join"
    put "$ADMIN_SECRET" "$admin"
    rm "$unpublished" "$admin" "$RUNTIME_DIRECTORY/join"
    ;;
before-gateway)
    # Once it has joined, it starts with AWS's APIs down.
    [[ -e $POSTERN_DATA_DIR/gateway.id ]] || get "$JOIN_SECRET" >"$STATE_DIRECTORY/join"
    ;;
esac
