#!/bin/sh
# Fuzzes the parsers that are named, or all, for SECONDS_EACH. What fails is kept under the target folder.
set -eu
cd "$(dirname "$0")/.."
folder=${CARGO_TARGET_DIR:-target}/fuzz
host=$(rustc -vV | sed -n 's/^host: //p')

coverage=-Cllvm-args=-sanitizer-coverage
RUSTFLAGS="-Cpasses=sancov-module $coverage-level=3 $coverage-inline-8bit-counters $coverage-pc-table \
    $coverage-trace-compares" \
    cargo build --locked --target "$host" --target-dir "$folder" --package exoscope-fuzz --features engine

# The seeds of profiles are made from a kernel of one structure.
mkdir -p "$folder/btf" "$folder/dwarf" "$folder/isf"
echo 'enum e {A}; struct task_struct {int pid:3; union {enum e *p; char c[4];}; void (*f)(int);} init_task;' |
    gcc -g -x c -shared -nostdlib -Wl,-z,noseparate-code -o "$folder/dwarf/seed" -
pahole --btf_encode_detached="$folder/btf/seed" "$folder/dwarf/seed"
cp crates/types/tests/table.json "$folder/isf/seed"

[ $# != 0 ] || set -- elf kdump flattened lime avml xen-core xen-save migration libvirt qcow2 packed btf dwarf isf
for parser; do
    echo "== $parser"
    mkdir -p "$folder/$parser"
    PARSER=$parser CORPUS=$folder/$parser "$folder/$host/debug/parsers" "$folder/$parser" -verbosity=0 \
        -print_final_stats=1 -max_total_time="${SECONDS_EACH:-60}" -timeout=5 -malloc_limit_mb=512 \
        -artifact_prefix="$folder/$parser-"
done
