"""Making vectors and taking them apart, and the paired operations. Operators and scalar functions take vectors too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pytile.errors import CompileError
from pytile.frontend.arithmetic import apply
from pytile.frontend.values import as_index, as_value, describe, is_scalar, static_int
from pytile.frontend.vectors import Vector, as_vector


def Broadcast(value: object, lanes: object) -> Any:
    """A vector with the scalar `value` in each lane."""
    return Vector.of([as_value(value, "the value of T.Broadcast")] * _count(lanes))


def Ramp(base: object, stride: object, lanes: object) -> Any:
    """The integers `base`, `base + stride` and so on. As an index, it reads or writes a vector."""
    first, step = as_index(base, "the base of T.Ramp"), as_index(stride, "the stride of T.Ramp")
    return Vector.of([first + step * lane for lane in range(_count(lanes))])


def _count(lanes: object) -> int:
    return min(static_int(lanes, "a number of lanes", least=2), 1 << 10)  # `Vector` has the real limit


def Shuffle(vectors: Sequence[object], indices: Sequence[object]) -> Any:
    """The lanes at constant `indices` among those of some vectors and scalars, laid end to end."""
    if not all(isinstance(each, (list, tuple)) for each in (vectors, indices)):
        raise CompileError("T.Shuffle takes a list of vectors or scalars, and a list of constant indices")
    lanes = [lane for each in vectors for lane in ([each] if is_scalar(each) else as_vector(each, "an operand"))]
    chosen = [_lane(lanes, index) for index in indices]
    return chosen[0] if len(chosen) == 1 else Vector.of(chosen)


def extract_lane(vector: object, lane: object) -> Any:
    """The scalar in a vector's `lane`, which is a constant."""
    return _lane(as_vector(vector, "the operand of T.extract_lane").lanes, lane)


def _lane(lanes: Sequence[object], index: object) -> Any:
    if (number := static_int(index, "a lane's index")) not in range(len(lanes)):
        raise CompileError(f"lane {number} is out of bounds: there are {len(lanes)}")
    return lanes[number]


def _paired(name: str, *things: object) -> Any:
    pairs = [as_vector(thing, f"an operand of T.{name}2") for thing in things]
    if any(pair.dtype is not pairs[0].dtype or pair.dtype.lanes != 2 or not pair.dtype.is_float for pair in pairs):
        raise CompileError(f"T.{name}2 takes pairs of floats of one dtype, not {', '.join(map(describe, pairs))}")
    return apply(name, *pairs)


def add2(x: object, y: object) -> Any:
    """`x + y` for two float16x2, bfloat16x2 or float32x2 vectors."""
    return _paired("add", x, y)


def sub2(x: object, y: object) -> Any:
    """`x - y` for two pairs of floats."""
    return _paired("sub", x, y)


def mul2(x: object, y: object) -> Any:
    """`x * y` for two pairs of floats."""
    return _paired("mul", x, y)


def fma2(x: object, y: object, z: object) -> Any:
    """`x * y + z` for three pairs of floats, rounded once."""
    return _paired("fma", x, y, z)


def max2(x: object, y: object) -> Any:
    """The greater in each lane of two pairs of floats. NaN is skipped."""
    return _paired("max", x, y)


def min2(x: object, y: object) -> Any:
    """The lesser in each lane of two pairs of floats. NaN is skipped."""
    return _paired("min", x, y)


def abs2(x: object) -> Any:
    """The absolute values of a pair of floats."""
    return _paired("abs", x)
