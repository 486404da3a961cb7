"""A guest, or an image of one."""

from __future__ import annotations

import builtins
import contextlib
import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex

from . import _native
from ._native import Process
from .checks import Check
from .errors import Error, NoMember, NotFound
from .hooks import Hit, Hook, Hooks
from .objects import Object, value_of
from .records import File, Finding, Info, Message, Module, Region, Report, Socket, Symbol, TracingHook, Vm
from .text import Text
from .watching import Watch

Path = str | os.PathLike[str]
Names = str | Iterable[str]
Allowed = Iterable[tuple[str, str]]


def _names(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def vms() -> list[Vm]:
    """The guests that run on this host."""
    return [Vm(**row) for row in _native.vms()]


def open(target: Path, *, profile: Path | None = None) -> Guest:
    """Opens a guest's name, `qmp:SOCKET`, `libvirt:NAME`, `xen:NAME`, `pid:N`, or the path of an image.

    Only a kernel without BTF needs a profile, and then not for processes and modules.
    """
    return Guest(target, profile=profile)


def watch(
    target: Path,
    *,
    duration: float | None = None,
    interval: float = 0.05,
    exact: bool = False,
    only: Names = (),
    skip: Names = (),
    allow: Allowed = (),
    kernel: Path | None = None,
    extra: Iterable[Check] = (),
    profile: Path | None = None,
) -> Watch:
    """Watches a guest, which need not have booted yet. Times are in seconds.

    With `exact`, breakpoints catch every exec, exit and module load. For the rest, see `Guest.check`.
    """
    choice = (_names(only), _names(skip), list(allow), kernel)
    native = _native.Watch(os.fspath(target), profile, interval, exact, choice)
    return Watch(native, duration, extra, lambda: Guest(target, profile=profile))


class Guest:
    """A guest, or an image of one. Every answer is read afresh, and it follows a reboot by itself.

    A listing that may be incomplete, or that has a hidden entry, issues a `GuestWarning`. Threads may share it.
    """

    def __init__(self, target: Path, *, profile: Path | None = None) -> None:
        self._native = _native.Guest(os.fspath(target), profile)
        self._profile = profile
        self._hooks = Hooks(self._native)
        # The same one, once for each `with` that is under way.
        self._pauses: list[_native.Pause] = []
        self._pause_lock = threading.Lock()

    @property
    def name(self) -> Text:
        """The hypervisor's name for it, or the image's path."""
        return self._native.name

    @property
    def uuid(self) -> str | None:
        """Its UUID, if it has one."""
        return self._native.uuid

    def info(self) -> Info:
        """Its kernel, its paging, and the checks that apply to it."""
        return Info(**self._native.info())

    def processes(self) -> list[Process]:
        """Every process that the kernel has any record of, by pid.

        Their ids, names, addresses and starts are read now. The rest of them all is read when any of it is
        first wanted, or a pause ends, or the guest is closed. It is None for one that has exited by then.
        """
        return self._native.processes()

    def threads(self) -> list[Process]:
        """Every thread of those processes, read in full."""
        return self._native.threads()

    def modules(self) -> list[Module]:
        """Every module that the kernel has any record of, newest first."""
        return [Module(**row) for row in self._native.modules()]

    def sockets(self) -> list[Socket]:
        """The sockets of every network namespace, each once for each process that holds it."""
        return [Socket(**row) for row in self._native.sockets()]

    def regions(self, pid: int | None = None) -> list[Region]:
        """The memory regions of one process or of all."""
        return [Region(**row) for row in self._native.regions(pid)]

    #: The command's name for the same.
    maps = regions

    def files(self, pid: int | None = None) -> list[File]:
        """The open files of one process or of all."""
        return [File(**row) for row in self._native.files(pid)]

    def log(self) -> list[Message]:
        """The kernel's log, oldest first."""
        return [Message(**row) for row in self._native.log()]

    def tracing_hooks(self) -> list[TracingHook]:
        """Each ftrace, kprobe, tracepoint, BPF and live-patch hook inside the guest."""
        return [TracingHook(**row) for row in self._native.tracing_hooks()]

    def read(self, address: SupportsIndex, size: int, *, pid: int = 0, partial: bool = False) -> bytes:
        """Reads the kernel's memory, or a process's. With `partial`, it stops at a page that is not there."""
        return self._native.read(operator.index(pid), address, size, partial)

    def read_physical(self, address: int, size: int, *, partial: bool = False) -> bytes:
        """Reads the guest's RAM. With `partial`, it stops at a page that is not there."""
        return self._native.read(None, address, size, partial)

    def read_text(self, address: SupportsIndex, limit: int = 4096, *, pid: int = 0) -> Text:
        """The text that ends at a NUL, or else after `limit` bytes."""
        return self._native.read_text(pid, address, limit)

    def translate(self, address: SupportsIndex, *, pid: int = 0) -> int:
        """The physical address behind one of the kernel's, or of a process's."""
        return self._native.translate(pid, address)

    def ram(self) -> list[range]:
        """The physical addresses that can hold RAM, in order."""
        return [range(start, end) for start, end in self._native.ram()]

    def symbol(self, name: str) -> int:
        """The address of a symbol, such as `init_task`, or `MODULE:NAME` for a module's."""
        return self._native.symbol(name)

    def symbol_at(self, address: SupportsIndex) -> Symbol | None:
        """The symbol in which an address lies, if it lies in the kernel's image or in a module."""
        row = self._native.symbol_at(address)
        return None if row is None else Symbol(**row)

    def variable(self, name: str, type: str | None = None) -> Any:
        """A variable of the kernel's, in the form in which `Object` gives a member.

        BTF has the types of few. exoscope knows those of the most wanted, and for another you give it.
        """
        native = self._native
        return value_of(native.variable(name) if type is None else native.object(type, native.symbol(name)))

    def per_cpu(self, name: str, type: str | None = None) -> list[Any]:
        """Each online CPU's own value of a per-CPU variable."""
        native = self._native
        return Object(
            native.variable(name) if type is None else native.object(type, native.symbol(name))
        ).per_cpu_()

    def object(self, type: str, address: SupportsIndex) -> Object:
        """What lies at an address, if it is of a type such as `task_struct`, `struct page *` or `u32[4]`."""
        return Object(self._native.object(type, address))

    def offset_of(self, type: str, path: str) -> int:
        """How far into a type the member at a path such as `se.vruntime` lies, in bytes."""
        self._native.object(type, 0)
        try:
            return self._native.offset_of(type, path)
        except NotFound as error:
            raise NoMember(error.args[0], error.hint) from None

    def registers(self) -> dict[int, dict[str, int]]:
        """The registers of each vCPU of an x86 guest, as far as its source gives them."""
        return self._native.registers()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Holds the guest still within a `with`, or several. It runs again even if this process is killed."""
        with self._pause_lock:
            self._pauses.append(self._pauses[0] if self._pauses else self._native.pause())
        try:
            yield
            self._native.settle()
        finally:
            with self._pause_lock:
                pause = self._pauses.pop()
                if not self._pauses:
                    pause.resume()

    def check(
        self,
        *,
        only: Names = (),
        skip: Names = (),
        allow: Allowed = (),
        kernel: Path | None = None,
        extra: Iterable[Check] = (),
    ) -> Report:
        """Runs the chosen checks once, and then the `extra` ones of your own.

        `allow` has pairs of a check and a finding's identity. `kernel` is the file that the guest booted.
        """
        row = self._native.check((_names(only), _names(skip), list(allow), kernel))
        findings = [Finding(**finding) for finding in row["findings"]]
        report = Report(findings, row["completed"], dict(row["incomplete"]), row["warnings"])
        for check in extra:
            try:
                report.findings.extend(check(self))
                report.completed.append(check.name)
            except Error as error:
                report.incomplete[check.name] = str(error)
        return report

    def watch(
        self,
        *,
        duration: float | None = None,
        interval: float = 0.05,
        exact: bool = False,
        only: Names = (),
        skip: Names = (),
        allow: Allowed = (),
        kernel: Path | None = None,
        extra: Iterable[Check] = (),
    ) -> Watch:
        """Its events, as from `exoscope.watch`."""
        # This fails if it is closed.
        self._native.ram()
        return watch(
            self._native.target,
            duration=duration,
            interval=interval,
            exact=exact,
            only=only,
            skip=skip,
            allow=allow,
            kernel=kernel,
            extra=extra,
            profile=self._profile,
        )

    def hook(
        self, site: str | SupportsIndex, callback: Callable[[Hit], Any], *, pid: int | None = None
    ) -> Hook:
        """Has `callback` run whenever the guest reaches a kernel function, or an address.

        With `pid`, the address is that process's. The hook lasts until it or the guest is closed.
        """
        if isinstance(site, str) and pid is not None:
            raise ValueError("a hook in a process needs an address; for a kernel function, test hit.pid")
        if not callable(callback):
            raise TypeError("the callback must be callable")
        self._native.ram()
        return Hook(self, self._hooks, site if isinstance(site, str) else operator.index(site), pid, callback)

    def volatility_table(self) -> str:
        """The JSON of the symbol table that Volatility 3 needs."""
        return self._native.volatility_table()

    def close(self) -> None:
        """Removes its hooks and lets it go. Any later call raises ValueError."""
        try:
            self._hooks.close()
        finally:
            self._native.close()

    def __enter__(self) -> Guest:
        return self

    def __exit__(self, *_: builtins.object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<exoscope.Guest {self.name}>"
