# shellcheck shell=sh disable=SC2154
need gcc gcc
for n in $(seq "$size"); do
    echo "long f$n(long *a, long n) { long s = $n; for (long i = 1; i < n; i++) {"
    echo "if (a[i] % $((n + 2))) s += a[i] * a[i - 1]; else a[i] = s / i; } return s; }"
done >source.c
measure on_each_cpu gcc -O2 -nostdinc -pipe -c source.c -o /dev/null
