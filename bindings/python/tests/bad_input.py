"""Each mistake raises the built-in class that fits it. The guest does not survive."""

import pickle
import time

import exoscope
from harness import TARGET, order, raises

with raises(exoscope.NotFound, "no such running guest"):
    exoscope.open("no-such-guest")
with raises(exoscope.Error, "cannot read"):
    exoscope.open(__file__)
with raises(ValueError, "neither BTF"):
    exoscope.open(TARGET, profile=__file__)
with raises(TypeError):
    exoscope.open(None)

with exoscope.open(TARGET) as closed:
    stale = closed.variable("init_task")
closed.close()
for call in (closed.processes, closed.watch, lambda: stale.pid, lambda: closed.hook("kfree", print)):
    with raises(ValueError, "closed"):
        call()

guest = exoscope.open(TARGET)
task = guest.variable("init_task")
for kind, cause, call in [
    (exoscope.BadAddress, "nothing is mapped at 0x0", lambda: guest.read(0, 1)),
    (ValueError, "no memory", lambda: guest.read_physical(1 << 60, 1)),
    (ValueError, "at most", lambda: guest.read(task, 1 << 40)),
    (exoscope.BadAddress, "nothing is mapped", lambda: guest.object("task_struct", 0).pid),
    (OverflowError, "", lambda: guest.read(-1, 1)),
    (TypeError, "", lambda: guest.read(None, 1)),
    (TypeError, "", lambda: guest.read(0, 1, pid=None)),
    (KeyError, "no process 999999", lambda: guest.read(0, 1, pid=999999)),
    (KeyError, "no symbol no_such", lambda: guest.symbol("no_such")),
    (KeyError, "no type no_such", lambda: guest.object("no_such", 0)),
    (KeyError, "the type of kfree is not known", lambda: guest.variable("kfree")),
    (AttributeError, "struct task_struct has no member no_such", lambda: task.no_such),
    (AttributeError, "no_such", lambda: guest.offset_of("task_struct", "se.no_such")),
    (AttributeError, "no_such", lambda: guest.processes()[0].no_such),
    (IndexError, "no element 16", lambda: task.signal.rlim[16]),
    (TypeError, "no array", lambda: list(task)),
    (TypeError, "no list's head", lambda: task.walk_("task_struct", "tasks")),
    (TypeError, "no list's link", lambda: task.tasks.walk_("task_struct", "pid")),
    (AttributeError, "no_such", lambda: task.tasks.walk_("task_struct", "no_such")),
    (ValueError, "there is no check", lambda: guest.check(only="no-such")),
    (ValueError, "interval", lambda: guest.watch(interval=float("nan"))),
    (ValueError, "severity", lambda: exoscope.check(severity="dire")),
]:
    with raises(kind, cause):
        call()
assert not hasattr(task, "no_such") and hasattr(task, "pid")
assert pickle.loads(pickle.dumps(exoscope.Gone("one", "two"))).hint == "two"

order("reboot")
with raises(exoscope.Gone, "earlier boot"):
    task.pid  # noqa: B018
assert guest.variable("init_task").pid == 0 and guest.processes()[0].pid == 1

watch = guest.watch()
next(watch)
hook = guest.hook("__x64_sys_getpriority", print)
order("kill")
with raises(exoscope.Gone):
    hook.wait()
assert list(watch)[-1].kind == "detached"
deadline = time.monotonic() + 30
with raises(ConnectionError, "exited"):
    # It is asked after once in each tick of the host's clock.
    while time.monotonic() < deadline:
        guest.symbol("init_task")
