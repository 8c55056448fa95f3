"""TileLang's spellings for dtypes, vectors and rounding."""

from __future__ import annotations

from functools import partial
from typing import Any

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import CompileError
from pytile.frontend.branches import choose
from pytile.frontend.buffers import Element, View
from pytile.frontend.values import Value, as_index, describe, is_scalar
from pytile.frontend.vectors import Vector, as_vector, regrouped
from pytile.language import _regions as regions
from pytile.runtime import dlpack

_SUFFIXES = ("", "x2", "x4", "x8", "x16", "x32", "x64")
# Other vendors' formats and Blackwell's, which kernels mention in tables and comparisons. Using one is an error.
_FOREIGN = "float8_e3m4 float8_e4m3b11fnuz float8_e4m3fnuz float8_e5m2fnuz float4_e2m1_unpacked".split()


def type_code(dtype: DType) -> int:
    """DLPack's number for its kind."""
    return dlpack.code_of(dtype.element)


def _half(which: int, dtype: object, vec: object) -> Any:
    lanes = as_vector(vec, "the operand").lanes
    return T.Shuffle(list(lanes), list(range(len(lanes) // 2 * which, len(lanes) // 2 * (which + 1))))


def _memory(thing: object, bits: int, scope: str) -> tuple[View, tuple[object, ...], int]:
    """The view and the keys of so many bits from an element on, and how many elements that is."""
    found = regions.tile_operand(thing, "the memory of a wide access")
    if isinstance(found, Element):
        view, point = found.view, found.point
    else:
        view, point = found, [as_index(0, "an index")] * found.ndim
    buffer = view.buffer
    if buffer.scope != scope or not point or bits % buffer.dtype.stored_bits or buffer.dtype.bits == 6:
        raise CompileError(f"this takes {bits} bits of {scope} memory, which {describe(view)} cannot give")
    *rows, last = (Value(index, view.scope) for index in view.address([_settled(index) for index in point]))
    count = bits // buffer.dtype.bits
    return View.of_elements(buffer, view.scope), (*rows, T.Ramp(last, 1, count) if count > 1 else last), count


def _settled(index: Value) -> Value:
    index.settle()
    return index


def _lanes(thing: Any) -> Any:
    return [T.cast(thing, T.uint32) if isinstance(thing, int) else thing] if is_scalar(thing) else [*thing]


def _one(lanes: list[Value]) -> Any:
    return lanes[0] if len(lanes) == 1 else Vector.of(lanes)


def _load(bits: int, scope: str, src: object, pred: object = None) -> Any:
    view, keys, _ = _memory(src, bits, scope)
    zeros = _one([T.uint32(0)] * (bits // 32))
    return choose(pred is None or pred, lambda: _one(regrouped(_lanes(view[keys]), T.uint32)), lambda: zeros)


def _store(bits: int, scope: str, dst: object, value: object, pred: object = None) -> None:
    view, keys, count = _memory(dst, bits, scope)
    element = view.buffer.dtype
    stored = T.reinterpret(
        _one(_lanes(value if is_scalar(value) else as_vector(value, "the value"))), element.with_lanes(count)
    )
    choose(pred is None or pred, lambda: view.__setitem__(keys, stored), lambda: None)


def _is(*names: str) -> Any:
    return lambda value: value in names if value in _FOREIGN else T.dtype(value).element in names


NAMES: dict[str, Any] = {
    **{name + suffix: name + suffix for name in _FOREIGN for suffix in _SUFFIXES},
    **{
        name + suffix: T.dtype(name + suffix)
        for name in (*dtypes.ALL[1:], *dtypes.STORAGE_ONLY, "float8_e4m3")
        for suffix in _SUFFIXES[1:]
    },
    "get_tvm_dtype": T.dtype,
    "resolve_torch_storage_dtype": lambda value: T.dtype(T.dtype(value).as_torch()),
    "is_float4": _is("float4_e2m1fn", "float4_e2m1_unpacked"),
    "is_float4_e2m1fn": _is("float4_e2m1fn"),
    "is_float4_e2m1_unpacked": _is("float4_e2m1_unpacked"),
    "is_f8f6f4_family": lambda value: value in _FOREIGN or (T.dtype(value).is_float and T.dtype(value).bits <= 8),
    "ramp": T.Ramp,
    "broadcast": T.Broadcast,
    "vectorlow": partial(_half, 0),
    "vectorhigh": partial(_half, 1),
    "vectorcombine": lambda dtype, vec1, vec2: Vector.of([*as_vector(vec1, "vec1"), *as_vector(vec2, "vec2")]),
    **{f"ldg{bits}": partial(_load, bits, "global") for bits in (32, 64, 128, 256)},
    **{f"stg{bits}": partial(_store, bits, "global") for bits in (32, 64, 128, 256)},
    **{f"lds{bits}": partial(_load, bits, "shared") for bits in (32, 64, 128)},
    **{f"sts{bits}": partial(_store, bits, "shared") for bits in (32, 64, 128)},
    "fmul": T.ieee_mul,
    **{f"__{name}": getattr(T, f"fast_{name}") for name in "exp exp10 log log2 log10 sin cos tan".split()},
}
