"""Classes of TileLang's that are functions in pytile, and that programs give to `isinstance` or use in annotations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytile.support.tracebacks import entry_point


class Facade(type):
    """Calling such a class calls its `make`, and its instances are whatever `holds` is true of."""

    make: Callable[..., Any]
    holds: Callable[[object], bool]

    @entry_point
    def __call__(cls, *args: Any, **options: Any) -> Any:
        return cls.make(*args, **options)

    def __instancecheck__(cls, thing: object) -> bool:
        return cls.holds(thing)

    def __getitem__(cls, parameters: object) -> type:
        return cls
