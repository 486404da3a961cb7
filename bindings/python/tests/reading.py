"""Listings, memory, symbols and structures."""

import os
import pathlib
import sys

import exoscope
from harness import TARGET, ask, order, symbol

assert pathlib.Path(exoscope.__file__).is_relative_to(sys.prefix)
guest = exoscope.open(TARGET)
pid = int(ask("workload idle 1 reader marked"))


def listings():
    assert guest.info().kernel == ask("uname -r")
    assert TARGET in [vm.name for vm in exoscope.vms()]
    lines = [line.split() for line in ask(f"cat /proc/{pid}/maps").splitlines()]
    ours = [[f"{one.start:08x}-{one.end:08x}", one.permissions, one.path] for one in guest.regions(pid)]
    assert ours == [[words[0], words[1], "".join(words[5:])] for words in lines]

    server = int(ask("ip link set lo up; nc -l -p 7777 >/dev/null 2>&1 & echo $!"))
    ask("until grep -qi :1e61 /proc/net/tcp /proc/net/tcp6; do usleep 10000; done")
    [socket] = [one for one in guest.sockets() if one.pid == server]
    link = ask(f"readlink /proc/{server}/fd/{socket.fd}")
    assert (socket.state, socket.local[-5:], f"socket:[{socket.inode}]") == ("LISTEN", ":7777", link)
    assert link in [file.path for file in guest.files(server)]
    ask("echo from-the-test >/dev/kmsg")
    assert "from-the-test" in [record.message for record in guest.log()]

    listed = {one.pid: one for one in guest.processes()}
    ask(f"kill -9 {server}; wait {server}; true")
    assert (listed[server].name, listed[server].uid) == ("nc", None)
    assert listed[pid].cmdline == "workload idle 1 reader marked" and listed[pid] in guest.processes()


def hostile_text():
    odd = int(ask(r"""workload idle 1 "$(printf 'a\033[2J\377')" """))
    [name] = [one.name for one in guest.processes() if one.pid == odd]
    assert bytes(name) == os.fsencode(name) == b"a\x1b[2J\xff"
    assert str(name) == f"{name}" == "%s" % name == r"a\u{1b}[2J\xff"  # noqa: UP031


def memory_and_symbols():
    banner, version = symbol("linux_banner"), ask("cat /proc/version")
    assert guest.symbol("linux_banner") == banner and guest.read_text(banner) == version + "\n"
    assert guest.read(banner, 13) == guest.read_physical(guest.translate(banner), 13) == b"Linux version"
    assert guest.translate(banner) == int(order(f"physical {banner}"))
    assert any(guest.translate(banner) in part for part in guest.ram())
    arguments = int(ask(f"awk '{{print $48}}' /proc/{pid}/stat"))
    assert guest.read(arguments, 14, pid=pid) == b"workload\0idle\0"
    top = next(one.end for one in guest.regions(pid) if one.path == "[stack]")
    assert len(guest.read(top - 10, 64, pid=pid, partial=True)) == 10

    setup = symbol("dummy_setup")
    assert guest.symbol("dummy:dummy_setup") == setup
    assert guest.symbol_at(setup + 1) == exoscope.Symbol("dummy_setup", setup, "dummy")
    assert guest.symbol_at(banner + 1).name == "linux_banner" and guest.symbol_at(1 << 40) is None


def structures():
    idle = guest.variable("init_task")
    assert (idle.comm, idle.mm, idle.type_, int(idle)) == (
        "swapper/0",
        None,
        "struct task_struct",
        symbol("init_task"),
    )
    [task] = [task for task in idle.tasks.walk_("task_struct", "tasks") if task.pid == pid]
    assert task == guest.object(
        "task_struct", next(one.address for one in guest.processes() if one.pid == pid)
    )
    ask(f"renice -n 7 -p {pid}; echo -77 >/proc/{pid}/oom_score_adj")
    assert (task.static_prio, task.signal.oom_score_adj, task.in_execve) == (127, -77, 0)
    assert task.mm.arg_start == int(ask(f"awk '{{print $48}}' /proc/{pid}/stat"))
    assert task.real_parent.comm == ask("cat /proc/1/comm") and task.cred.uid.val == 0
    assert "pid" in dir(task) and task.member_("mm.pgd").type_ == "pgd_t *"
    assert guest.offset_of("task_struct", "comm") == int(order("offset task_struct comm"))
    assert guest.symbol_at(task.sched_class.pick_next_task) is not None

    limits = [limit.rlim_cur for limit in task.signal.rlim]
    assert limits[7] == int(ask("ulimit -n")) and task.signal.rlim[-16] == task.signal.rlim[0]
    ask("exec 7</init")
    assert (
        guest.read_text(idle.tasks.walk_("task_struct", "tasks")[0].files.fdt.fd[7].f_path.dentry.d_name.name)
        == "init"
    )

    modules = guest.variable("modules").walk_("module", "list")
    assert [module.name for module in modules] == [
        line.split()[0] for line in ask("cat /proc/modules").splitlines()
    ]
    assert guest.variable("saved_command_line").rstrip() == ask("cat /proc/cmdline")
    assert guest.variable("sysctl_max_map_count", "int") == int(ask("cat /proc/sys/vm/max_map_count"))
    assert [queue.cpu for queue in guest.per_cpu("runqueues")] == list(range(int(ask("nproc"))))

    # Bit fields that share a byte.
    ask(
        "nc -l -p 7778 >/dev/null 2>&1 & until grep -qi :1e62 /proc/net/tcp /proc/net/tcp6; do usleep 10000; done"
    )
    [address] = [one.address for one in guest.sockets() if one.local.endswith(":7778")]
    common = guest.object("struct sock_common", address)
    assert (common.skc_num, common.skc_reuse, common.skc_reuseport, common.skc_net_refcnt) == (7778, 1, 0, 1)


def pauses():
    with guest.paused():
        assert order("status") == "paused"
        assert guest.registers()[0]["cr0"] >> 31 & 1 and guest.registers() == guest.registers()
    assert order("status") == "running"

    first, second = guest.paused(), guest.paused()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    if os.fork() == 0:
        second.__exit__(None, None, None), guest.close(), os._exit(0)
    os.wait()
    assert order("status") == "paused"
    second.__exit__(None, None, None)
    assert order("status") == "running"


def a_pause_ends_with_its_owner_whatever_its_children_do():
    gate, opener = os.pipe()
    if (owner := os.fork()) == 0:
        with guest.paused():
            if os.fork() == 0:
                os.close(opener), os.read(gate, 1)
            os._exit(0)
    os.waitpid(owner, 0)
    assert ask("echo runs") == "runs"
    os.close(opener)


for test in (
    listings,
    hostile_text,
    memory_and_symbols,
    structures,
    pauses,
    a_pause_ends_with_its_owner_whatever_its_children_do,
):
    test()
