"""The dtype table: each scalar type's width, its NumPy, torch and C spellings, and promotion."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import ml_dtypes
import numpy as np

Kind = Literal["bool", "int", "uint", "float"]
_BY_NAME: dict[str, DType] = {}


class DType(str):
    """A scalar or vector type. It equals its name and NumPy's and torch's type, and calling it in a kernel is a cast.

    A vector has the attributes of its `element`, but for `lanes` and `bytes`. Only the front end meets one.
    """

    kind: Kind
    bits: int
    bytes: int  # of one value by itself
    lanes: int
    element: DType
    c_name: str
    numpy: np.dtype[Any]
    is_float: bool
    is_integer: bool  # signed or unsigned; bool is neither integer nor float
    is_narrow_float: bool  # stored in under 32 bits, computed in float32 and rounded after each operation
    is_packed: bool  # memory holds two in each byte, the first in the low half
    carrier: DType | None  # of a packed type: those bytes, which are what a caller's array has
    carries: DType | None  # of a carrier: the packed type
    computed_as: DType  # itself, unless it is only for storage
    min: int  # integers and bool only
    max: int

    # The language installs its cast here, so that this module need not know symbolic values.
    cast: ClassVar[Callable[[Any, DType], Any]]

    def __call__(self, value: Any, *more: Any) -> Any:
        """`value` converted to this type. A vector type also takes a value for each lane."""
        return DType.cast((value, *more) if more else value, self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return str.__eq__(self, other)
        if self.lanes > 1 or self.carries:
            return type(other).__module__ == "torch" and self.bytes == 1 and lookup(other) is (self.carrier or self)
        if isinstance(other, type) and (issubclass(other, np.generic) or other in (bool, int, float)):
            return other is self.numpy.type or (other.__name__ in np.sctypeDict and self.numpy == np.dtype(other))
        if isinstance(other, np.dtype):
            return self.numpy == other
        return str(other) == f"torch.{self.numpy.name}" if type(other).__module__ == "torch" else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return lookup, (str(self),)

    def as_torch(self) -> Any:
        """The torch dtype that holds this type: uint8, for a format of storage that torch lacks."""
        import torch

        held = self.carrier or self
        return getattr(torch, held if held.carries is float4_e2m1fn else held.numpy.name, torch.uint8)

    def is_held_by(self, given: DType) -> bool:
        """Whether an array of `given` can be a parameter of this type. Bytes serve where few libraries have it."""
        if self.carries:
            return given.numpy in (np.int8, np.uint8) and given.carries in (None, self.carries)
        return given.numpy == self.numpy or (given is uint8 and self in STORAGE_ONLY)

    def with_lanes(self, lanes: int) -> DType:
        """The vector of this many of its elements; for 1, the element."""
        if lanes == 1:
            return self.element
        if lanes not in LANES:
            raise ValueError(f"a vector has 2 to {LANES[-1]} lanes, not {lanes}")
        name = f"{self.element}x{lanes}"
        if name not in _BY_NAME:
            vector = DType(name)
            vars(vector).update(vars(self.element), lanes=lanes, bytes=-(-self.stored_bits * lanes // 8))
            _BY_NAME.setdefault(name, vector)
        return _BY_NAME[name]

    @property
    def stored_bits(self) -> int:
        """What one element takes of a buffer's memory."""
        return self.bits if self.is_packed else 8 * self.element.bytes

    def wrap(self, value: int) -> int:
        """`value` reduced to this integer type's range."""
        return +value if self.min <= value <= self.max else (value - self.min) % (1 << self.bits) + self.min


def _define(name: str, kind: Kind, storage: Any, c_name: str, bits: int = 0) -> DType:
    dtype = _BY_NAME[name] = DType(name)
    dtype.kind, dtype.c_name, dtype.numpy = kind, c_name, np.dtype(storage)
    dtype.bytes = dtype.numpy.itemsize
    dtype.bits = bits or 8 * dtype.bytes
    dtype.lanes, dtype.element, dtype.computed_as = 1, dtype, dtype
    dtype.is_packed, dtype.carrier, dtype.carries = bits == 4, None, None
    dtype.is_float, dtype.is_integer = kind == "float", kind in ("int", "uint")
    dtype.is_narrow_float = dtype.is_float and dtype.bits < 32
    if dtype.is_integer:
        dtype.min, dtype.max = int(ml_dtypes.iinfo(storage).min), int(ml_dtypes.iinfo(storage).max)
    elif kind == "bool":
        dtype.min, dtype.max = 0, 1
    return dtype


bool_ = _define("bool", "bool", np.bool_, "bool")
"""True or False, in a byte."""
int8 = _define("int8", "int", np.int8, "pt::i8")
"""A signed integer that wraps at 8 bits."""
int16 = _define("int16", "int", np.int16, "pt::i16")
"""A signed integer that wraps at 16 bits."""
int32 = _define("int32", "int", np.int32, "int")
"""A signed integer that wraps at 32 bits."""
int64 = _define("int64", "int", np.int64, "pt::i64")
"""A signed integer that wraps at 64 bits."""
uint8 = _define("uint8", "uint", np.uint8, "pt::u8")
"""An unsigned integer that wraps at 8 bits."""
uint16 = _define("uint16", "uint", np.uint16, "pt::u16")
"""An unsigned integer that wraps at 16 bits."""
uint32 = _define("uint32", "uint", np.uint32, "unsigned")
"""An unsigned integer that wraps at 32 bits."""
uint64 = _define("uint64", "uint", np.uint64, "pt::u64")
"""An unsigned integer that wraps at 64 bits."""
float8_e4m3fn = _define("float8_e4m3fn", "float", ml_dtypes.float8_e4m3fn, "pt::e4m3")
"""An 8-bit float with 3 mantissa bits. It reaches 448, and has no infinity."""
float8_e5m2 = _define("float8_e5m2", "float", ml_dtypes.float8_e5m2, "pt::e5m2")
"""An 8-bit float with 2 mantissa bits."""
float16 = _define("float16", "float", np.float16, "pt::half")
"""IEEE half precision: 10 mantissa bits. It reaches 65,504."""
bfloat16 = _define("bfloat16", "float", ml_dtypes.bfloat16, "pt::bfloat16")
"""A 16-bit float with 7 mantissa bits, and the range of float32."""
float32 = _define("float32", "float", np.float32, "float")
"""IEEE single precision."""
float64 = _define("float64", "float", np.float64, "double")
"""IEEE double precision."""
tfloat32 = _define("tfloat32", "float", np.float32, "float")
"""A float32 in every respect, except that T.gemm uses only the first 10 mantissa bits of such operands."""

ALL: tuple[DType, ...] = tuple(_BY_NAME.values())  # those that have arithmetic

int4 = _define("int4", "int", ml_dtypes.int4, "pt::i8", bits=4)
"""A signed integer of 4 bits, for storage. Operations on it are in int32."""
uint4 = _define("uint4", "uint", ml_dtypes.uint4, "pt::u8", bits=4)
"""An unsigned integer of 4 bits, for storage. Operations on it are in int32."""
float4_e2m1fn = _define("float4_e2m1fn", "float", ml_dtypes.float4_e2m1fn, "pt::e2m1", bits=4)
"""A 4-bit float, for storage: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign. Operations on it are in float32."""
float6_e2m3fn = _define("float6_e2m3fn", "float", ml_dtypes.float6_e2m3fn, "pt::e2m3", bits=6)
"""A 6-bit float in a byte, for storage. It has 3 mantissa bits, and reaches 7.5."""
float6_e3m2fn = _define("float6_e3m2fn", "float", ml_dtypes.float6_e3m2fn, "pt::e3m2", bits=6)
"""A 6-bit float in a byte, for storage. It has 2 mantissa bits, and reaches 28."""
float8_e8m0fnu = _define("float8_e8m0fnu", "float", ml_dtypes.float8_e8m0fnu, "pt::e8m0")
"""A scale: a power of two from 2**-127 to 2**127, or NaN. A cast rounds the magnitude up."""

STORAGE_ONLY = (int4, uint4, float4_e2m1fn, float6_e2m3fn, float6_e3m2fn, float8_e8m0fnu)
for _each in (tfloat32, *STORAGE_ONLY):
    _each.computed_as = float32 if _each.is_float else int32
for _each, _byte in (int4, int8), (uint4, uint8), (float4_e2m1fn, uint8):
    _each.carrier = _define(f"{_each}_x2", _byte.kind, _byte.numpy, _byte.c_name)
    _each.carrier.carries = _each
LANES = range(2, 65)

float16x2 = float16.with_lanes(2)
"""Two float16s, which one instruction can add, multiply or compare."""
bfloat16x2 = bfloat16.with_lanes(2)
"""Two bfloat16s, which one instruction can add, multiply or compare."""
float32x2 = float32.with_lanes(2)
"""Two float32s."""
float32x4 = float32.with_lanes(4)
"""Four float32s: the widest access to memory."""
int8x4 = int8.with_lanes(4)
"""Four int8s, in the bits of an int32."""
float4_e2m1fnx2 = float4_e2m1fn.with_lanes(2)
"""Two 4-bit floats, in the bits of a byte."""

_VECTOR = re.compile(r"(\w*[^_])x([1-9]\d?)")
_ALIASES = {
    "float": float32,
    "half": float16,
    "double": float64,
    "int": int32,
    "uint": uint32,
    "long": int64,
    "short": int16,
    "float8_e4m3": float8_e4m3fn,
}


def lookup(spec: object) -> DType | None:
    """The dtype that a string, a Python type, or a NumPy or torch dtype names; None if there is none."""
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, str):
        name = spec
    elif isinstance(spec, np.dtype):
        name = spec.name if spec.isnative else ""
    elif isinstance(spec, type):
        name = spec.__name__.rstrip("_")
    elif type(spec).__module__ == "torch":
        name = str(spec).removeprefix("torch.")
    else:
        return None
    found = _BY_NAME.get(name) or _ALIASES.get(name)
    if found is None and (parts := _VECTOR.fullmatch(name)) and int(parts[2]) in LANES:
        element = lookup(parts[1])
        return element.with_lanes(int(parts[2])) if element in (*ALL, *STORAGE_ONLY) and element else None
    return found


def promote(a: DType, b: DType) -> DType:
    """The type of an operation on two typed values.

    Float beats integer beats bool, then the wider wins. At equal width unsigned beats signed, as
    in C, and two different float formats meet in float32. A type that is only for storage never wins.
    """
    if a is b:
        return a.computed_as
    if a.computed_as is not a or b.computed_as is not b:  # a wide float holds every value of under 8 bits
        a, b = (x if x.bits < 8 and y.is_float and y.bits > 8 else x.computed_as for x, y in ((a, b), (b, a)))
    if a.is_float != b.is_float:
        winner = a if a.is_float else b
    elif a is bool_ or b is bool_:
        winner = b if a is bool_ else a
    elif a.bits != b.bits:
        winner = a if a.bits > b.bits else b
    elif a.is_float:
        winner = a if a is b else float32
    else:
        winner = a if a.kind == "uint" else b
    return winner


def accumulator(*operands: DType) -> DType:
    """The type in which a reduction, scan or GEMM over these operands and results is carried."""
    result = operands[0]
    for dtype in operands:
        result = promote(result, dtype)
    return float32 if result.is_narrow_float else result
