"""What listings, checks and watches give. What could not be read is None. Times count seconds from 1970."""

from dataclasses import dataclass, field

from ._native import Process
from .text import Text


@dataclass(frozen=True, slots=True)
class Vm:
    """A guest that runs on this host. `target` means it and no other."""

    name: Text
    target: str
    hypervisor: str
    pid: int | None
    uuid: str | None
    id: str | None


@dataclass(frozen=True, slots=True)
class Info:
    """What a guest runs, how it is read, and the checks that can run on it."""

    source: str
    memory_bytes: int
    kernel: Text | None
    banner: Text | None
    hostname: Text | None
    architecture: str
    page_size: int
    paging_levels: int
    page_table: int
    kaslr_offset: int | None
    uptime_seconds: float | None
    boot_time: float | None
    types_from: str
    checks: list[str]


@dataclass(frozen=True, slots=True)
class Module:
    """A kernel module. Its code starts at `base`, and its `struct module` lies at `address`."""

    name: Text
    size: int
    state: str
    base: int
    address: int


@dataclass(frozen=True, slots=True)
class Socket:
    """A socket, with one process that holds it, if any does."""

    pid: int | None
    name: Text | None
    fd: int | None
    protocol: str
    type: str
    local: Text
    remote: Text
    state: str
    uid: int | None
    inode: int | None
    peer_inode: int | None
    namespace: int
    address: int


@dataclass(frozen=True, slots=True)
class Region:
    """One line of `/proc/PID/maps`."""

    pid: int
    name: Text
    start: int
    end: int
    readable: bool
    writable: bool
    executable: bool
    shared: bool
    offset: int
    device: tuple[int, int]
    inode: int
    path: Text | None

    @property
    def permissions(self) -> str:
        """Four letters, such as `r-xp`."""
        flags = (self.readable, self.writable, self.executable, self.shared)
        return "".join(pair[flag] for pair, flag in zip(("-r", "-w", "-x", "ps"), flags, strict=True))


@dataclass(frozen=True, slots=True)
class File:
    """One entry of `/proc/PID/fd`."""

    pid: int
    name: Text
    fd: int
    path: Text | None
    type: str | None
    flags: int
    position: int
    device: tuple[int, int] | None
    inode: int | None


@dataclass(frozen=True, slots=True)
class Message:
    """A record of the kernel's log. `seconds` counts from the boot."""

    sequence: int
    seconds: float
    level: int
    facility: int
    message: Text


@dataclass(frozen=True, slots=True)
class TracingHook:
    """An ftrace, kprobe, tracepoint, BPF or live-patch hook inside the guest."""

    mechanism: str
    site: Text
    owner: Text
    handler: Text
    redirects: bool
    identity: Text


@dataclass(frozen=True, slots=True)
class Symbol:
    """A symbol, with its module unless it is the kernel's own."""

    name: Text
    address: int
    module: Text | None


@dataclass(frozen=True, slots=True)
class Finding:
    """A condition that should not hold. Its id stays the same for as long as it does."""

    id: str
    check: str
    severity: str
    summary: str
    evidence: str = ""
    technique: str | None = None
    facts: dict[str, int | Text] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Report:
    """The outcome of some checks. `incomplete` has the reason of each that could not read all it needs."""

    findings: list[Finding]
    completed: list[str]
    incomplete: dict[str, str]
    warnings: list[str]

    @property
    def is_clean(self) -> bool:
        """Whether every check ran to its end, and none found anything."""
        return not self.findings and not self.incomplete


@dataclass(frozen=True, slots=True)
class Event:
    """Something that a watch saw. `kind` is as in the command's JSON, and says which fields are set."""

    kind: str
    time: float
    process: Process | None = None
    #: Whether a `process-start` is of a process that was known already, with another program.
    exec: bool = False
    module: Module | None = None
    hook: TracingHook | None = None
    finding: Finding | None = None
    #: That of a `finding`, and of the one that is `cleared`.
    id: str | None = None
    #: A warning, a reason, the kernel that is `attached`, or the check that is `cleared`.
    message: str | None = None
