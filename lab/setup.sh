#!/bin/sh
# Installs the Debian or Ubuntu packages that the lab needs, and any that are named as arguments.
# With --only first, it installs just those.
set -eu

fail() {
    echo "error: $*" >&2
    exit 1
}

[ "$(uname -sm)" = "Linux x86_64" ] || fail "the lab needs an x86-64 Linux host"
command -v cargo >/dev/null || fail "cargo is not on PATH: install Rust 1.95 or later with rustup"
command -v apt-get >/dev/null || fail "the lab fetches its kernels with apt: use Debian or Ubuntu"

wanted="qemu-system-x86 debian-archive-keyring gcc binutils libc6-dev cpio xz-utils zstd dwarves"
wanted="$wanted e2fsprogs openssh-client $*"
# Another distribution's apt sources name no Debian mirror, but debootstrap knows one.
grep -qx 'ID=debian' /etc/os-release || wanted="$wanted debootstrap"
if [ "${1-}" = --only ]; then
    shift
    wanted=$*
fi

missing=
for package in $wanted; do
    status=$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) || true
    [ "$status" = installed ] || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

sudo=
if [ "$(id -u)" != 0 ]; then
    command -v sudo >/dev/null || fail "there is no sudo; as root, run: apt-get install$missing"
    sudo=sudo
fi
echo "Installing with apt-get${sudo:+, through sudo}:$missing"
# A third party's broken source fails the update, yet need not stop the install.
$sudo apt-get -qq update || true
# shellcheck disable=SC2086 # one word for each package
$sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $missing \
    >/dev/null || fail "apt-get could not install:$missing"
