"""Tells Volatility what exoscope knows of a guest, so that it has nothing to scan for or to download."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import pathlib
import sys
import tempfile
from typing import Any

from volatility3.framework import constants, interfaces
from volatility3.framework.automagic import construct_layers
from volatility3.framework.configuration import requirements
from volatility3.framework.interfaces.configuration import path_join
from volatility3.framework.layers import intel

import exoscope

from .layers import FiveLevels, GuestLayer, open_guest

SYMBOLS = "volatility3.framework.symbols.linux.LinuxKernelIntermedSymbols"
#: By the architecture, and the levels of its page tables.
TRANSLATIONS: dict[tuple[str, int], type[intel.Intel]] = {
    ("x86", 2): intel.LinuxIntel,
    ("x86", 3): intel.LinuxIntelPAE,
    ("x86-64", 4): intel.LinuxIntel32e,
    ("x86-64", 5): FiveLevels,
}


def _name(of: type) -> str:
    return f"{of.__module__}.{of.__name__}"


def _table_url(guest: exoscope.Guest) -> str:
    """Volatility takes a table only as a file. It is named by its content, so it is never stale."""
    table = guest.volatility_table().encode()
    path = pathlib.Path(
        constants.CACHE_PATH, f"exoscope-{hashlib.sha256(table).hexdigest()[:16]}.json"
    ).absolute()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = pathlib.Path(folder, path.name)
            draft.write_bytes(table)
            os.replace(draft, path)
    return path.as_uri()


class Exoscope(interfaces.automagic.AutomagicInterface):
    """Reads a live Linux guest, or any image that exoscope knows."""

    # Before the search through a file, at 10.
    priority = 5

    @classmethod
    def get_requirements(cls) -> list[interfaces.configuration.RequirementInterface]:
        return [
            requirements.StringRequirement(
                name="guest", description="Read this target of exoscope's, in place of a file", optional=True
            ),
            requirements.StringRequirement(
                name="guest_profile", description="Describe a guest's kernel that has no BTF", optional=True
            ),
            requirements.BooleanRequirement(
                name="guest_pause", description="Hold the guest still meanwhile", optional=True, default=False
            ),
        ]

    def __call__(
        self,
        context: interfaces.context.ContextInterface,
        config_path: str,
        requirement: interfaces.configuration.RequirementInterface,
        progress_callback: Any = None,
    ) -> None:
        if self.config.get("guest") is None:
            return
        try:
            self._configure(context, config_path, requirement)
        except (exoscope.Error, OSError) as error:
            # Volatility would hide any other exception, and blame the file.
            sys.exit(f"error: {error}")
        magic = construct_layers.ConstructionMagic(context, path_join(self.config_path, "ConstructionMagic"))
        magic(context, config_path, requirement)

    def _configure(
        self,
        context: interfaces.context.ContextInterface,
        config_path: str,
        requirement: interfaces.configuration.RequirementInterface,
    ) -> None:
        target, profile = str(self.config["guest"]), self.config.get("guest_profile")
        guest = open_guest(target, profile)
        info = guest.info()
        translation = TRANSLATIONS.get((info.architecture, info.paging_levels))
        if translation is None:
            raise exoscope.Error(f"Volatility cannot read {info.architecture} guests", "exoscope itself can")
        mask = (1 << translation._maxvirtaddr) - 1
        layer = {
            "class": _name(translation),
            "page_map_offset": info.page_table,
            "kernel_virtual_offset": (info.kaslr_offset or 0) & mask,
            "memory_layer.class": _name(GuestLayer),
            "memory_layer.target": target,
        } | ({} if profile is None else {"memory_layer.profile": profile})
        wanted = (requirements.TranslationLayerRequirement, requirements.SymbolTableRequirement)
        for path, part in self.find_requirements(context, config_path, requirement, wanted, shortcut=False):
            is_layer = isinstance(part, requirements.TranslationLayerRequirement)
            values = (
                layer if is_layer else {"class": SYMBOLS, "isf_url": _table_url(guest), "symbol_mask": mask}
            )
            for key, value in values.items():
                context.config[path_join(path, key)] = value
        if self.config.get("guest_pause"):
            pause = contextlib.ExitStack()
            pause.enter_context(guest.paused())
            atexit.register(pause.close)
