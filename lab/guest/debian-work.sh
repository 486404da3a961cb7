#!/bin/bash
# Ordinary work for the lab's Debian system. `work list` names the pieces, and `work NAME` does one.
# Each fails unless the system shows that it took effect, and keeps that state up for a while, so
# that a watcher has time to confirm whatever it suspects.
set -eEu
trap 'echo "line $LINENO failed: $BASH_COMMAND"' ERR
tracing=/sys/kernel/tracing
LINGER=3

linger() {
    sleep "$LINGER"
}

await() {
    local tries
    for ((tries = 0; tries < 300; tries++)); do
        ! "$@" >/dev/null 2>&1 || return 0
        sleep 0.2
    done
    echo "never true: $*"
    return 1
}

counter() {
    awk -v name="$1" '$1 == name { print $2 }' /proc/stat /proc/vmstat
}

# Ends a process that this script started.
finish() {
    kill "$1"
    wait "$1" 2>/dev/null || true
}

set_up() {
    systemctl is-active --quiet ssh dbus cron systemd-logind systemd-journald systemd-udevd
    runuser -u user -- sh -ec 'mkdir -m 700 ~/.ssh; cd ~/.ssh
        ssh-keygen -q -t ed25519 -N "" -f id_ed25519; cp id_ed25519.pub authorized_keys'
    dd if=/dev/zero of=/swap bs=1M count=128 status=none
    chmod 600 /swap
    mkswap --quiet /swap
    mkdir -p /srv/box/rootfs/bin
    cp /usr/bin/busybox /srv/box/rootfs/bin
    ln -s busybox /srv/box/rootfs/bin/sh
    runc spec --bundle /srv/box
    sed -i 's/"terminal": true/"terminal": false/
        s/^\(\s*\)"sh"$/\1"busybox", "sleep", "600"/' /srv/box/config.json
}

work_fork_storm() {
    local before worker round
    before=$(counter processes)
    for ((worker = 0; worker < 6; worker++)); do
        for ((round = 0; round < 25; round++)); do
            (/usr/bin/busybox true &)
            /bin/true
        done &
    done
    wait
    (($(counter processes) - before >= 450))
}

work_modules() {
    local module modules=(dummy nls_utf8 vfat tun sctp ip_tables binfmt_misc slip tcp_bbr)
    modprobe -a "${modules[@]}"
    for module in "${modules[@]}"; do
        grep -q "^$module " /proc/modules
    done
    linger
    modprobe -r -a dummy nls_utf8 vfat tun slip tcp_bbr
    [ ! -e /sys/module/vfat ]
    for module in {1..5}; do
        modprobe nls_cp850
        modprobe -r nls_cp850
    done
    [ ! -e /sys/module/nls_cp850 ]
}

work_ftrace() {
    local tracer
    echo 'vfs_* proc_pid_readdir filldir64 tcp4_seq_show __x64_sys_getdents64' >$tracing/set_ftrace_filter
    for tracer in function function_graph; do
        echo $tracer >$tracing/current_tracer
        ls /proc >/dev/null
        grep -q -m 1 proc_pid_readdir $tracing/trace
        linger
        echo nop >$tracing/current_tracer
    done
    echo >$tracing/set_ftrace_filter
}

work_ftrace_everywhere() {
    echo $BASHPID >$tracing/set_ftrace_pid
    echo function >$tracing/current_tracer
    echo 0 >$tracing/tracing_on
    (($(head -n 2000 $tracing/enabled_functions | wc -l) == 2000))
    linger
    echo nop >$tracing/current_tracer
    echo 1 >$tracing/tracing_on
    echo >$tracing/set_ftrace_pid
}

work_kprobes() {
    local offset
    printf '%s\n' 'p:lab/enter do_sys_openat2' 'r:lab/leave vfs_read' 'f:lab/fprobe vfs_write' \
        >$tracing/dynamic_events
    # Past the call to ftrace, a probe is an `int3` and then a jump. Few offsets start an instruction.
    for offset in {9..40}; do
        echo "p:lab/at$offset vfs_statx+$offset" 2>/dev/null >>$tracing/kprobe_events || true
    done
    echo 1 >$tracing/events/lab/enable
    await grep -q OPTIMIZED /sys/kernel/debug/kprobes/list
    awk '$1 == "enter" && $2 > 0 { hit = 1 } END { exit !hit }' $tracing/kprobe_profile
    linger
    echo 0 >$tracing/events/lab/enable
    echo >$tracing/dynamic_events
    echo >$tracing/trace
}

work_tracepoints() {
    echo 'sched:* raw_syscalls:* module:* syscalls:sys_enter_getdents64' >$tracing/set_event
    ls / >/dev/null
    grep -q -m 1 sched_switch $tracing/trace
    linger
    echo >$tracing/set_event
    echo >$tracing/trace
}

work_static_keys() {
    local value key
    for value in 1 0; do
        for key in kernel.sched_schedstats kernel.task_delayacct kernel.bpf_stats_enabled vm.numa_stat; do
            sysctl -q $key=$value
            [ "$(sysctl -n $key)" = $value ]
        done
        linger
    done
    # This one rewrites static calls too.
    for value in full voluntary; do
        echo $value >/sys/kernel/debug/sched/preempt
        grep -qF "($value)" /sys/kernel/debug/sched/preempt
        linger
    done
}

work_bpftrace() {
    bpftrace -e 'kprobe:vfs_read { @kprobe = count() } kretprobe:vfs_write { @back = count() }
        fentry:vfs_open { @fentry = count() } fexit:vfs_open { @fexit = count() }
        tracepoint:syscalls:sys_enter_getdents64 { @tracepoint = count() }
        interval:ms:200 { print("ticks") }' >/tmp/bpftrace 2>&1 &
    await grep -q ticks /tmp/bpftrace || { cat /tmp/bpftrace; false; }
    ls / >/dev/null
    bpftool link list | grep -q tracing
    linger
    finish $!
    (($(grep -c -E '^@(kprobe|back|fentry|fexit|tracepoint): [1-9]' /tmp/bpftrace) == 5))
}

work_sandboxed_service() {
    systemd-run --quiet --unit sandboxed -p Type=exec -p DynamicUser=yes -p PrivateDevices=yes \
        -p IPAddressDeny=any -p RestrictFileSystems='ext4 tmpfs proc' -p ProtectProc=invisible \
        -p ProtectKernelTunables=yes -p ProtectKernelLogs=yes -p SystemCallFilter=@system-service \
        sleep 600
    bpftool cgroup show /sys/fs/cgroup/system.slice/sandboxed.service | grep -q ingress
    grep -q '^Seccomp:.2' "/proc/$(systemctl show -P MainPID sandboxed)/status"
    linger
    systemctl stop sandboxed
}

work_nftables() {
    nft -f - <<'END'
table inet lab {
    chain input { type filter hook input priority 0; ct state established accept; udp dport 9 counter drop; }
    chain output { type nat hook output priority -100; tcp dport 2222 redirect to :22; }
}
END
    echo >/dev/udp/127.0.0.1/9
    nft list chain inet lab input | grep -q 'packets [1-9]'
    head -n 1 </dev/tcp/127.0.0.1/2222 | grep -q ^SSH
    linger
    nft delete table inet lab
}

work_cpu_hotplug() {
    echo 0 >/sys/devices/system/cpu/cpu1/online
    [ "$(getconf _NPROCESSORS_ONLN)" = 1 ]
    linger
    echo 1 >/sys/devices/system/cpu/cpu1/online
    taskset -c 1 true
}

work_swap_and_compaction() {
    local swapped moved
    swapped=$(counter pswpout) moved=$(counter compact_isolated)
    swapon /swap
    # The kernel complains if it finds less than this to reclaim.
    echo '200M swappiness=200' 2>/dev/null >/sys/fs/cgroup/memory.reclaim || true
    (($(counter pswpout) > swapped))
    echo 1 >/proc/sys/vm/compact_memory
    (($(counter compact_isolated) > moved))
    linger
    swapoff /swap
}

work_namespaces() {
    # shellcheck disable=SC2016 # for the inner shell
    local inner='[ $$ = 1 ] && [ "$(id -u)" = 0 ] && ip link set lo up && sleep "$0"'
    local all=(--pid --fork --mount-proc --net --uts --ipc --cgroup --time)
    unshare "${all[@]}" sh -c "$inner" "$LINGER" &
    runuser -u user -- unshare --user --map-root-user "${all[@]}" sh -c "$inner" "$LINGER"
    wait $!
}

work_su_sudo_and_setuid() {
    [ "$(su - user -c "sleep $LINGER; id -un")" = user ]
    [ "$(runuser -u user -- sudo sh -c "sleep $LINGER; id -u")" = 0 ]
    [ "$(runuser -u user -- sudo -u nobody id -un)" = nobody ]
    # It waits for a password that never comes.
    rm -f /tmp/keyboard
    mkfifo /tmp/keyboard
    setpriv --reuid user --regid user --init-groups passwd <>/tmp/keyboard >/dev/null 2>&1 &
    await grep -P '^Uid:\t1000\t0\t' /proc/$!/status
    linger
    kill -KILL $!
    wait $! 2>/dev/null || true
}

work_ssh() {
    local ssh=(runuser -u user -- ssh -q -o BatchMode=yes -o StrictHostKeyChecking=no)
    "${ssh[@]}" 127.0.0.1 "sleep $LINGER; echo \$SSH_CONNECTION" | grep -q '127.0.0.1 22$'
    "${ssh[@]}" -tt ::1 <<<"sleep $LINGER; sudo id; tty; exit" >/tmp/ssh
    grep -q 'uid=0(root)' /tmp/ssh
    grep -q /dev/pts/ /tmp/ssh
}

work_jit() {
    local runtime
    luajit -e 'while true do local n = 0; for i = 1, 1e6 do n = n + i % 7 end; os.execute("sleep 1") end' &
    local runtimes=($!)
    node -e 'setInterval(() => { let n = 0; for (let i = 0; i < 1e5; i++) n += i % 7 }, 300)' &
    for runtime in "${runtimes[@]}" $!; do
        await grep -E ' r.xp 0+ 00:00 0 *$' "/proc/$runtime/maps"
    done
    linger
    finish "${runtimes[0]}"
    finish $!
}

work_upgrade_while_running() {
    busybox sleep 600 &
    local program=$!
    LD_PRELOAD=libjemalloc.so.2 sleep 600 &
    await grep jemalloc /proc/$!/maps
    dpkg --install --no-triggers /opt/*.deb >/dev/null
    [ "$(readlink /proc/$program/exe)" != /usr/bin/busybox ]
    readlink /proc/$program/exe | grep -q '(deleted)$'
    grep -q 'jemalloc.*(deleted)$' /proc/$!/maps
    linger
    finish $program
    finish $!
}

work_container() {
    runc run --detach --bundle /srv/box box </dev/null >/tmp/runc 2>&1 || { cat /tmp/runc; false; }
    [ "$(runc exec box busybox hostname)" = runc ]
    runc exec box busybox sleep "$LINGER"
    runc delete --force box
}

work_preloaded_allocator() {
    LD_PRELOAD=/usr/lib/x86_64-linux-gnu/libjemalloc.so.2 sleep 600 &
    await grep jemalloc /proc/$!/maps
    linger
    finish $!
}

work_piped_core_pattern() {
    grep -q '^|/usr/lib/systemd/systemd-coredump ' /proc/sys/kernel/core_pattern
    sleep 600 &
    await grep -x sleep /proc/$!/comm
    kill -SEGV $!
    wait $! 2>/dev/null || true
    await compgen -G "/var/lib/systemd/coredump/core.sleep.*.$!.*"
}

work_overlayfs() {
    local top
    top=$(mktemp -d -p /srv)
    mkdir "$top"/{upper,work,merged}
    mount -t overlay overlay -o "lowerdir=/usr/bin,upperdir=$top/upper,workdir=$top/work" "$top/merged"
    "$top/merged/sleep" 600 &
    local lower=$!
    touch "$top/merged/tail"
    [ -x "$top/upper/tail" ]
    "$top/merged/tail" -f /dev/null &
    await grep merged/sleep /proc/$lower/maps
    await grep merged/tail /proc/$!/maps
    linger
    finish $lower
    finish $!
    umount "$top/merged"
    rm -r "$top"
}

# The system boots with none, to be quick under emulation.
work_random_addresses() {
    sysctl -q kernel.randomize_va_space=2
    [ "$(grep stack /proc/self/maps)" != "$(grep stack /proc/self/maps)" ]
    work_preloaded_allocator
    work_jit
    sysctl -q kernel.randomize_va_space=0
}

work_service_restarts() {
    local before
    before=$(systemctl show -P MainPID ssh)
    systemctl daemon-reexec
    systemctl restart ssh cron systemd-journald
    [ "$(systemctl show -P MainPID ssh)" != "$before" ]
}

case $1 in
list) compgen -A function work_ | cut -c 6- ;;
set-up) set_up ;;
*) "work_$1" ;;
esac
