"""Torch ops take no Python objects, so they name those that they need by a key."""

import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, Self, TypeVar

T = TypeVar("T")

alive: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


class Shared:
    """Equal objects are one object, which ops find by its `key` while anything else holds it."""

    key: str
    users_name: ClassVar[str]  # what a user builds to get one

    def shared(self) -> Self:
        return alive.setdefault(self.key, self)

    @classmethod
    def named(cls, key: str) -> Self:
        found = alive.get(key)
        if found is None:
            raise LookupError(
                f"a compiled or exported program uses a {cls.users_name} that no longer exists: "
                "build an equal one, and keep it while the program runs"
            )
        return found


def untraced(build: Callable[[], T]) -> T:
    """`build()` in a thread of its own, where none of the caller's modes, tracers or memory pools
    applies. Its tensors are real, and can outlive the call."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(build).result()
