"""Checks of your own."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, overload

from .records import Finding

if TYPE_CHECKING:
    from .guest import Guest

SEVERITIES = ("low", "medium", "high", "critical")
#: A running guest may be halfway through a change for this many seconds.
BETWEEN_LOOKS = 0.035

Look = Callable[["Guest"], Iterable[str]]


@dataclass(frozen=True)
class Check:
    """A function that yields one line for each thing that is wrong with a guest."""

    look: Look
    name: str
    severity: str

    def __call__(self, guest: Guest) -> list[Finding]:
        """What two looks in a row both show."""
        first = set(self.look(guest))
        if not first:
            return []
        time.sleep(BETWEEN_LOOKS)
        return [self._finding(line) for line in dict.fromkeys(self.look(guest)) if line in first]

    def _finding(self, line: str) -> Finding:
        summary = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(line))
        digest = hashlib.sha256(f"{self.name} {summary}".encode()).hexdigest()
        return Finding(id=digest[:16], check=self.name, severity=self.severity, summary=summary)


@overload
def check(look: Look, /) -> Check: ...
@overload
def check(*, name: str | None = None, severity: str = "medium") -> Callable[[Look], Check]: ...
def check(
    look: Look | None = None, /, *, name: str | None = None, severity: str = "medium"
) -> Check | Callable[[Look], Check]:
    """Makes a function a check, for the `extra` of `Guest.check` and `Guest.watch`."""
    if severity not in SEVERITIES:
        raise ValueError(f"there is no severity {severity!r}; there are {', '.join(SEVERITIES)}")

    def decorate(look: Look) -> Check:
        return Check(look, name or look.__name__.replace("_", "-"), severity)

    return decorate if look is None else decorate(look)
