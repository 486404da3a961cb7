#!/bin/sh
# Builds the hypervisor alone in the folder of Debian's source, with the configuration that $1 holds.
set -eu

cp "$1" xen/.config
make -C xen olddefconfig
make -C xen -j "$(nproc)" build
