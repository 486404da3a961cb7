# shellcheck shell=bash
# Runs on the host, in CRIU's source. Builds it as it is and with the patch $1, against the libooh that is
# installed under $2. Both go to the folder $3.
export PKG_CONFIG_PATH=$2/lib/pkgconfig CPATH=$2/include
build() {
    make -j "$(nproc)" WERROR=0 NO_GNUTLS=1 criu >/dev/null
    install -D -s criu/criu "$1"
}
build "$3/criu-unpatched"
patch -p1 <"$1"
build "$3/criu"
