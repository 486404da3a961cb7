#!/bin/sh
# Builds Bochs in the folder of Debian's source. Debian's own build has a debugger, instrumentation
# and several processors, which halve its speed.
set -eu

# These two files belong to EVEX, which is left out.
sed -i 's/^#if BX_SUPPORT_AVX$/#if BX_SUPPORT_EVEX/' cpu/avx/avx10_2_cvt.cc cpu/avx/avx10_2_misc.cc
# Otherwise no interrupt reaches Xen from a vCPU that was entered with its own masked.
sed -i 's/^  BX_CPU_THIS_PTR in_vmx_guest = true;$/& handleInterruptMaskChange();/' cpu/vmx.cc
grep -q 'in_vmx_guest = true; handleInterruptMaskChange' cpu/vmx.cc

CFLAGS=-O2 CXXFLAGS=-O2 ./configure --with-nogui --enable-x86-64 --enable-long-phy-address \
    --enable-vmx=2 --enable-avx --enable-pci --enable-all-optimizations \
    --disable-docbook --disable-readline --disable-stats
make -j "$(nproc)" bochs
