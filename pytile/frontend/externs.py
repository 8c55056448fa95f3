"""What the user's own CUDA C means for the kernels that call it: its barriers, its pointers and its built-in indices.

A block is launched along x alone, perhaps with spare lanes or a producer warp, and a grid may be renumbered. So if the
text names them, `threadIdx` and `blockDim` become macros for the kernel's own, and the grid is launched as written.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from pytile import ir
from pytile.core.options import Options
from pytile.errors import CompileError, Loc
from pytile.irtools import extern, includes, visit
from pytile.target import MAX_GRID_YZ, WARP

_BARRIER = re.compile(r"__syncthreads|\bbar(rier)?(\.cta)?\.(sync|red)\b")
_BUILT_IN = re.compile(
    r"""//[^\n]* | /\*.*?\*/
      | (?P<string> "(?:\\.|[^"\\\n])*" )
      | \b(?P<name> threadIdx|blockDim|blockIdx|gridDim )\b""",
    re.VERBOSE | re.DOTALL,
)
_REGISTER = re.compile(r"%n?(?:tid|ctaid)\b")
_OF_THE_GRID = frozenset({"blockIdx", "gridDim", "%ctaid", "%nctaid"})
# `assert` has been defined by then, so it cannot look at NDEBUG itself.
_NO_ASSERT = "#ifdef NDEBUG\n#undef assert\n#define assert(condition) ((void)0)\n#endif\n"


def with_flags(program: ir.Program, options: Options) -> ir.Program:
    """Put what -D, -U and -include say before the user's C, and its included files into it.

    The bundled headers come earlier, and never see any of that.
    """
    if not (program.sources or options.directives or options.includes):
        return program
    start = Loc("<compile flags>", 1)
    loc = program.sources[0].loc if program.sources else program.loc or start
    sources = includes.resolved(program.sources, options.includes, options.include_paths, loc)
    if not program.sources and not extern.calls(program):
        return program
    if sources != [*program.sources]:
        program = honour_built_ins(replace(program, body=settle_calls(program.body, sources), sources=tuple(sources)))
    flags = [ir.Source(options.directives + _NO_ASSERT, start, loc)] if options.directives else []
    return replace(program, sources=(*flags, *program.sources))


def settle_calls(body: ir.Body, sources: Sequence[ir.Source]) -> ir.Body:
    """Mark the calls that may hold a barrier. Drop unused results: programs give a dtype even where there is none."""
    used = visit.variables(*visit.expressions(body))
    has_barrier = any(_BARRIER.search(source.text) for source in sources)

    def settle(stmt: ir.Stmt) -> ir.Body | None:
        if not isinstance(stmt, ir.Extern):
            return None
        if stmt.pure:
            return None if stmt.result in used else ()
        waits = has_barrier or bool(_BARRIER.search(stmt.function))
        return (replace(stmt, result=stmt.result if stmt.result in used else None, waits=waits),)

    return visit.rewrite(body, settle)


def mark_addressed(body: ir.Body) -> ir.Body:
    """Replace each on-chip buffer that the program's own C points into by one that is `addressed`."""
    arguments = (arg for stmt in visit.walk(body) if isinstance(stmt, ir.Extern) for arg in stmt.args)
    targets = {arg.buffer for arg in arguments if isinstance(arg, ir.Address) and arg.buffer.scope != "global"}
    targets -= {stmt.buffer for stmt in visit.walk(body) if isinstance(stmt, ir.MBarrierInit)}
    marked = {buffer: replace(buffer, addressed=True) for buffer in targets}

    def allocate(stmt: ir.Stmt) -> ir.Body | None:
        return (replace(stmt, buffer=marked.get(stmt.buffer, stmt.buffer)),) if isinstance(stmt, ir.Allocate) else None

    return visit.rewrite(visit.redirect(body, lambda buffer, at: (marked.get(buffer, buffer), at)), allocate)


def honour_built_ins(program: ir.Program) -> ir.Program:
    """Make CUDA's built-in indices and extents, in the imported text, those of the kernel that calls it."""
    names: set[str] = set()
    for source in program.sources:
        for found in _BUILT_IN.finditer(source.text):
            names.update([found["name"]] if found["name"] else _REGISTER.findall(found["string"] or ""))
    for call in extern.calls(program):
        names.update(_REGISTER.findall(call.function))
    if not names:
        return program
    kernels = (stmt for stmt in visit.walk(program.body) if isinstance(stmt, ir.Kernel))
    callers = [kernel for kernel in kernels if visit.contains(kernel.body, ir.Extern)]
    texts = {_block_macros(kernel, names) for kernel in callers}
    if len(texts) > 1:
        raise CompileError(
            "the program's own C reads threadIdx or blockDim, and is called from blocks of different shapes; "
            "give those kernels the same `threads`, or pass the indices as operands",
            callers[-1].loc,
        )
    start = Loc("<block shape>", 1)
    macros = [ir.Source(text, start, callers[0].loc or start) for text in texts if text]
    body = program.body
    if names & _OF_THE_GRID:
        body = visit.rewrite(body, lambda stmt: _in_written_order(stmt) if stmt in callers else None)  # type: ignore[arg-type]
    return replace(program, body=body, sources=(*macros, *program.sources))


def _block_macros(kernel: ir.Kernel, names: set[str]) -> str:
    width, height, depth = kernel.threads
    has_axes = (height, depth) != (1, 1)
    if "%ntid" in names or (has_axes and "%tid" in names):
        raise CompileError(
            "the program's inline PTX reads %tid or %ntid, which describe the launch and not this block; "
            "give it threadIdx or blockDim as an operand",
            kernel.loc,
        )
    if names & {"threadIdx", "%tid"} and math.prod(kernel.threads) % WARP:
        for loop in visit.walk(kernel.body):
            if isinstance(loop, ir.Parallel) and visit.contains(loop.body, ir.Extern):
                raise CompileError(
                    "the program's own C reads threadIdx, and spare lanes outside the block may run this loop; "
                    f"give the block a multiple of {WARP} threads, or pass the index as an operand",
                    loop.loc,
                )
    number, values = "(unsigned)pt::thread_index()", {"blockDim": f"{width}, {height}, {depth}"}
    if has_axes:
        values["threadIdx"] = f"{number} % {width}, {number} / {width} % {height}, {number} / {width * height}"
    return "".join(f"#undef {name}\n#define {name} (uint3{{{values[name]}}})\n" for name in values if name in names)


def _in_written_order(kernel: ir.Kernel) -> ir.Body:
    """Without panels, and with a y and a z that are known to fit CUDA's, so that they are not laid out along x."""
    complaint = (
        f"the program's own C reads blockIdx or gridDim, so the grid's y and z can be at most {MAX_GRID_YZ:,}; "
        "put the long extent first, or pass the indices as operands"
    )
    fits = ir.all_of(*(ir.index_op("le", extent, MAX_GRID_YZ) for extent in kernel.grid[1:]))
    if fits == ir.FALSE:
        raise CompileError(complaint, kernel.loc)
    grid = (kernel.grid[0], *(ir.index_op("min", extent, MAX_GRID_YZ) for extent in kernel.grid[1:]))
    checks = () if fits == ir.TRUE else (ir.Assert(fits, complaint, loc=kernel.loc),)
    return *checks, replace(kernel, grid=grid, panel=0)
