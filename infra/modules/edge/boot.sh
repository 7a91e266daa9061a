# shellcheck shell=bash
# The end of an instance's user-data, which has just written the files in /etc/postern.
set -euo pipefail
# A cloud may run this at each start.
[[ ! -e /etc/systemd/system/multi-user.target.wants/postern.service ]] || exit 0

# If it fails, the console says why. On AWS the group then replaces the instance, and elsewhere the next start tries again.
trap '(($? == 0)) || shutdown --poweroff +5' EXIT
set -a
# shellcheck source=/dev/null
. /etc/postern/environment
set +a
# shellcheck source=/dev/null
. /etc/postern/cloud.sh

# A new role takes a while to work, and the last instance may still hold the volume.
retry() {
    for _ in {1..120}; do
        "$@" </dev/null && return
        sleep 5
    done
    return 1
}

systemctl mask --now ssh.service ssh.socket
prepare
[[ -z ${DATABASE_SECRET:-} ]] || command -v psql >/dev/null || { retry apt-get update && retry apt-get install --yes postgresql-client; }

while read -r name url sha256; do
    draft=/usr/local/bin/.$name
    retry download "$url" "$draft"
    sha256sum --check <<<"$sha256  $draft"
    chmod 755 "$draft"
    mv "$draft" "/usr/local/bin/$name"
done </etc/postern/programs

volume=$(</etc/postern/volume)
device=$(device_of "$volume")
retry attach "$volume"

# systemd makes a file system only where there is none, and grows one whose volume has grown.
options=nofail,x-systemd.makefs,x-systemd.growfs,x-systemd.device-timeout=5min
echo "$device /var/lib/postern ext4 $options 0 2" >>/etc/fstab

useradd --system --home-dir /var/lib/postern --shell /usr/sbin/nologin postern
systemctl daemon-reload
systemctl enable --now --no-block postern.service
