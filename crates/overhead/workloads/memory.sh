# shellcheck shell=sh disable=SC2154
need mbw mbw
mbw -q -t0 -n $((size + 5)) 128 >report
sed -n 's/^AVG.*Copy: *//p' report
