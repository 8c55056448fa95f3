"""Finding the set bits of an integer, as code does with a warp's votes."""

from __future__ import annotations

from typing import Any

from pytile.core import dtypes
from pytile.errors import CompileError
from pytile.frontend.arithmetic import apply, select
from pytile.frontend.values import as_value, cast, named


def _unsigned(value: object, what: str) -> Any:
    given = as_value(value, f"the operand of {what}")
    if not given.dtype.is_integer:
        raise CompileError(f"{what} takes an integer, not a {given.dtype}; use T.reinterpret for its bits")
    return named(cast(given, dtypes.uint64 if given.dtype.bits > 32 else dtypes.uint32), "bits")


def ffs(value: object) -> Any:
    """An int32: the place of the lowest bit that is set, counted from 1; or 0 if none is."""
    bits = _unsigned(value, "T.ffs")
    return bits.dtype.bits - cast(apply("clz", bits & -bits), dtypes.int32)


def fns(mask: object, base: object, offset: object) -> Any:
    """A uint32: the place of the `offset`-th set bit from bit `base` upwards, or downwards if `offset` is negative.

    An `offset` of 0 asks for bit `base` itself. The result is 0xFFFFFFFF if there is no such bit.
    """
    bits, start = (named(cast(_unsigned(each, "T.fns"), dtypes.uint32), "bits") for each in (mask, base))
    count: Any = named(cast(_unsigned(offset, "T.fns"), dtypes.int32), "offset")
    own = named(cast(1, dtypes.uint32) << start % 32, "own")
    eligible: Any = named(bits & select(count > 0, ~(own - 1), select(count < 0, own | (own - 1), own)), "eligible")
    total = named(_ones(eligible), "total")
    below: Any = named(select(count > 0, count - 1, select(count < 0, total + count, 0)), "below")
    place: Any = cast(0, dtypes.uint32)
    for step in (16, 8, 4, 2, 1):  # the highest place with no more than that many bits below it
        higher = place + step
        place = named(
            select(_ones(eligible & ((cast(1, dtypes.uint32) << higher) - 1)) <= below, higher, place), "place"
        )
    return select((below >= 0) & (below < total), place, cast(0xFFFFFFFF, dtypes.uint32))


def _ones(bits: Any) -> Any:
    return cast(apply("popcount", bits), dtypes.int32)
