"""Checks, watches and hooks."""

import contextlib
import os
import signal
import threading
import time
import warnings

import exoscope
from harness import TARGET, ask, order, raises, symbol

warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
guest = exoscope.open(TARGET)


@exoscope.check
def no_strays(guest):
    yield from (f"{one.name} is {one.pid}" for one in guest.processes() if one.name == "stray")


@exoscope.check(name="broken", severity="low")
def reads_nothing(guest):
    yield str(guest.read(0, 1))


def until(watch, kind, is_it=lambda event: True):
    return next(event for event in watch if event.kind == kind and is_it(event))


def checks():
    assert guest.check(extra=[no_strays]).is_clean
    pid = int(ask("workload idle 1 stray"))
    order(f"hide {pid}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = guest.check(only="hidden-process", extra=[no_strays, reads_nothing])
    assert caught[0].category is exoscope.GuestWarning and caught[0].filename == __file__
    hidden, own = report.findings
    assert (hidden.check, hidden.severity, hidden.facts["pid"]) == ("hidden-process", "critical", pid)
    assert (own.check, own.summary) == ("no-strays", f"stray is {pid}")
    assert (
        report.completed == ["hidden-process", "no-strays"]
        and "nothing is mapped" in report.incomplete["broken"]
    )
    order("undo")
    ask(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do usleep 10000; done")


def watches():
    with guest.watch(extra=[no_strays], duration=80) as watch:
        assert next(watch).kind == "attached"
        pid = int(ask("workload idle 1 stray"))
        assert until(watch, "process-start", lambda event: event.process.pid == pid).process.uid == 0
        finding = until(watch, "finding").finding
        ask(f"kill -9 {pid}; rmmod nls_utf8")
        assert until(watch, "module-unload").module.name == "nls_utf8"
        assert until(watch, "cleared").id == finding.id
    assert list(watch) == []
    assert [event.kind for event in exoscope.watch(TARGET, duration=0.3)][0] == "attached"

    def interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    with raises(KeyboardInterrupt), guest.watch(interval=3600) as watch:
        next(watch)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        list(watch)


def other_threads_run_meanwhile():
    beats, is_done = [], threading.Event()

    def beat():
        while not is_done.wait(0.001):
            beats.append(time.monotonic())

    threading.Thread(target=beat).start()
    start = time.monotonic()
    guest.check()
    end = time.monotonic()
    is_done.set()
    # With the GIL held, there could only be one at either end.
    assert sum(start < one < end for one in beats) > 5


def hooks():
    seen, paths = [], []

    def count(hit):
        seen.append(
            (hit.name, guest.symbol_at(hit.address).name, guest.object("pt_regs", hit.arguments[0]).si)
        )

    def note(hit):
        paths.append(hit.read_text(guest.object("pt_regs", hit.arguments[0]).di))

    with guest.hook("__x64_sys_getpriority", count), guest.hook(symbol("__x64_sys_chdir"), note):
        ask("calls count 50; cd /proc; cd /")
    assert sorted(seen) == [("calls", "__x64_sys_getpriority", 1_000_000 + index) for index in range(50)], (
        seen
    )
    assert paths == ["/proc", "/"]
    ask("calls count 5")
    assert len(seen) == 50

    hook = guest.hook("__x64_sys_getpriority", lambda hit: 1 / 0)
    ask("calls count 5")
    if (child := os.fork()) == 0:
        with contextlib.suppress(ZeroDivisionError):
            guest.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    with raises(ZeroDivisionError):
        hook.wait()
    with raises(KeyError, "no_such_function"):
        guest.hook("no_such_function", print)
    # This one is left to the end of the program.
    guest.hook("__x64_sys_getpriority", print)


for test in (checks, watches, other_threads_run_meanwhile, hooks):
    test()
