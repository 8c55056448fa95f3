"""The warp-level tensor-core instructions, mma.sync and mma.sp: which there are, and who holds what of their operands.

Lane 4g + t holds rows g and g + 8 of A and of C, and column g of B. Along K it holds the t-th register of each
**chunk** of four. A sparse A is stored without its zeros, as a dense one of half the depth. Its metadata has a nibble
for each group of a row: the places of the two elements that are kept of four, or of the one of two that have 32 bits.

The position functions use only +, *, // and %, so they serve ints, NumPy arrays and expressions alike.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from pytile.core.dtypes import DType
from pytile.target import WARP

QUAD = 4  # the lanes that share a row
NIBBLE = 4
PTX_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "tf32",
    "tfloat32": "tf32",
    "float64": "f64",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int8": "s8",
    "uint8": "u8",
    "int4": "s4",
    "uint4": "u4",
}
PTX_SUMS = {"float16": "f16", "float32": "f32", "float64": "f64", "int32": "s32"}


class _Family(NamedTuple):
    """Operand types that multiply with each other, their sums' types, and the (M, K) of their instructions."""

    operands: str
    sums: str
    dense: tuple[tuple[int, int], ...]
    sparse: tuple[tuple[int, int], ...] = ()


_FAMILIES = (
    _Family("f16", "f16 f32", ((16, 8), (16, 16)), ((16, 16), (16, 32))),
    _Family("bf16", "f32", ((16, 8), (16, 16)), ((16, 16), (16, 32))),
    _Family("tf32", "f32", ((16, 4), (16, 8)), ((16, 8), (16, 16))),
    _Family("f64", "f64", ((8, 4), (16, 4), (16, 8), (16, 16))),
    _Family("e4m3 e5m2", "f16 f32", ((16, 32),)),
    _Family("e4m3 e5m2", "f32", (), ((16, 64),)),
    _Family("s8 u8", "s32", ((8, 16), (16, 16), (16, 32)), ((16, 32), (16, 64))),
    _Family("s4 u4", "s32", ((8, 32), (16, 32), (16, 64))),
)


def shapes(a: DType, b: DType, c: DType, sparse: bool) -> list[tuple[int, int]]:
    """The (M, K) of each instruction for these types. N is always 8."""
    return [
        shape
        for family in _FAMILIES
        if {PTX_TYPES.get(a), PTX_TYPES.get(b)} <= set(family.operands.split())
        and PTX_SUMS.get(c) in family.sums.split()
        for shape in (family.sparse if sparse else family.dense)
    ]


def per_register(bits: int) -> int:
    return max(32 // bits, 1)


def a_position(lane: Any, slot: Any, bits: int, rows: int = 16) -> tuple[Any, Any]:
    """The row and the column of A, as it is stored, that a lane holds in a slot."""
    each, halves = per_register(bits), rows // 8
    register = slot // each
    return register % halves * 8 + lane // QUAD, (register // halves * QUAD + lane % QUAD) * each + slot % each


def b_position(lane: Any, slot: Any, bits: int) -> tuple[Any, Any]:
    return a_position(lane, slot, bits, rows=8)[::-1]


def c_position(lane: Any, slot: Any) -> tuple[Any, Any]:
    return slot // 2 * 8 + lane // QUAD, lane % QUAD * 2 + slot % 2


def kept_of_group(bits: int) -> int:
    """How many elements of a sparse A one nibble describes. Its group has twice as many."""
    return 2 if bits < 32 else 1


def kept_column(nibble: Any, stored: Any, bits: int) -> Any:
    """The column of the dense matrix that a sparse row's element number `stored` belongs in, given its nibble."""
    if kept_of_group(bits) == 1:
        return stored * 2 + nibble // 2 % 2
    return stored // 2 * 4 + nibble // (stored % 2 * 3 + 1) % 4


def valid_nibbles(bits: int) -> tuple[int, ...]:
    """The places must ascend. An element of 32 bits takes two."""
    return (0b0100, 0b1110) if kept_of_group(bits) == 1 else (0b0100, 0b1000, 0b1001, 0b1100, 0b1101, 0b1110)


class Mma(NamedTuple):
    """One instruction: the template of a call of `mma_sync`. `k` counts the zeros of a sparse A too.

    Where a quad's lanes have more room for metadata than it needs, `selector` says which of them give it.
    One that `saturates` clamps its integer sums, which otherwise wrap.
    """

    a: DType
    b: DType
    c: DType
    m: int
    k: int
    sparse: bool = False
    selector: int = 0
    saturates: bool = False

    @property
    def shape(self) -> str:
        return f"m{self.m}n8k{self.k}"

    @property
    def stored(self) -> int:
        """The columns of A that are stored."""
        return self.k // 2 if self.sparse else self.k

    @property
    def sizes(self) -> tuple[int, int, int]:
        """How many elements of A, B and C a lane holds."""
        return self.m * self.stored // WARP, self.k * 8 // WARP, self.m * 8 // WARP

    @property
    def nibbles(self) -> int:
        """Of one row's metadata."""
        return self.stored // kept_of_group(self.a.bits)

    @property
    def metadata_lanes(self) -> int:
        """How many lanes of a quad it takes to hold the metadata of its two rows."""
        return 2 * self.nibbles * NIBBLE // 32

    def metadata_position(self, lane: Any, nibble: Any) -> tuple[Any, Any]:
        """The row and the group that a nibble of a lane's metadata describes, if the selector names that lane."""
        member = lane % self.metadata_lanes
        if self.a.bits == 8:
            return member % 2 * 8 + lane // QUAD, member // 2 * 8 + nibble
        return nibble // 4 * 8 + lane // QUAD, member * 4 + nibble % 4

    @property
    def least_capability(self) -> int:
        if self.a.is_float and self.a.bits == 8:
            return 89
        is_turing = self.a.bits <= 16 and PTX_TYPES[self.a] != "bf16" and self.k * self.a.bits == 128
        if is_turing and not self.sparse and self.m == (16 if self.a.is_float else 8):
            return 75
        return 90 if self.a.bits == 64 and self.m == 16 else 80
