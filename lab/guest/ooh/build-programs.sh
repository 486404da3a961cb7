# shellcheck shell=bash
# Runs on the host, among the C files of this folder. Builds them into `bin`, against the libooh that is
# installed under $1 and the collector that is unpacked under $2, with its source in `source`.
export PKG_CONFIG_PATH=$1/lib/pkgconfig
read -ra ooh <<<"$(pkg-config --cflags --libs ooh)"
collector=(-isystem "$2/usr/include" "$2/usr/lib/x86_64-linux-gnu/libgc.so.1" "${ooh[@]}")
# A library that is fetched may want a newer C library than this host's, and the guest has one.
flags=(-O2 -s -pthread -Xlinker --allow-shlib-undefined)
strict=("${flags[@]}" -Wall -Wextra -Werror)
read -ra tkrzw <<<"$(pkg-config --libs-only-l tkrzw | sed 's/-ltkrzw/-l:libtkrzw.a/; s/-lc *$//')"
wrapped=('-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=free' -Wno-attribute-alias -Wno-missing-attributes)

mkdir bin
for name in array checkpoints edges logs prove switches writer; do
    gcc "${strict[@]}" "$name.c" -o "bin/$name" "${ooh[@]}"
done
for name in trees mapreduce; do
    gcc "${strict[@]}" "$name.c" -o "bin/$name"
    gcc "${strict[@]}" -DCOLLECTED "$name.c" -o "bin/$name-gc" "${collector[@]}"
done
gcc "${strict[@]}" engines.c -o bin/engines "${tkrzw[@]}"
gcc "${strict[@]}" -DCOLLECTED engines.c -o bin/engines-gc "${wrapped[@]}" "${tkrzw[@]}" "${collector[@]}"
# The definitions are those that Debian's library is built with, as far as the test asks.
gcc "${flags[@]}" -w -D_GNU_SOURCE -DGC_THREADS -DGC_BUILTIN_ATOMIC -DGC_GCJ_SUPPORT -DALL_INTERIOR_POINTERS \
    -DGC_ATOMIC_UNCOLLECTABLE -DJAVA_FINALIZATION -DHANDLE_FORK -DPARALLEL_MARK -DTHREAD_LOCAL_ALLOC \
    -DUSE_MUNMAP -DNO_EXECUTE_PERMISSION -DNTHREADS=2 -I "$2/source/include" -include gctest.h \
    "$2/source/tests/test.c" -o bin/gctest "${collector[@]}"
rm ./*.[ch]
