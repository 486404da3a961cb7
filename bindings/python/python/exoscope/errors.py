"""Exceptions and warnings. Each exception is also of the built-in class that fits it."""

import inspect
import os
import warnings


class Error(Exception):
    """A failure, with the next step in `hint`."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint

    def __str__(self) -> str:
        return "; ".join(filter(None, [self.args[0], self.hint]))


class NotFound(Error, KeyError):
    """There is no such guest, file, process, symbol or type."""


class NoMember(NotFound, AttributeError):
    """The structure has no such member in this kernel."""


class PermissionDenied(Error, PermissionError):
    """This process may not read the target."""


class BadTarget(Error, ValueError):
    """The target is ambiguous, damaged, or no source of memory."""


class BadFile(Error, ValueError):
    """A profile or a kernel's file cannot be read, or is of another kernel."""


class BadAddress(Error, ValueError):
    """Nothing is mapped at the address, or the source has no memory there."""


class WrongType(Error, TypeError):
    """The object's type does not allow that."""


class NoKernel(Error):
    """No running Linux kernel was found. A guest that is booting gives this too."""


class Unreadable(Error):
    """The kernel does not describe, or no longer holds, what was asked for."""


class Gone(Error, ConnectionError):
    """The guest has gone away, or an object is of an earlier boot."""


class Refused(Error):
    """The hypervisor would not pause the guest, or cannot give it that hook."""


class GuestWarning(UserWarning):
    """An answer may be incomplete, or the kernel's records disagree."""


def warn(message: str) -> None:
    """Issues a warning in the name of the first caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, GuestWarning, stacklevel=level)
