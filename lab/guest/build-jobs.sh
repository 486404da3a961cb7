# shellcheck shell=bash
# Runs on the host, among unpacked packages: makes the inputs of four jobs under `jobs`. $1 is a
# folder of a kernel's headers.
rm -rf usr/share usr/include usr/lib/x86_64-linux-gnu/gconv usr/lib/7zip/7z{,.so,r,Con.sfx}
ln -s usr/lib usr/lib64 .
mkdir -p jobs/{tree,sources}

# One file in twenty has an ending that the filter covers.
count=0
for header in "$1"/usr/src/*-common/include/uapi/linux/*.h; do
    ((++count <= 160)) || break
    ending=$([ $((count % 20)) = 0 ] && echo sh || echo h)
    if ((count <= 120)); then
        cp "$header" "jobs/tree/$(basename "$header" .h).$ending"
    else
        # Five folders of eight files of 4 KiB, which start with `#`.
        mkdir -p "jobs/slow$((count % 5))"
        { echo "# $count" && cat "$header"; } >"jobs/slow$((count % 5))/$((count / 5 % 8))"
        truncate -s 4K "jobs/slow$((count % 5))/$((count / 5 % 8))"
    fi
done

for unit in $(seq 12); do
    {
        printf '#include <%s.h>\n' stdio stdlib string unistd
        for n in $(seq 300); do
            echo "int f${unit}_$n(char *s) { return strlen(s) > $n ? atoi(s) : puts(s + $n); }"
        done
    } >"jobs/sources/$unit.c"
done
gcc -M jobs/sources/1.c | grep -o '/usr/include/[^ ]*' | sort -u | xargs cp --parents -t .

# Two seconds of a chord with some noise, as 8-bit samples.
LC_ALL=C awk 'BEGIN { for (i = 0; i < 88200; i++) printf "%c", 128 + 50 * sin(i / 9) + 40 * sin(i / 23) + 9 * rand() }' >jobs/sound
