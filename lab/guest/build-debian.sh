# shellcheck shell=bash
# Makes `disk`, `vmlinuz` and `initrd` here. Takes a suite, its line for apt, and the shell's script.
suite=$1 source=$2
mkdir -p extra/etc/{systemd/system,initramfs-tools/conf.d,sudoers.d} extra/usr/local/sbin
printf '%s' "$3" >extra/usr/local/sbin/lab-shell
chmod 755 extra/usr/local/sbin/lab-shell
echo debian >extra/etc/hostname
echo '127.0.0.1 localhost debian' >extra/etc/hosts
echo '/dev/vda / ext4 defaults 0 0' >extra/etc/fstab
echo 'user ALL=(ALL) NOPASSWD: ALL' >extra/etc/sudoers.d/user
# A small initramfs saves much of an emulated boot.
echo MODULES=list >extra/etc/initramfs-tools/conf.d/lab
printf '%s\n' virtio_pci virtio_blk ext4 crc32c_generic >extra/etc/initramfs-tools/modules
cat >extra/etc/systemd/system/lab-shell.service <<'END'
[Unit]
After=multi-user.target
[Service]
ExecStart=/usr/local/sbin/lab-shell
Delegate=yes
OOMPolicy=continue
[Install]
WantedBy=multi-user.target
END
tar -c -f extra.tar -C extra --owner=0 --group=0 --mode=go-w .

packages=(
    linux-image-amd64 initramfs-tools zstd kmod udev
    systemd systemd-sysv systemd-coredump libpam-systemd dbus cron login procps iproute2
    openssh-server openssh-client sudo nftables bpftrace bpftool runc busybox-static
    libjemalloc2 luajit nodejs
)
# shellcheck disable=SC2016 # mmdebstrap gives each hook the root as $1
mmdebstrap --quiet --variant=apt --architectures=amd64 --include="${packages[*]}" \
    --aptopt='APT::Sandbox::User "root"' --dpkgopt=force-confold --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --essential-hook='tar-in extra.tar /' \
    --customize-hook='chroot "$1" useradd --create-home --shell /bin/bash user' \
    --customize-hook='chroot "$1" systemctl enable lab-shell' \
    --customize-hook='cd "$1/opt" && APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get -qq download busybox-static libjemalloc2' \
    "$suite" root.tar "$source"

# Only root, or one who seems so, can keep the files' owners.
fakeroot sh -euc 'mkdir root
    tar -x -f root.tar -C root --numeric-owner --exclude="./dev/*"
    mke2fs -q -t ext4 -d root disk 3G'
cp root/boot/vmlinuz-* vmlinuz
cp root/boot/initrd.img-* initrd
rm -rf root root.tar extra extra.tar
