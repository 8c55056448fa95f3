"""Write 16-bit results from an accumulator's layout to shared memory with stmatrix, 16 by 16 at a time.

for i, j in Parallel(M, N):              for each 16 x 16 piece of a warp:
    s[i, j] = half(acc[i, j])     ->         words = the thread's 8 values, packed
                                             stmatrix(&s[its lane's row], words)
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pytile import ir
from pytile.core import dtypes
from pytile.core.layout import Digit, Layout, split
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis.address import vector_width
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.lower.threads.distribute import at_slot
from pytile.target import WARP


@lowering_pass(requires="fences", provides="stmatrix", switches="vectorize", per_role=True)
def select_stmatrix(body: Body, ctx: Context) -> Body:
    if not (ctx.target.has_tma and ctx.accumulators):
        return body
    loops = {stmt: _as_matrices(stmt, ctx) for stmt in visit.walk(body) if isinstance(stmt, ir.Parallel)}
    plain = {
        (loop.layout, a.buffer) for loop, new in loops.items() if new == (loop,) for a in visit.accesses(loop.body)
    }

    def select(stmt: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(stmt, ir.Parallel):
            return None
        if loops[stmt] == (stmt,) or plain.isdisjoint((stmt.layout, tile) for tile in visit.written([stmt])):
            return loops[stmt]
        # No barrier parts this from loops in which each thread keeps to the same elements, but other lanes now write.
        before, after = (ir.ThreadCode((ir.Call("sync_warp"),), loc=stmt.loc) for _ in range(2))
        return before, *loops[stmt], after

    return visit.rewrite(body, select)


def _copied_registers(value: Expr, loop: ir.Parallel, ctx: Context) -> ir.Buffer | None:
    """The registers of a fragment that the loop stores as it is. Read as words, they are also kept as words."""
    if isinstance(value, ir.Load) and value.indices == loop.vars and ctx.layouts.get(value.buffer) == loop.layout:
        return ctx.flat(value.buffer)
    return None


def _as_matrices(loop: ir.Parallel, ctx: Context) -> Iterable[Stmt]:
    layout, store = loop.layout, loop.body[0] if len(loop.body) == 1 else None
    if not isinstance(layout, Layout) or not isinstance(store, ir.Store) or loop.width or len(loop.vars) != 2:
        return (loop,)
    whole = tuple(map(ir.static, loop.extents)) == layout.shape and not layout.is_padded and layout.replicas == 1
    down, across = (1, 0) if layout.threads[:1] == (Digit(4, 0, 2),) else (0, 1)  # the accumulator's axes in the loop
    lanes = layout.threads[:2] == (Digit(4, across, 2), Digit(8, down, 1))
    slots = layout.slots[:2] == (Digit(2, across, 1), Digit(2, down, 8)) and layout.slot_count % 8 == 0
    if not (
        whole and lanes and slots and layout.slots[2].extent % 2 == 0 and layout.slot_count <= build.MAX_UNROLLED_SLOTS
    ):
        return (loop,)
    reads_tile = any(access.reads and access.buffer is store.buffer for access in visit.accesses([store]))
    if (
        store.buffer.scope != "shared"
        or store.buffer.dtype.bytes != 2
        or reads_tile
        or not visit.is_pure(*store.indices)
    ):
        return (loop,)

    def is_contiguous(axis: int) -> bool:
        lane, vector = ctx.facts.counter("lane", 8), ctx.facts.counter("vector", layout.shape[axis] // 8)
        at = {loop.vars[axis]: ir.cast(vector * 8 + lane, loop.vars[axis].dtype)}
        return vector_width(store.buffer, [visit.substitute(index, at) for index in store.indices], lane, ctx) >= 8

    transposed = not is_contiguous(across)
    if transposed and not is_contiguous(down):
        return (loop,)

    ready = _copied_registers(store.value, loop, ctx)

    def piece(number: Expr) -> Iterator[Stmt]:
        values = ir.on_chip(f"{store.buffer.name}_v", store.buffer.dtype, [8], "local")
        words = ir.on_chip("words", dtypes.uint32, [4], "local")

        def digits(slot: Expr) -> list[Expr]:
            return split(number * 8 + slot, [digit.extent for digit in layout.slots])

        def compute(v: Expr) -> Body:
            return at_slot((ir.Store(values, (v,), store.value),), loop, layout, digits(v), ctx)

        def pack(n: Expr) -> Body:
            word = Var("word", dtypes.uint32)
            pair = ir.Address(ready, (number * 8 + n * 2,)) if ready else ir.Address(values, (n * 2,))
            return ir.Call("pack_word", (pair,), word), ir.Store(words, (n,), word)

        # Lane 8q + r points at row r of matrix q: the place of slot 2q of the thread that begins that row.
        # Transposed, it points at column r.
        owner = ctx.thread // WARP * WARP + (0 if transposed else ctx.thread % 8 * 4)
        first = list(layout.coordinates(owner, digits(ctx.thread % WARP // 8 * 2)))
        first[across] += ctx.thread % 8 if transposed else 0
        point = {var: ir.cast(ir.as_index(at), var.dtype) for var, at in zip(loop.vars, first, strict=True)}
        to = ir.Address(store.buffer, tuple(visit.substitute(index, point) for index in store.indices), "write")
        if not ready:
            yield from (ir.Allocate(values), *build.repeat(ctx, "v", 8, compute))
        yield from (ir.Allocate(words), *build.repeat(ctx, "word", 4, pack))
        yield ir.Call("stmatrix", (to, ir.Address(words, (ir.ZERO,))), template=(True,) if transposed else ())

    ctx.remark("stmatrix", loop.loc, f"writes `{store.buffer.name}` with stmatrix")
    return (ir.ThreadCode(build.repeat(ctx, "piece", layout.slot_count // 8, piece), loc=loop.loc),)
