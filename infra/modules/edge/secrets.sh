#!/bin/bash
# Moves the edge's secrets between the cloud's secret store and a service, around that service's start.
set -euo pipefail
umask 077

# shellcheck source=/dev/null
. /etc/postern/cloud.sh
unpublished=$STATE_DIRECTORY/unpublished
in_database=$STATE_DIRECTORY/in-database

fail() {
    echo "error: $1" >&2
    exit 1
}

begin_store() {
    touch "$unpublished"
    if is_empty "$KEY_SECRET"; then
        od --address-radix n --format x1 --output-duplicates --read-bytes 32 /dev/urandom | tr -d ' \n' >"$POSTERN_SECRETS_KEY_FILE"
        put "$KEY_SECRET" "$POSTERN_SECRETS_KEY_FILE"
    fi
}

# For this script, and for the hub.
fetch_database() {
    local secret url file=$RUNTIME_DIRECTORY/database
    secret=$(get "$DATABASE_SECRET")
    read -r url <<<"${secret//$'\r'/}"
    [[ $url =~ ^postgres(ql)?:// ]] || fail "$DATABASE_SECRET does not start with a postgres:// URL"
    export POSTERN_DATABASE_URL=${url//\'/%27}
    echo "POSTERN_DATABASE_URL='$POSTERN_DATABASE_URL'" >"$file"
    if [[ $secret == *'BEGIN CERTIFICATE'* ]]; then
        export PGSSLROOTCERT=$file.pem
        tail -n +2 <<<"$secret" >"$PGSSLROOTCERT"
        echo "PGSSLROOTCERT=$PGSSLROOTCERT" >>"$file"
    fi
}

# Runs psql as the hub would connect, with no password among its arguments.
ask_database() (
    local url=$POSTERN_DATABASE_URL password
    if [[ $url =~ ^([^:]+://[^:/]*):([^/]*)(@.*)$ ]]; then
        url=${BASH_REMATCH[1]}${BASH_REMATCH[3]} password=${BASH_REMATCH[2]//\\/%5c}
        printf -v PGPASSWORD %b "${password//%/\\x}"
        export PGPASSWORD
    fi
    [[ $url == *sslmode=* ]] || export PGSSLMODE=verify-full
    [[ $url == *sslmode=* && $url != *sslmode=verify-* ]] || export PGSSLROOTCERT=${PGSSLROOTCERT:-/etc/ssl/certs/ca-certificates.crt}
    PGCONNECT_TIMEOUT=10 psql --no-psqlrc --no-password -At -v VERBOSITY=sqlstate -c "$1" "$url"
)

database_has_store() {
    local answer
    answer=$(ask_database "SELECT count(*) FROM settings WHERE name = 'ca'" 2>&1) || true
    case $answer in
    *'connection to server'* | *'could not translate'*) fail "cannot reach the database: $answer" ;;
    # That is the code for a table that is not there.
    0 | *'ERROR:  42P01') return 1 ;;
    1 | *$'\n1') ;;
    # What psql says of a bad URL may quote the password.
    *) fail "cannot read the database; check the URL in $DATABASE_SECRET, and its user's rights" ;;
    esac
}

# A hub fills an empty database with a new store, which no node would trust. So only a new edge's first hub may meet one.
prepare_database() {
    fetch_database
    if [[ -e $POSTERN_DATA_DIR/hub.db && ! -e $in_database ]]; then
        get "$KEY_SECRET" >"$POSTERN_SECRETS_KEY_FILE"
        postern move-store
    elif ! database_has_store; then
        $IS_FIRST_HUB || fail "the database holds no store yet, and only the first hub puts it there"
        is_empty "$ADMIN_SECRET" || fail "the database holds no store, though this edge has had one; restore it, or name the right database"
        begin_store
    fi
    touch "$in_database"
}

# Each of these is NAME=SECRET. The hub gets a URL as it is, and anything else as a file.
fetch_settings() {
    local setting name value
    for setting in ${SECRET_SETTINGS//,/ }; do
        name=${setting%%=*}
        value=$RUNTIME_DIRECTORY/$name
        get "${setting#*=}" >"$value"
        if [[ $name == *_URL ]]; then read -r value < <(tr -d '\r' <"$value"); fi
        echo "$name='${value//\'/%27}'"
    done >"$RUNTIME_DIRECTORY/settings"
}

as_admin() {
    postern --config <(echo 'hub: 127.0.0.1:8443' && grep -v '^hub:' <<<"$admin") "$@"
}

# Publishes a join token for those gateways that the hub does not know.
invite_gateways() {
    local address known token missing=0
    if [[ -e $unpublished ]]; then admin=$(cat "$POSTERN_DATA_DIR/admin.yaml"); else admin=$(get "$ADMIN_SECRET"); fi || return
    known=$(as_admin gateways list -o json) || return
    for address in ${GATEWAYS//,/ }; do
        [[ $known == *"\"$address:"* ]] || ((++missing))
    done
    ((missing)) || return 0
    token=$(as_admin tokens create --gateway --uses "$missing" --ttl 1d) || return
    awk '$1 == "token" { print "POSTERN_TOKEN=" $2 } $2 == "pin" { print "POSTERN_HUB_PIN=" $3 }' <<<"$token" >"$RUNTIME_DIRECTORY/join"
    put "$JOIN_SECRET" "$RUNTIME_DIRECTORY/join" && rm "$RUNTIME_DIRECTORY/join"
}

case $1 in
before-hub)
    if [[ -n $DATABASE_SECRET ]]; then
        prepare_database
    elif [[ -e $in_database ]]; then
        fail "this edge's store is in a database; give it its database_secret again"
    elif [[ ! -e $POSTERN_DATA_DIR/hub.db ]]; then
        begin_store
    fi
    get "$KEY_SECRET" >"$POSTERN_SECRETS_KEY_FILE"
    fetch_settings
    ;;
after-hub)
    $IS_FIRST_HUB || exit 0
    tries=0
    until invite_gateways; do
        if ((++tries == 30)); then
            [[ ! -e $unpublished ]] || fail "the new hub does not answer"
            # Its admin may have been revoked, which is no reason to stop a hub.
            echo "warning: $ADMIN_SECRET does not work, so a new gateway needs a token put into $JOIN_SECRET" >&2
            exit 0
        fi
        sleep 2
    done
    # The hub answers from its database, and the store that it left behind still holds every secret.
    [[ ! -e $in_database ]] || rm -f "$POSTERN_DATA_DIR"/{hub,flows}.db*
    if [[ -e $unpublished ]]; then
        put "$ADMIN_SECRET" "$POSTERN_DATA_DIR/admin.yaml"
        rm "$unpublished" "$POSTERN_DATA_DIR/admin.yaml"
    fi
    ;;
before-gateway)
    # Once it has joined, it starts with the cloud's APIs down.
    [[ -e $POSTERN_DATA_DIR/gateway.id ]] || get "$JOIN_SECRET" >"$STATE_DIRECTORY/join"
    ;;
esac
