"""Print the wgmma shapes that a program uses. The instruction lists every register, so no header can hold them all."""

from __future__ import annotations

from pytile import ir
from pytile.core.dtypes import DType
from pytile.core.mma import PTX_TYPES


def _shape(call: ir.Call) -> tuple[int, DType, DType, bool, bool, bool]:
    """Columns, the operands' types, whether a is in registers, and whether each operand is MN-major."""
    columns, a, b, turned_a, turned_b = call.template
    assert isinstance(columns, int) and isinstance(a, DType) and isinstance(b, DType)
    return columns, a, b, isinstance(call.args[1], ir.Address), bool(turned_a), bool(turned_b)


def name(call: ir.Call) -> str:
    columns, a, b, in_registers, turned_a, turned_b = _shape(call)
    left = "r" if in_registers else "mn" if turned_a else "k"
    kind = "WGMMA_SP" if call.args[4:] else "WGMMA"
    return f"{kind}_{columns}_{PTX_TYPES[a]}{left}_{PTX_TYPES[b]}{'mn' if turned_b else 'k'}".upper()


def definition(call: ir.Call) -> str:
    columns, a, b, in_registers, turned_a, turned_b = _shape(call)
    count, is_float, sparse = columns // 2, a.is_float, bool(call.args[4:])
    inputs = [*([f'"r"(a[{n}])' for n in range(4)] if in_registers else ['"l"(a)']), '"l"(b)', '"r"((int)accumulate)']
    *sums, right, accumulate = (f"%{n}" for n in range(count + len(inputs)))
    if sparse:
        right += f", %{count + len(inputs)}, 0"
        inputs.append('"r"(metadata)')
    left = "{" + ", ".join(sums[count:]) + "}" if in_registers else sums[count]
    majors = [turned_b] if in_registers else [turned_a, turned_b]
    tail = ", 1, 1" * is_float + "".join(f", {int(turned)}" for turned in majors if a.bytes == 2)
    depth = (64 if sparse else 32) // a.bytes
    shape = f"m64n{columns}k{depth}.{'f32' if is_float else 's32'}.{PTX_TYPES[a]}.{PTX_TYPES[b]}"
    opcode = f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.{shape}"
    types = [a.c_name, b.c_name, "float" if is_float else "int", "pt::ptr<unsigned>" if in_registers else "pt::u64"]
    outputs = ", ".join(f'"+{"f" if is_float else "r"}"(d[{n}])' for n in range(count))
    flags = f"{turned_a}, {turned_b}".lower()
    return (
        f"\nPT_DEFINE_{'SPARSE_' * sparse}WGMMA({name(call)}, {columns}, {', '.join(types)}, {flags},\n"
        f'    "{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0; {opcode} "\n'
        f'    "{{{", ".join(sums[:count])}}}, {left}, {right}, p{tail}; }}"\n'
        f"    : {outputs}\n"
        f"    : {', '.join(inputs)})\n"
    )
