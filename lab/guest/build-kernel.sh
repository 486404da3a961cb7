#!/usr/bin/env bash
# Builds a small kernel from the source tree $1, and leaves `vmlinuz`, `vmlinux` and `modules` in
# this folder. ARCH and CROSS_COMPILE choose the machine. The other arguments are lines of `.config`.
set -euo pipefail

on=(
    64BIT SMP NUMA RELOCATABLE RANDOMIZE_BASE RANDOMIZE_MEMORY HIGH_RES_TIMERS NO_HZ_IDLE
    STACKPROTECTOR JUMP_LABEL MODULES MODULE_UNLOAD BLK_DEV_INITRD BINFMT_ELF BINFMT_SCRIPT DEVTMPFS
    PROC_KCORE TMPFS SYSVIPC NAMESPACES UTS_NS PID_NS NET_NS USER_NS CGROUPS CGROUP_PIDS
    NET UNIX INET IPV6 PACKET NETDEVICES NET_CORE NLS PCI PCI_HOST_GENERIC ACPI
    SERIAL_8250 SERIAL_8250_CONSOLE SERIAL_8250_PCI SERIAL_AMBA_PL011 SERIAL_AMBA_PL011_CONSOLE
    PRINTK_TIME DEBUG_KERNEL DEBUG_INFO_DWARF_TOOLCHAIN_DEFAULT
)
{
    printf 'CONFIG_%s=y\n' "${on[@]}"
    printf 'CONFIG_%s=m\n' DUMMY NLS_UTF8 NLS_CODEPAGE_850 NLS_CODEPAGE_852
    printf 'CONFIG_%s\n' "${@:2}"
} >wanted

build=(make -s -C "$1" O="$PWD/build" -j "$(nproc)" KBUILD_BUILD_USER=lab KBUILD_BUILD_HOST=lab)
"${build[@]}" KCONFIG_ALLCONFIG="$PWD/wanted" allnoconfig
for line in "${@:2}"; do
    if [ "${line#*=}" = n ]; then
        ! grep -q "^CONFIG_${line%=n}=" build/.config
    else
        grep -qx "CONFIG_$line" build/.config
    fi || {
        echo "this kernel cannot be configured with $line" >&2
        exit 1
    }
done
image=bzImage
[ "$ARCH" != arm64 ] || image=Image
"${build[@]}" "$image" modules

mkdir modules
find build -name '*.ko' -exec mv -t modules {} +
"${CROSS_COMPILE-}strip" --strip-debug modules/*
mv "build/arch/$ARCH/boot/$image" vmlinuz
mv build/vmlinux .
rm -r build wanted
