# shellcheck shell=bash
# Runs on the host, in a guest's root: copies in the programs of the folders after $2, and the libraries
# that they load. Those come from the C library $1, from the folders that $2 lists, or from the host.
loader=$1/ld-linux-x86-64.so.2
for folder in "${@:3}"; do
    install -D -s -t bin "$folder"/*
done
install -D -t lib64 "$loader"
find bin -type f -print0 | xargs -0 -n1 "$loader" --library-path "$1:$2" --list |
    awk '$2 == "=>" { print $3 }' | sort -u | xargs install -D -t lib/x86_64-linux-gnu
strip lib/x86_64-linux-gnu/libooh.so.1
