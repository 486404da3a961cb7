#!/bin/sh
# Run by `xl` in the lab's dom0: links dom0 to a study's guest, and to nothing else.
# shellcheck disable=SC2154 # `xl` sets these variables
[ "$1" = online ] || exit 0
ip address add 10.0.2.2/24 dev "$vif"
ip link set "$vif" up
xenstore-write "$XENBUS_PATH/hotplug-status" connected
