#!/bin/sh
# Installs libooh, its headers and the command from a folder of Cargo's, under $DESTDIR$PREFIX.
set -eu

built=$1
here=$(dirname "$0")
prefix=${PREFIX:-/usr/local}
root=${DESTDIR:-}$prefix
[ -x "$built/exoscope-ooh" ] || {
    echo "error: $built has no exoscope-ooh; run: make ooh-build" >&2
    exit 1
}
version=$("$built/exoscope-ooh" --version)

install -D -t "$root/bin" "$built/exoscope-ooh"
install -D -m 644 -t "$root/include" "$here"/tools/include/*.h
# Only here is it also when Cargo has built it for the tests.
install -D -m 644 "$built/deps/libooh.so" "$root/lib/libooh.so.1"
ln -sf libooh.so.1 "$root/lib/libooh.so"
mkdir -p "$root/lib/pkgconfig"
cat >"$root/lib/pkgconfig/ooh.pc" <<END
prefix=$prefix

Name: ooh
Description: Tells which pages of a process have changed
Version: ${version#* }
Cflags: -I\${prefix}/include
Libs: -L\${prefix}/lib -looh
END
[ -n "${DESTDIR:-}" ] || [ "$(id -u)" != 0 ] || ldconfig
