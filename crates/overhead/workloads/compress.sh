# shellcheck shell=sh disable=SC2154
need gzip gzip
compress() { seq $((size * 10000)) | gzip >/dev/null; }
measure on_each_cpu compress
