#!/bin/sh
# Installs the library and its headers from a folder of Cargo's, under $DESTDIR$PREFIX.
# They get folders of their own, so that they never take the place of LibVMI's.
set -eu

built=$1
here=$(dirname "$0")
prefix=${PREFIX:-/usr/local}
root=${DESTDIR:-}$prefix
# Only here is it also when Cargo has built it for the tests.
[ -f "$built/deps/libvmi.so" ] || {
    echo "error: $built has no libvmi.so; run: make libvmi" >&2
    exit 1
}

install -D -m 644 -t "$root/include/exoscope/libvmi" "$here"/include/libvmi/*.h
install -D -m 644 "$built/deps/libvmi.so" "$root/lib/exoscope/libvmi.so.0"
ln -sf libvmi.so.0 "$root/lib/exoscope/libvmi.so"
mkdir -p "$root/lib/pkgconfig" "$root/lib/exoscope/pkgconfig"
cat >"$root/lib/pkgconfig/exoscope-vmi.pc" <<END
prefix=$prefix

Name: exoscope-vmi
Description: exoscope behind the interface of LibVMI
Version: 0.15.0
Cflags: -I\${prefix}/include/exoscope
Libs: -L\${prefix}/lib/exoscope -Wl,-rpath,\${prefix}/lib/exoscope -lvmi
END
ln -sf ../../pkgconfig/exoscope-vmi.pc "$root/lib/exoscope/pkgconfig/libvmi.pc"
