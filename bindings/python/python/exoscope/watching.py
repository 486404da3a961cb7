"""Follows a guest over time."""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from . import _native
from .checks import Check
from .errors import Error
from .records import Event, Finding, Module, TracingHook

if TYPE_CHECKING:
    from .guest import Guest

#: Checks of your own run this many seconds apart.
BETWEEN_OWN_CHECKS = 1.0
#: Another thread may close the watch, and is heard within this many seconds.
LONGEST_SLEEP = 0.25


def _event(row: dict[str, Any]) -> Event:
    for key, record in (("module", Module), ("hook", TracingHook), ("finding", Finding)):
        if key in row:
            row[key] = record(**row[key])
    return Event(time=time.time(), **row)


class Watch:
    """An iterator over a guest's events. It ends when the guest is gone, the time is up, or it is closed.

    It looks at the guest only while you iterate, and its first event is `attached`.
    """

    def __init__(
        self, native: _native.Watch, duration: float | None, extra: Iterable[Check], open: Callable[[], Guest]
    ) -> None:
        self._native: _native.Watch | None = native
        self._end = math.inf if duration is None else time.monotonic() + duration
        self._queue: deque[Event] = deque()
        self._open = open
        self._guest: Guest | None = None
        self._standing: dict[Check, set[str]] = {check: set() for check in extra}
        self._failures: dict[Check, str] = {}
        self._own_checks_due = math.inf

    def __iter__(self) -> Watch:
        return self

    def __next__(self) -> Event:
        while not self._queue:
            native, left = self._native, self._end - time.monotonic()
            try:
                wait = None if native is None or left <= 0 else native.until_next_sweep()
                if native is None or wait is None:
                    self.close()
                    raise StopIteration
                time.sleep(min(wait, left, LONGEST_SLEEP))
                if wait <= min(left, LONGEST_SLEEP):
                    self._sweep(native)
            except ValueError:
                if self._native is not None:
                    raise
        return self._queue.popleft()

    def _sweep(self, native: _native.Watch) -> None:
        for event in map(_event, native.sweep()):
            self._queue.append(event)
            if event.kind in ("attached", "restored"):
                self._own_checks_due = 0
            elif event.kind in ("rebooted", "saved", "crashed", "detached"):
                self._own_checks_due = math.inf
        if time.monotonic() >= self._own_checks_due:
            for check in self._standing:
                self._run(check)
            self._own_checks_due = time.monotonic() + BETWEEN_OWN_CHECKS

    def _run(self, check: Check) -> None:
        try:
            self._guest = self._guest or self._open()
            found = {finding.id: finding for finding in check(self._guest)}
        except Error as error:
            message = f"{check.name} is incomplete: {error}"
            if self._failures.get(check) != message:
                self._queue.append(Event("warning", time.time(), message=message))
            self._failures[check] = message
            return
        now, standing = time.time(), self._standing[check]
        self._queue.extend(Event("cleared", now, id=id, message=check.name) for id in standing - found.keys())
        self._queue.extend(
            Event("finding", now, id=id, finding=found[id]) for id in found if id not in standing
        )
        self._standing[check] = set(found)
        self._failures.pop(check, None)

    def close(self) -> None:
        """Ends it, and removes any breakpoints of its own."""
        native, self._native = self._native, None
        with contextlib.ExitStack() as stack:
            for part in (self._guest, native):
                if part is not None:
                    stack.callback(part.close)

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
