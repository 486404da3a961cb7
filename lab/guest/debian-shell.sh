#!/bin/bash
# A service of the lab's Debian system: runs each line from the serial port, then prints its status.
exec <>/dev/ttyS0 >&0 2>&1
stty raw -echo
export HOME=/root
echo @@ready
while IFS= read -r line; do
    eval "${line#@@run }" </dev/null
    printf '\n@@done %d\n' $?
done
