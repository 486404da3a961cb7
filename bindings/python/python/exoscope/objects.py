"""The kernel's structures, by the names of their members."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from . import _native
from .errors import NoMember, NotFound, WrongType


def value_of(place: _native.Place) -> Any:
    """What lies at a place, in the form in which `Object` gives its members."""
    shape = place.shape
    if shape == "integer":
        return place.integer()
    if shape == "text":
        return place.text()
    if shape != "pointer":
        return Object(place)
    target = place.follow()
    if target.address == 0:
        return None
    return place.text() if target.shape == "integer" and target.type_name() == "char" else Object(target)


class Object:
    """A place in the kernel's memory, with its type. It holds no bytes: each read of it is fresh.

    `task.pid` and `task["pid"]` read a member, and `array[2]` an element. An integer gives an int, and a
    `char` array or pointer gives Text. Another pointer gives the Object that it points at, or None. A
    structure or an array gives an Object. `int(object)` is its address, and `object[0]` its own value.

    Its own attributes end with `_`, so that they hide no member.
    """

    __slots__ = ("_place",)

    def __init__(self, place: _native.Place) -> None:
        self._place = place

    @property
    def address_(self) -> int:
        """Where it starts."""
        return self._place.address

    @property
    def type_(self) -> str:
        """Its type, as C spells it."""
        return self._place.type_name()

    @property
    def size_(self) -> int:
        """How many bytes it takes."""
        return self._place.size()

    def member_(self, path: str) -> Object:
        """The place of the member at a path such as `mm.pgd`, whatever its type."""
        try:
            return Object(self._place.member(path))
        except NotFound as error:
            raise NoMember(error.args[0], error.hint) from None

    def per_cpu_(self) -> list[Any]:
        """Each online CPU's own value, if this is a per-CPU variable."""
        return [value_of(place) for place in self._place.per_cpu()]

    def walk_(self, type: str, link: str) -> list[Object]:
        """The structures on this `list_head` or `hlist_head`, which they join by the member `link`."""
        try:
            return [Object(place) for place in self._place.walk(type, link)]
        except NotFound as error:
            raise (
                NoMember(error.args[0], error.hint) if " has no member " in error.args[0] else error
            ) from None

    def __getattr__(self, name: str) -> Any:
        # Python and its tools probe for these.
        if name == "_place" or name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: int | str) -> Any:
        if isinstance(key, str):
            return value_of(self.member_(key)._place)
        length = self._place.length()
        if length and not -length <= key < length:
            raise IndexError(f"{self.type_} has no element {key}")
        return value_of(self._place.element(key % (length or 1 << 64)))

    def __len__(self) -> int:
        length = self._place.length()
        if length is None:
            raise WrongType(f"{self.type_} is no array", "for a list, use walk_")
        return length

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return self.address_ != 0

    def __index__(self) -> int:
        return self.address_

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Object) and (self.address_, self.type_) == (other.address_, other.type_)

    def __hash__(self) -> int:
        return hash(self.address_)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._place.member_names()]

    def __repr__(self) -> str:
        return f"<{self.type_} at {self.address_:#x}>"
