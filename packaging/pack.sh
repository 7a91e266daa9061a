#!/usr/bin/env bash
# Packs the two binaries into a tarball and a .deb, with their checksums. Usage: pack.sh POSTERN AGENT FOLDER
set -euo pipefail
postern=$1 agent=$2 out=$3 here=$(dirname "$(readlink -f "$0")")
version=$("$postern" --version | cut -d ' ' -f 2) architecture=$(dpkg --print-architecture)
name=postern_${version}_$architecture
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git -C "$here" log -1 --format=%ct)}
umask 022
root=$(mktemp -d)
trap 'rm -r "$root"' EXIT
chmod 755 "$root"

install -D "$postern" "$root/usr/bin/postern"
install -D "$agent" "$root/usr/bin/postern-agent"
install -D -m 644 -t "$root/usr/lib/systemd/system" "$here"/*.service
install -D -m 644 "$here/postern.sysusers" "$root/usr/lib/sysusers.d/postern.conf"
install -D -m 644 "$here/../LICENSE" "$root/usr/share/doc/postern/copyright"
install -D -m 644 -t "$root/usr/share/doc/postern/examples" "$here"/../examples/*.yaml
for place in bash:bash-completion/completions/postern fish:fish/vendor_completions.d/postern.fish zsh:zsh/vendor-completions/_postern; do
    "$postern" completions "${place%:*}" | install -D -m 644 /dev/stdin "$root/usr/share/${place#*:}"
done

mkdir -p "$out"
tar --create --gzip --sort=name --owner=0 --group=0 --mtime="@$SOURCE_DATE_EPOCH" --file "$out/$name.tar.gz" -C "$root" usr

install -d -m 700 "$root/etc/postern"
chmod 755 "$root/etc"
install -D -t "$root/DEBIAN" "$here/postinst" "$here/prerm"
libc=$(objdump -T "$postern" | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -n 1)
cat >"$root/DEBIAN/control" <<END
Package: postern
Version: $version
Architecture: $architecture
Maintainer: Postern's maintainers
Section: net
Priority: optional
Depends: libc6 (>= ${libc#GLIBC_}), libgcc-s1
Recommends: ca-certificates
Description: Talos Kubernetes clusters in networks with no route out
 The CLI, the hub, the gateway, and the agent for plain Linux machines.
END
dpkg-deb --root-owner-group -Zgzip --build "$root" "$out/$name.deb" >/dev/null
(cd "$out" && sha256sum "$name.deb" "$name.tar.gz" >"$name.sha256")
ls "$out/$name".*
