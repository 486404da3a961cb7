# shellcheck shell=sh
set -eu
PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin
export LC_ALL=C

need() {
    command -v "$1" >/dev/null && return
    echo "$1 is missing in the guest: install $2" >&2
    exit 127
}

# The study times what lies between these lines, by its own clock.
measure() {
    echo @@exoscope-start
    "$@"
    echo @@exoscope-end
}

on_each_cpu() {
    copies=
    for _ in $(seq "$(nproc)"); do
        "$@" &
        copies="$copies $!"
    done
    for copy in $copies; do wait "$copy"; done
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 1' HUP PIPE TERM
cd "$scratch"
