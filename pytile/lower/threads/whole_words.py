"""Move the narrow elements of a prefetched tile between registers as whole words.

    for v in unrolled(8): s_next[i * 8 + v] = x_v[v]     ->     copy_words<8>(&s_next[i * 8], &x_v[0])

NVRTC would carry each element round the loop in a register of its own. To take the words apart, a thread would then
wait for its loads as soon as it had made them.
"""

from __future__ import annotations

from pytile import ir
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import visit
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass


@lowering_pass(requires="addresses", provides="whole_words")
def keep_words_whole(body: Body, ctx: Context) -> Body:
    narrow = {ctx.flat(each) for each in ctx.prefetches if each.dtype.bytes < 4 and each in ctx.layouts}
    return visit.rewrite(body, lambda stmt: _by_words(stmt, narrow, ctx)) if narrow else body


def _by_words(loop: Stmt, narrow: set[Buffer], ctx: Context) -> Body | None:
    if not isinstance(loop, ir.For) or (loop.kind, loop.start, loop.step) != ("unrolled", ir.ZERO, ir.ONE):
        return None
    store, count = loop.body[0] if len(loop.body) == 1 else None, ir.static(loop.stop) or 0
    if not isinstance(store, ir.Store) or not isinstance(load := store.value, ir.Load):
        return None
    ends: list[ir.Store | ir.Load] = [store, load]
    if narrow.isdisjoint(end.buffer for end in ends) or not count or count * load.dtype.bytes % 4:
        return None
    pointers = []
    for end in ends:
        if end.buffer.scope != "local" or len(end.indices) != 1:
            return None
        if loop.var in (first := ctx.facts.simplify(end.indices[0] - loop.var)).variables:
            return None
        pointers.append(ir.Address(end.buffer, (first,), "write" if end is store else "read"))
    return (ir.Call("copy_words", tuple(pointers), template=(count,), loc=store.loc),)
