"""The dtype table: each scalar type's width, its NumPy, torch and C spellings, and promotion."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import ml_dtypes
import numpy as np

Kind = Literal["bool", "int", "uint", "float"]
_BY_NAME: dict[str, DType] = {}


class DType(str):
    """A scalar type. It equals its name and NumPy's and torch's type, and calling it inside a kernel is a cast."""

    kind: Kind
    bits: int
    bytes: int
    c_name: str
    numpy: np.dtype[Any]
    is_float: bool
    is_integer: bool  # signed or unsigned; bool is neither integer nor float
    is_narrow_float: bool  # stored in under 32 bits, computed in float32 and rounded after each operation
    min: int  # integers and bool only
    max: int

    # The language installs its cast here, so that this module need not know symbolic values.
    cast: ClassVar[Callable[[Any, DType], Any]]

    def __call__(self, value: Any) -> Any:
        """`value` converted to this type."""
        return DType.cast(value, self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return str.__eq__(self, other)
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
        """The torch dtype that holds this type."""
        import torch

        return getattr(torch, self.numpy.name)

    def wrap(self, value: int) -> int:
        """`value` reduced to this integer type's range."""
        return (value - self.min) % (1 << self.bits) + self.min


def _define(name: str, kind: Kind, storage: Any, c_name: str) -> DType:
    dtype = _BY_NAME[name] = DType(name)
    dtype.kind, dtype.c_name, dtype.numpy = kind, c_name, np.dtype(storage)
    dtype.bytes = dtype.numpy.itemsize
    dtype.bits = 8 * dtype.bytes
    dtype.is_float, dtype.is_integer = kind == "float", kind in ("int", "uint")
    dtype.is_narrow_float = dtype.is_float and dtype.bits < 32
    if dtype.is_integer:
        dtype.min, dtype.max = int(np.iinfo(storage).min), int(np.iinfo(storage).max)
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

ALL: tuple[DType, ...] = tuple(_BY_NAME.values())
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
    return _BY_NAME.get(name) or _ALIASES.get(name)


def promote(a: DType, b: DType) -> DType:
    """The type of an operation on two typed values.

    Float beats integer beats bool, then the wider wins. At equal width unsigned beats signed, as
    in C, and two different float formats meet in float32.
    """
    if a is b:
        return float32 if a is tfloat32 else a
    if a.is_float != b.is_float:
        winner = a if a.is_float else b
    elif a is bool_ or b is bool_:
        winner = b if a is bool_ else a
    elif a.bits != b.bits:
        winner = a if a.bits > b.bits else b
    elif a.is_float:
        winner = float32
    else:
        winner = a if a.kind == "uint" else b
    return float32 if winner is tfloat32 else winner


def accumulator(*operands: DType) -> DType:
    """The type in which a reduction, scan or GEMM over these operands and results is carried."""
    result = operands[0]
    for dtype in operands:
        result = promote(result, dtype)
    return float32 if result.is_narrow_float else result
