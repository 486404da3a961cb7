# shellcheck shell=bash
# Runs on the host: fills the folders `guest` and `dom0` with programs of the unpacked packages, and
# only the libraries that they load.
packages=$1
libraries=usr/lib/x86_64-linux-gnu
loader=$packages/$libraries/ld-linux-x86-64.so.2
ln -s libtachyon-serial.so.0 "$packages/$libraries/libtachyon.so.0"

take() {
    local root=$PWD/$1
    shift
    mkdir "$root"
    (cd "$packages" && cp --dereference --parents -t "$root" "$@")
    find "$root" -type f -print0 |
        xargs -0 -n1 "$loader" --library-path "$packages/$libraries" --list |
        awk '$2 == "=>" && $1 !~ /^\// { print $3 }' | sort -u |
        xargs install -D -t "$root/$libraries"
}

take dom0 usr/bin/ssh
take guest usr/bin/{ab,cat,cyclictest,dash,gzip,mbw,seq,sleep,tachyon-nox,timeout} \
    usr/bin/x86_64-linux-gnu-{as,gcc-14} usr/libexec/gcc/x86_64-linux-gnu/14/cc1 \
    usr/sbin/{nginx,sshd} usr/lib/openssh/sshd-{auth,session}
install -D -t guest/lib64 "$loader"
ln -s dash guest/usr/bin/sh
ln -s tachyon-nox guest/usr/bin/tachyon
ln -s x86_64-linux-gnu-as guest/usr/bin/as
ln -s x86_64-linux-gnu-gcc-14 guest/usr/bin/gcc
