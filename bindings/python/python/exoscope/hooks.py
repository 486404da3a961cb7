"""Breakpoints that call your own functions."""

from __future__ import annotations

import atexit
import contextlib
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from . import _native
from .errors import Gone, Refused
from .text import Text

if TYPE_CHECKING:
    from .guest import Guest

GENERAL = ("rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", *(f"r{number}" for number in range(8, 16)))
ARGUMENTS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
#: A hook that the guest has ended is noticed within this many seconds.
BETWEEN_LOOKS = 0.1


@dataclass(frozen=True, slots=True)
class Hit:
    """A vCPU that waits at a hook. Its thread is not known in the first instructions of the kernel's entry."""

    vcpu: int
    address: int
    registers: dict[str, int]
    pid: int | None
    tid: int | None
    uid: int | None
    name: Text | None
    #: Where the thread's `task_struct` lies.
    task_address: int | None
    guest: Guest = field(repr=False)

    @property
    def arguments(self) -> tuple[int, ...]:
        """The first six integer arguments, if this is the start of a function."""
        return tuple(self.registers[name] for name in ARGUMENTS)

    def read(self, address: int, size: int) -> bytes:
        """Reads the memory of the thread's process, or the kernel's."""
        return self.guest.read(address, size, pid=self.pid or 0)

    def read_text(self, address: int, limit: int = 4096) -> Text:
        """The same, up to a NUL."""
        return self.guest.read_text(address, limit, pid=self.pid or 0)


class Hooks:
    """A guest's hooks. While it has none, it is free for another tracer."""

    def __init__(self, guest: _native.Guest) -> None:
        self._guest = guest
        self._native: _native.Breakpoints | None = None
        self._all: set[Hook] = set()
        self._lock = threading.Lock()

    def enter(self, hook: Hook) -> _native.Breakpoints:
        with self._lock:
            if self._native is None:
                self._native = _native.Breakpoints(self._guest)
                # No callback may start once the interpreter has begun to shut down.
                atexit.register(self.close)
            self._all.add(hook)
            return self._native

    def leave(self, hook: Hook) -> None:
        with self._lock:
            self._all.discard(hook)
            if self._all or self._native is None:
                return
            native, self._native = self._native, None
            atexit.unregister(self.close)
        try:
            native.close()
        except Refused:
            self._raise_if_gone()
            raise

    def _raise_if_gone(self) -> None:
        """QEMU closes its stub a moment before it is gone."""
        for _ in range(10):
            time.sleep(BETWEEN_LOOKS)
            try:
                self._guest.symbol("_stext")
            except Gone as gone:
                raise gone from None

    def close(self) -> None:
        """Closes every hook, even if closing one raises."""
        with contextlib.ExitStack() as stack:
            for hook in list(self._all):
                stack.callback(hook.close)


class Hook:
    """A breakpoint. Its callback runs on a thread of the library's, while the vCPU waits.

    If the callback raises, it is not run again, and `wait` or `close` raises the same.
    """

    def __init__(
        self, guest: Guest, hooks: Hooks, site: str | int, pid: int | None, callback: Callable[[Hit], object]
    ) -> None:
        self._guest, self._hooks, self._callback = guest, hooks, callback
        self._error: BaseException | None = None
        self._has_stopped = threading.Event()
        self._all = hooks.enter(self)
        try:
            self._native = self._all.set(site, pid, self._call)
        except BaseException:
            hooks.leave(self)
            raise

    def _call(self, row: dict[str, Any]) -> None:
        if self._has_stopped.is_set():
            return
        registers = dict(zip(GENERAL, row.pop("general"), strict=True), rip=row["address"])
        try:
            self._callback(Hit(registers=registers, guest=self._guest, **row))
        except BaseException as error:
            self._error = error
            self._has_stopped.set()

    def wait(self, seconds: float | None = None) -> None:
        """Waits for that long, or until the hook ends. If it has ended by itself, this raises why."""
        end = math.inf if seconds is None else time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            if self._has_stopped.wait(min(left, BETWEEN_LOOKS)) or self._has_ended():
                return self.close()

    def _has_ended(self) -> bool:
        try:
            return self._all.has_ended()
        except ValueError:
            return True

    def close(self) -> None:
        """Removes it. Once that has returned, its callback is not run again."""
        self._has_stopped.set()
        try:
            self._native.close()
        finally:
            self._hooks.leave(self)
        error, self._error = self._error, None
        if error is not None:
            raise error

    def __enter__(self) -> Hook:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
