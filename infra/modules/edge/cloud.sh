# shellcheck shell=bash
# What boot.sh and secrets.sh ask of AWS.

prepare() {
    command -v aws >/dev/null || { retry apt-get update && retry apt-get install --yes awscli; }
}

download() {
    aws s3 cp --only-show-errors "$1" "$2"
}

device_of() {
    echo "/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_${1/-/}"
}

attach() {
    [[ -e $(device_of "$1") ]] || aws ec2 attach-volume --device /dev/sdf --volume-id "$1" --instance-id "$(</var/lib/cloud/data/instance-id)"
}

get() {
    aws secretsmanager get-secret-value --secret-id "$1" --query SecretString --output text
}

put() {
    aws secretsmanager put-secret-value --secret-id "$1" --secret-string "file://$2" >/dev/null
}

is_empty() {
    local versions
    # shellcheck disable=SC2016 # The backticks are JMESPath's.
    versions=$(aws secretsmanager describe-secret --secret-id "$1" --query 'length(VersionIdsToStages || `[]`)') || exit
    ((versions == 0))
}
