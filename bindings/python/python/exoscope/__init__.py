"""Reads and watches a running Linux guest from its host, with no agent, no profile and no pause.

with exoscope.open("web-1") as guest:
    for process in guest.processes():
        print(process.pid, process.name)
"""

from . import _native
from ._native import Process
from .checks import Check, check
from .errors import (
    BadAddress,
    BadFile,
    BadTarget,
    Error,
    Gone,
    GuestWarning,
    NoKernel,
    NoMember,
    NotFound,
    PermissionDenied,
    Refused,
    Unreadable,
    WrongType,
)
from .guest import Guest, open, vms, watch
from .hooks import Hit, Hook
from .objects import Object
from .records import (
    Event,
    File,
    Finding,
    Info,
    Message,
    Module,
    Region,
    Report,
    Socket,
    Symbol,
    TracingHook,
    Vm,
)
from .text import Text
from .watching import Watch

__version__ = _native.VERSION

__all__ = [
    "BadAddress",
    "BadFile",
    "BadTarget",
    "Check",
    "Error",
    "Event",
    "File",
    "Finding",
    "Gone",
    "Guest",
    "GuestWarning",
    "Hit",
    "Hook",
    "Info",
    "Message",
    "Module",
    "NoKernel",
    "NoMember",
    "NotFound",
    "Object",
    "PermissionDenied",
    "Process",
    "Refused",
    "Region",
    "Report",
    "Socket",
    "Symbol",
    "Text",
    "TracingHook",
    "Unreadable",
    "Vm",
    "Watch",
    "WrongType",
    "check",
    "open",
    "vms",
    "watch",
]
