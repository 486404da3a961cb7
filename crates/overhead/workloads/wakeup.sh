# shellcheck shell=sh disable=SC2154
need cyclictest rt-tests
cyclictest --quiet --mlockall --priority 90 --interval 1000 --loops $((size * 10)) >report
sed -n 's/.*Max: *//p' report
