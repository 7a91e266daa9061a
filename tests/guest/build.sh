#!/usr/bin/env bash
# Builds the lab's guest from packages: a Debian 13 disk image that a BIOS can boot. Usage: build.sh IMAGE
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")

# mmdebstrap calls this script again, as root, once the packages are in the folder $2.
if [[ $1 == --finish ]]; then
    root=$2 image=$3
    cp -r "$here/files/." "$root"
    : >"$root/etc/machine-id"
    echo guest >"$root/etc/hostname"
    echo '127.0.0.1 localhost guest' >"$root/etc/hosts"
    # As the guide for a Linux host says. Postern's resolver answers once the tunnel is up.
    echo 'nameserver 198.18.0.1' >"$root/etc/resolv.conf"
    chroot "$root" systemctl enable seed.service systemd-networkd.service
    chroot "$root" systemctl disable containerd.service
    chroot "$root" systemctl mask apt-daily.timer apt-daily-upgrade.timer e2scrub_reap.service serial-getty@ttyS0.service

    printf '%s\n' 'set root=(hd0,msdos1)' 'linux /vmlinuz root=/dev/vda1 rw console=ttyS0 net.ifnames=0 mitigations=off' \
        'initrd /initrd.img' boot >"$root/boot/grub.cfg"
    chroot "$root" grub-mkimage -O i386-pc -p / -c /boot/grub.cfg -o /boot/core.img biosdisk part_msdos ext2 linux boot
    truncate --size 6G "$image"
    mke2fs -q -t ext4 -E offset=$((1 << 20)) -d "$root" "$image" 6000M
    echo 'start=2048, type=83, bootable' | sfdisk --quiet "$image"
    # GRUB's first stage loads the rest from the sector after it.
    dd status=none conv=notrunc if="$root/usr/lib/grub/i386-pc/boot.img" of="$image" bs=440 count=1
    dd status=none conv=notrunc if="$root/boot/core.img" of="$image" bs=512 seek=1
    exit
fi

packages=(
    linux-image-cloud-amd64 grub-pc-bin grub-common systemd-sysv udev dbus e2fsprogs qemu-guest-agent
    containerd runc containernetworking-plugins conntrack iproute2 iptables nftables
    awscli ca-certificates curl
)
draft=$(realpath -m "$1.draft")
# Without root, the hook runs as another user.
install -m 666 /dev/null "$draft"
mmdebstrap --variant=minbase --format=null --skip=chroot/mount --include="${packages[*]}" \
    --customize-hook="'$here/build.sh' --finish \"\$1\" '$draft'" \
    trixie - 'deb http://deb.debian.org/debian trixie main'
mv "$draft" "$1"
