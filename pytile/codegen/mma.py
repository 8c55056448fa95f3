"""Print the warp-level MMAs that a program uses. Their types and shapes are too many for a header to spell out."""

from __future__ import annotations

import itertools

from pytile import ir
from pytile.core.dtypes import DType
from pytile.core.mma import PTX_SUMS, PTX_TYPES, Mma, per_register

_REGISTERS = {"f32": ("float", "f"), "f64": ("double", "d")}  # anything else goes as words


def _instruction(call: ir.Call) -> tuple[Mma, str, str, str]:
    mma = Mma._make(call.template)
    return mma, PTX_TYPES[mma.a], PTX_TYPES[mma.b], PTX_SUMS[mma.c]


def name(call: ir.Call) -> str:
    mma, a, b, c = _instruction(call)
    return f"MMA{f'_SP{mma.selector}' * mma.sparse}_{mma.shape}_{c}_{a}_{b}{'_SAT' * mma.saturates}".upper()


def definition(call: ir.Call) -> str:
    mma, a, b, c = _instruction(call)
    numbers = itertools.count()

    def operand(array: str, dtype: DType, size: int, letter: str) -> tuple[str, list[str]]:
        """Its registers in the instruction's text, and what is bound to them."""
        count = size // per_register(dtype.bits)
        text = ", ".join(f"%{next(numbers)}" for _ in range(count))
        return f"{{{text}}}", [f'"{letter}"({array}[{n}])' for n in range(count)]

    (sum_type, sum_letter), (word_type, letter) = (_REGISTERS.get(each, ("unsigned", "r")) for each in (c, a))
    sums, outputs = operand("c", mma.c, mma.sizes[2], f"+{sum_letter}")
    left, lefts = operand("a", mma.a, mma.sizes[0], letter)
    right, rights = operand("b", mma.b, mma.sizes[1], letter)
    tail, metadata = (f", %{next(numbers)}, {mma.selector}", ['"r"(metadata)']) if mma.sparse else ("", [])
    opcode = f"mma{'.sp::ordered_metadata' * mma.sparse}.sync.aligned.{mma.shape}.row.col{'.satfinite' * mma.saturates}"
    form = a, b, c, mma.m, mma.k, mma.selector if mma.sparse else -1, int(mma.saturates)
    arrays = sum_type, len(outputs), word_type, len(lefts), len(rights)
    return (
        f"\nPT_DEFINE_MMA({name(call)}, {', '.join(map(str, form + arrays))},\n"
        f'    "{opcode}.{c}.{a}.{b}.{c} "\n'
        f'    "{sums}, {left}, {right}, {sums}{tail};"\n'
        f"    : {', '.join(outputs)}\n"
        f"    : {', '.join(lefts + rights + metadata)})\n"
    )
