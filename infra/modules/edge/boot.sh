# shellcheck shell=bash
# The end of an instance's user-data, which has just written the files in /etc/postern.
set -euo pipefail
# This runs only once. If it fails, the group replaces an instance that is off, and the console says why until then.
trap '(($? == 0)) || shutdown --poweroff +5' EXIT
set -a
# shellcheck source=/dev/null
. /etc/postern/environment
set +a

# A new role takes a while to work, and the last instance may still hold the volume.
retry() {
    for _ in {1..120}; do
        "$@" </dev/null && return
        sleep 5
    done
    return 1
}

systemctl mask --now ssh.service ssh.socket
command -v aws >/dev/null || { retry apt-get update && retry apt-get install --yes awscli; }
[[ -z ${DATABASE_SECRET:-} ]] || command -v psql >/dev/null || { retry apt-get update && retry apt-get install --yes postgresql-client; }

while read -r name url sha256; do
    draft=/usr/local/bin/.$name
    retry aws s3 cp --only-show-errors "$url" "$draft"
    sha256sum --check <<<"$sha256  $draft"
    chmod 755 "$draft"
    mv "$draft" "/usr/local/bin/$name"
done </etc/postern/programs

volume=$(</etc/postern/volume)
device=/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_${volume/-/}
attach() {
    [[ -e $device ]] || aws ec2 attach-volume --device /dev/sdf --volume-id "$volume" --instance-id "$(</var/lib/cloud/data/instance-id)"
}
retry attach
# systemd makes a file system only where there is none, and grows one whose volume has grown.
options=nofail,x-systemd.makefs,x-systemd.growfs,x-systemd.device-timeout=5min
echo "$device /var/lib/postern ext4 $options 0 2" >>/etc/fstab

useradd --system --home-dir /var/lib/postern --shell /usr/sbin/nologin postern
systemctl daemon-reload
systemctl enable --now --no-block postern.service
