#!/usr/bin/env bash
# Packs a program that has been built: build-deb.sh PROGRAM FOLDER. It prints the package's path.
set -euo pipefail
umask 022
program=$(realpath "$1") folder=$(realpath "$2")
cd "$(dirname "$0")"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/exoscope share=$work/debian/exoscope/usr/share
version=$("$program" --version | cut -d' ' -f2)
architecture=$(dpkg --print-architecture)
maintainer="${DEBFULLNAME:-exoscope builder} <${DEBEMAIL:-root@localhost}>"

install -Ds "$program" "$root/usr/bin/exoscope"
install -Dm644 exoscope.service "$root/lib/systemd/system/exoscope.service"
# It may come to hold secrets.
install -Dm600 exoscope.toml "$root/etc/exoscope/exoscope.toml"
install -Dm644 debian/logrotate "$root/etc/logrotate.d/exoscope"
install -Dm644 alerts.yml "$share/exoscope/alerts.yml"
install -Dm644 -t "$share/doc/exoscope" ../README.md
install -Dm644 -t "$share/doc/exoscope/docs" ../docs/*
install -D -t "$root/DEBIAN" debian/postinst debian/prerm debian/postrm

mkdir -p "$share/man/man1"
"$program" manual "$share/man/man1"
gzip -9n "$share"/man/man1/*
for place in bash:bash-completion/completions/exoscope zsh:zsh/vendor-completions/_exoscope \
    fish:fish/vendor_completions.d/exoscope.fish; do
    "$program" completions "${place%%:*}" | install -Dm644 /dev/stdin "$share/${place#*:}"
done
{
    echo "exoscope is under the MIT licence below or, at your choice, /usr/share/common-licenses/Apache-2.0."
    echo "The libraries that are linked into it have licences of their own; Cargo.lock lists them."
    echo
    cat ../LICENSE-MIT
} >"$share/doc/exoscope/copyright"

printf 'Source: exoscope\n\nPackage: exoscope\nArchitecture: any\n' >"$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O debian/exoscope/usr/bin/exoscope)
(cd "$root" && find etc -type f | sed 's|^|/|' >DEBIAN/conffiles)
(cd "$root" && find usr lib -type f -exec md5sum {} + >DEBIAN/md5sums)
cat >"$root/DEBIAN/control" <<END
Package: exoscope
Version: $version
Architecture: $architecture
Maintainer: $maintainer
Installed-Size: $(du -sk "$root" | cut -f1)
Depends: ${libraries#*=}, adduser, init-system-helpers (>= 1.54~), procps
Recommends: ca-certificates, logrotate
Suggests: libvirt-clients
Section: admin
Priority: optional
Description: intrusion detection for virtual machines, from their host
 exoscope reads the memory of running Linux guests under Xen or QEMU/KVM, with
 no agent, no profile and no pause. Its service watches every guest of a host,
 and sends what it finds to a file, syslog, a webhook or NATS.
END
package=$folder/exoscope_${version}_$architecture.deb
dpkg-deb --root-owner-group -Zxz -z2 --build "$root" "$package" >/dev/null
echo "$package"
