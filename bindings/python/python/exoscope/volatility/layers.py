"""A guest's memory, as Volatility's layers."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from volatility3.framework import exceptions, interfaces
from volatility3.framework.configuration import requirements
from volatility3.framework.layers import intel

import exoscope

PAGE = 4096
#: How much is read at once to find out which pages are there.
PROBE = 16 << 20


@functools.cache
def open_guest(target: str, profile: str | None) -> exoscope.Guest:
    """Layers are copied and pickled, so they hold only the target's name."""
    return exoscope.open(target, profile=profile)


class GuestLayer(interfaces.layers.DataLayerInterface):
    """The physical memory of any target of exoscope's. It is never written."""

    @classmethod
    def get_requirements(cls) -> list[interfaces.configuration.RequirementInterface]:
        return [
            requirements.StringRequirement(name="target", optional=False),
            requirements.StringRequirement(name="profile", optional=True),
        ]

    @functools.cached_property
    def _key(self) -> tuple[str, str | None]:
        return str(self.config["target"]), self.config.get("profile")

    @functools.cached_property
    def _ram(self) -> list[range]:
        return open_guest(*self._key).ram()

    @property
    def minimum_address(self) -> int:
        return 0

    @property
    def maximum_address(self) -> int:
        return self._ram[-1].stop - 1

    def is_valid(self, offset: int, length: int = 1) -> bool:
        end = offset + length
        for ram in self._ram:
            if offset in ram:
                offset = ram.stop
        return offset >= end

    def _read_some(self, offset: int, length: int) -> bytes:
        if not 0 <= offset <= self.maximum_address:
            return b""
        return open_guest(*self._key).read_physical(offset, length, partial=True)

    def read(self, offset: int, length: int, pad: bool = False) -> bytes:
        data = self._read_some(offset, length)
        if len(data) == length:
            return data
        if not pad:
            raise exceptions.InvalidAddressException(
                self.name, offset + len(data), "The guest has no memory there"
            )
        padded = bytearray(length)
        for start, part in self._parts(offset, offset + length):
            padded[start - offset : start - offset + len(part)] = part
        return bytes(padded)

    def _parts(self, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        for ram in self._ram:
            at, stop = max(start, ram.start), min(end, ram.stop)
            size = PROBE
            while at < stop:
                part = self._read_some(at, min(stop - at, size))
                if part:
                    yield at, part
                at, size = (at + len(part), PROBE) if part else (at + PAGE - at % PAGE, PAGE)

    def write(self, offset: int, data: bytes) -> None:
        raise exceptions.LayerException(self.name, "exoscope does not write to a guest")

    def scan(
        self,
        context: interfaces.context.ContextInterface,
        scanner: interfaces.layers.ScannerInterface,
        progress_callback: Any = None,
        sections: Iterable[tuple[int, int]] | None = None,
    ) -> Iterable[Any]:
        # Volatility would leave out all 16 MiB around a page that is absent.
        present: list[tuple[int, int]] = []
        for start, length in sorted(sections or [(0, self.maximum_address + 1)]):
            for at, part in self._parts(start, start + length):
                first = present.pop()[0] if present and sum(present[-1]) == at else at
                present.append((first, at + len(part) - first))
        return super().scan(context, scanner, progress_callback, present) if present else []


class FiveLevels(intel.LinuxIntel32e):
    """x86-64's page tables with 57 bits, which Volatility lacks."""

    _maxphyaddr = 52
    _maxvirtaddr = 57
    _structure = [("page map layer 5", 9, False), *intel.LinuxIntel32e._structure]
