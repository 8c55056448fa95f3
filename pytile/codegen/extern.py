"""Print the user's own CUDA C, the headers that it needs, the calls of it, and inline PTX."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from pytile import ir
from pytile.codegen.expressions import expression, string
from pytile.codegen.names import Names
from pytile.core.dtypes import DType
from pytile.irtools import visit
from pytile.irtools.includes import without_supplied

# Each of these stands in for some of the toolkit's, and is compiled only where the text or a call may need it.
_ON_DEMAND = {
    "half_intrinsics.cuh": re.compile(r"half|bfloat16|\b__h\w|\b__(low|high)2float"),
    "fp8_intrinsics.cuh": re.compile(r"\b__nv_\w*fp8"),
    "fp4_intrinsics.cuh": re.compile(r"\b__nv_\w*(fp4|e8m0)|\bfp4_e2_t\b|\bfp8_e8_t\b"),
    "std.cuh": re.compile(r"(?s)\A(?!.*\bnamespace\s+std\s*\{).*\bstd::"),  # unless the text brings its own
    "tl.cuh": re.compile(r"\btl::|\bnamespace\s+tl\b|\bAtomic[A-Z]|\bDP4A\b|smem_ptr|\b__pack_|\bmake_u?int\s*\("),
}


def preamble(sources: Sequence[ir.Source], launches: Sequence[ir.Launch], calls: Iterable[ir.Call]) -> str:
    """The headers that addresses and the user's C need, then that C. A blank line ends any that a text left open."""
    functions = (call for call in calls if isinstance(call, ir.Extern) and call.constraints is None)
    heads = (
        f"{call.function}({' '.join(getattr(each, 'c_name', '') for each in call.template)})" for call in functions
    )
    own = "\n".join([*(source.text for source in sources), *heads])
    headers = [header for header, names in _ON_DEMAND.items() if names.search(own)]
    if any(access.buffer.is_indirect for launch in launches for access in visit.accesses(launch.function.body)):
        headers.append("addresses.cuh")
    texts = (f"#line {s.start.line} {string(s.start.file)}\n{without_supplied(s.text)}\n\n" for s in sources)
    return "".join([*(f"#include <{header}>\n" for header in headers), *texts])


def reserved(sources: Sequence[ir.Source], calls: Iterable[ir.Call]) -> set[str]:
    """The names that a kernel's variables must not take: they would hide a function, or be replaced as macros."""
    macros = (name for source in sources for name in re.findall(r"#\s*define\s+(\w+)", source.text))
    functions = (call.function for call in calls if isinstance(call, ir.Extern) and call.constraints is None)
    return {*macros, *re.findall(r"\w+", " ".join(functions))}


def call(stmt: ir.Extern, names: Names) -> str:
    operands = [_operand(arg, dtype, names) for arg, dtype in zip(stmt.args, stmt.template, strict=True)]
    if stmt.constraints is not None:
        return _inline_ptx(stmt, stmt.constraints, operands, names)
    text = f"{stmt.function}({', '.join(operands)})"
    return text if stmt.result is None else f"pt::result<{stmt.result.dtype.c_name}>({text})"


def _operand(arg: ir.Expr, dtype: object, names: Names) -> str:
    assert isinstance(dtype, DType)
    if not isinstance(arg, ir.Address):
        return f"pt::operand<{dtype.c_name}>({expression(arg, names)})"
    if dtype.lanes > 1:
        return f"pt::vector<{dtype.lanes}>({_operand(arg, dtype.element, names)})"
    return f"pt::pointer<{dtype.c_name}{'' if arg.mode == 'read' else ', true'}>({expression(arg, names)})"


def _inline_ptx(stmt: ir.Extern, constraints: Sequence[str], operands: Sequence[str], names: Names) -> str:
    """A lambda that is called at once. The names of its registers are none that `Names` gives."""
    count = sum(constraint.startswith("=") for constraint in constraints)
    registers = [f"_{number}" for number in range(count)]
    outputs = [f'"{constraint}"({name})' for constraint, name in zip(constraints, registers)]
    skipped = count if count > 1 else 0  # several results are written through the first operands
    inputs = [
        f'"n"({expression(arg, names)})' if kind == "n" else f"\"{kind}\"(pt::to_register<'{kind}'>({text}))"
        for kind, arg, text in zip(constraints[count:], stmt.args[skipped:], operands[skipped:], strict=True)
    ]
    # One that reads memory must not pass a store, even if it is pure.
    touches_memory = not stmt.pure or any(isinstance(arg, ir.Address) for arg in stmt.args)
    sections = [string(re.sub(r"%%?(?=[A-Za-z_])", "%%", stmt.function)), ", ".join(outputs), ", ".join(inputs)]
    sections += ['"memory"'] * touches_memory
    lines = [f"pt::Register<'{constraint[1]}'> {name};" for constraint, name in zip(constraints, registers)]
    lines.append(f"asm{' volatile' * touches_memory}({' : '.join(sections)});")
    lines += [f"pt::set({target}, {name});" for target, name in zip(operands[:skipped], registers)]
    lines += [f"return pt::from_register<{stmt.result.dtype.c_name}>(_0);"] if stmt.result else []
    return f"[&] {{ {' '.join(lines)} }}()"
