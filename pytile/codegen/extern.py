"""Print the user's own CUDA C, and the calls of it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from pytile import ir
from pytile.codegen.expressions import expression, string
from pytile.codegen.names import Names
from pytile.core.dtypes import DType

# NVRTC has no such files, and prelude.cuh stands in for them.
_SUPPLIED = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"](cuda_(fp16|bf16|runtime)\.h|stdint\.h|cstdint)[>"]', re.M)


def definitions(sources: Sequence[ir.Source]) -> str:
    """The blank line after each text ends any line that it left open."""
    return "".join(f"#line {s.start.line} {string(s.start.file)}\n{_SUPPLIED.sub('', s.text)}\n\n" for s in sources)


def reserved(sources: Sequence[ir.Source], calls: Iterable[ir.Call]) -> set[str]:
    """The names that a kernel's variables must not take: they would hide a function, or be replaced as macros."""
    macros = (name for source in sources for name in re.findall(r"#\s*define\s+(\w+)", source.text))
    functions = (call.function for call in calls if isinstance(call, ir.Extern))
    return {*macros, *re.findall(r"\w+", " ".join(functions))}


def call(stmt: ir.Extern, names: Names) -> str:
    def operand(arg: ir.Expr, dtype: object) -> str:
        assert isinstance(dtype, DType)
        if not isinstance(arg, ir.Address):
            return f"pt::operand<{dtype.c_name}>({expression(arg, names)})"
        return f"pt::pointer<{dtype.c_name}{'' if arg.mode == 'read' else ', true'}>({expression(arg, names)})"

    text = f"{stmt.function}({', '.join(map(operand, stmt.args, stmt.template))})"
    return text if stmt.result is None else f"({stmt.result.dtype.c_name}){text}"
