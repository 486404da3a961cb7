"""Text that a guest chose."""

from . import _native


class Text(str):
    """A string that prints and formats as one harmless line, whatever the guest put in it.

    It compares, searches and hashes as the plain text. `bytes(text)` gives the exact bytes.
    """

    __slots__ = ()

    def __bytes__(self) -> bytes:
        return self.encode("utf-8", "surrogateescape")

    def __str__(self) -> str:
        return _native.escape(bytes(self))

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)
