# shellcheck shell=bash
# Runs on the host, in dom0's root: copies in Xen's tools, and only the libraries that they load.
version=$1 c_library=$2 packages=$3 device_model=${4:-}
tools=usr/lib/xen-$version
libraries=lib/x86_64-linux-gnu

for source in *.c; do
    gcc -O2 -Wall -Wextra -Werror "$source" -o "bin/${source%.c}"
done
rm ./*.[ch]
install -D -t "$tools/bin" \
    "$packages/$tools"/bin/{xl,xenstored,xenconsoled,xen-init-dom0,xentrace,libxl-save-helper}
ln -s "xen-$version" usr/lib/xen
install -t bin "$packages"/usr/bin/{xenstore-read,xenstore-write,strace}
search=$c_library:$packages/usr/$libraries:$packages/$libraries
if [ -n "$device_model" ]; then
    install -D -t "$tools/boot" "$packages/$tools/boot/hvmloader"
    install -D -t usr/libexec "$device_model/usr/libexec/xen-qemu-system-i386"
    install -D -t usr/share/seabios "$device_model/usr/share/seabios/bios-256k.bin"
    install -D -t usr/share/qemu "$device_model"/usr/share/qemu/{linuxboot*,kvmvapic}.bin
    install -D -t usr/share/qemu/keymaps "$device_model/usr/share/qemu/keymaps/en-us"
    search=$search:$device_model/usr/$libraries:$device_model/$libraries
fi

loader=$c_library/ld-linux-x86-64.so.2
install -D -t lib64 "$loader"
# The C library loads this one only when `xl` ends a thread.
install -D -t "$libraries" "$c_library/libgcc_s.so.1"
# A program that loads this one by name needs what it needs, which `xl` does too.
install -D -t "$libraries" "$packages/usr/$libraries/libxenvchan.so.$version"
find bin usr -type f \( -path '*bin/*' -o -path '*libexec/*' \) -print0 |
    xargs -0 -n1 "$loader" --library-path "$search" --list |
    awk '$2 == "=>" { print $3 }' | sort -u | xargs install -D -t "$libraries"
