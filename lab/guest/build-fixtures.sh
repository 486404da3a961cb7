#!/usr/bin/env bash
# Builds C files of this folder into `fixtures`, against the kernel's headers that lie under $1. The
# other arguments name the modules.
set -euo pipefail

# Debian keeps a kernel's generated headers apart from those that its flavours share.
includes=()
for tree in "$1"/usr/src/linux-headers-*; do
    for folder in {arch/x86/,}include{,/generated}{,/uapi}; do
        includes+=(-isystem "$tree/$folder")
    done
done

# A `struct modversion_info` for each symbol that an object takes from the kernel.
versions() {
    echo '.section __versions, "a"'
    for symbol in module_layout $(nm --undefined-only --format=posix "$1" | cut -d' ' -f1); do
        awk -v name="$symbol" \
            '$2 == name { printf ".quad %s\n.asciz \"%s\"\n.balign 64\n", $1, name }' \
            "$2"/usr/src/*/Module.symvers
    done
}

mkdir fixtures
[ ! -f bpf.c ] || gcc -static -O2 -Wall -Wextra -Werror bpf.c -o fixtures/bpf
for source in "${@:2}"; do
    name=${source%.c}
    gcc -c "$source" -o "$name.o" -O2 -Wall -Werror -Wno-pointer-sign -std=gnu11 -fms-extensions \
        -nostdinc "${includes[@]}" -isystem "$(gcc -print-file-name=include)" \
        -include linux/kconfig.h -include linux/compiler_types.h \
        -D__KERNEL__ -DMODULE -DCC_USING_FENTRY -DKBUILD_MODNAME="\"$name\"" \
        -DKBUILD_BASENAME="\"$name\"" -D__KBUILD_MODNAME="kmod_$name" \
        -mcmodel=kernel -mno-red-zone -mgeneral-regs-only -fno-pie -fno-common -fshort-wchar \
        -fno-stack-protector -fno-strict-aliasing -fno-asynchronous-unwind-tables \
        -fno-jump-tables -fcf-protection=branch
    versions "$name.o" "$1" | as -o versions.o
    ld -r -z noexecstack --build-id=sha1 "$name.o" versions.o -o "fixtures/$name.ko"
done
rm ./*.[cho]
