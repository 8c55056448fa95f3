"""The reductions, with their parameters in TileLang's order, and `nan_propagate` as an annotation too."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import pytile.language as T
from pytile.errors import CompileError

_EXTREMA = "dim clear batch nan_propagate annotations"
_ORDERS = {
    **dict.fromkeys(("max", "min", "absmax"), _EXTREMA),
    **dict.fromkeys(("sum", "bitand", "bitor", "bitxor"), "dim clear batch annotations"),
    "abssum": "dim batch annotations",
}


def _reduction(kind: str) -> Callable[..., None]:
    own, order = getattr(T, f"reduce_{kind}"), _ORDERS[kind].split()

    def reduce(buffer: object, out: object, *args: object, **options: Any) -> None:
        if len(args) > len(order) or not options.keys().isdisjoint(order[: len(args)]):
            raise CompileError(f"T.reduce_{kind} takes buffer, out, {', '.join(order)}, each once")
        options.update(zip(order, args))
        options.pop("batch", None)  # how many results share a barrier, which the compiler chooses
        if isinstance(notes := options.get("annotations"), Mapping) and "nan_propagate" in notes:
            options["annotations"] = notes = dict(notes)
            options["nan_propagate"] = notes.pop("nan_propagate") or options.get("nan_propagate", False)
        own(buffer, out, **options)

    reduce.__name__, reduce.__doc__ = own.__name__, own.__doc__
    return reduce


def _reduce(
    buffer: object,
    out: object,
    reduce_type: str,
    dim: int,
    clear: bool,
    batch: int = 1,
    annotations: object = None,
    **options: object,
) -> None:
    if reduce_type not in _ORDERS:
        raise CompileError(f"there is no T.reduce_{reduce_type}")
    NAMES[f"reduce_{reduce_type}"](buffer, out, dim, clear=clear, annotations=annotations, **options)


NAMES: dict[str, Any] = {"reduce": _reduce, **{f"reduce_{kind}": _reduction(kind) for kind in _ORDERS}}
