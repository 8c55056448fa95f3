"""Give some buffers' accesses another meaning, once a kernel has been traced. Views and annotations are made so.

    Copy(view, y)      ->      for i, j in Parallel(4, 8): y[i, j] = storage[i * 8 + j]

A tile operation that needs a box, where the rule gives none, works on a temporary tile.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from pytile import ir
from pytile.errors import CompileError
from pytile.ir import Body, Buffer, Expr, Region, Stmt
from pytile.irtools import visit

Indices = tuple[Expr, ...]


class Rule:
    """What the accesses to one buffer become. This one leaves them as they are."""

    def load(self, node: ir.Load) -> Expr:
        return node

    def address(self, node: ir.Address) -> Expr:
        return node

    def write(self, stmt: ir.Store | ir.Atomic) -> Iterable[Stmt]:
        return (stmt,)

    def region(self, region: Region, reads: bool) -> Region | None:
        """The same elements as a box; None if they must be reached one by one."""
        return region


def remap(body: Body, rules: Mapping[Buffer, Rule]) -> Body:
    def on_node(node: Expr) -> Expr:
        if isinstance(node, ir.Load) and node.buffer in rules:
            return rules[node.buffer].load(node)
        return rules[node.buffer].address(node) if isinstance(node, ir.Address) and node.buffer in rules else node

    def on_stmt(stmt: Stmt) -> Iterable[Stmt]:
        regions = _regions(stmt)
        if any(region.buffer in rules for region, _ in regions.values()):
            boxes = {
                name: rules[region.buffer].region(region, reads) if region.buffer in rules else region
                for name, (region, reads) in regions.items()
            }
            if all(boxes.values()):
                return (replace(stmt, **boxes),)  # type: ignore[arg-type]
            return visit.rewrite(_by_elements(stmt, [name for name, box in boxes.items() if not box]), on_stmt)
        stmt = visit.map_operands(stmt, lambda expr: visit.transform(expr, on_node))
        if isinstance(stmt, (ir.Store, ir.Atomic)) and stmt.buffer in rules:
            return rules[stmt.buffer].write(stmt)
        return (visit.map_bodies(stmt, lambda inner: visit.rewrite(inner, on_stmt)),)

    return visit.rewrite(body, on_stmt) if rules else body


def _regions(stmt: Stmt) -> dict[str, tuple[Region, bool]]:
    """A tile operation's regions by field, and whether it reads each."""
    if isinstance(stmt, ir.Gemm):
        sparse = {"metadata": (stmt.metadata, True)} if stmt.metadata else {}
        return {"a": (stmt.a, True), "b": (stmt.b, True), "c": (stmt.c, stmt.clear != ir.TRUE), **sparse}
    if isinstance(stmt, (ir.Copy, ir.TmaLoad, ir.RemoteCopy, ir.Scan, ir.Reduce)):
        return {"src": (stmt.src, True), "dst": (stmt.dst, isinstance(stmt, ir.Reduce) and not stmt.clear)}
    return {"dst": (stmt.dst, False)} if isinstance(stmt, ir.Fill) else {}


def _by_elements(stmt: Stmt, names: list[str]) -> Iterator[Stmt]:
    """A tile operation, with the named regions touched by parallel loops alone."""
    regions, loc = _regions(stmt), stmt.loc
    if isinstance(stmt, (ir.TmaLoad, ir.RemoteCopy)) or (isinstance(stmt, ir.Gemm) and stmt.asynchronous):
        raise CompileError(
            f"an asynchronous operation needs its tile as it lies in memory, and `{regions[names[0]][0].buffer.name}` "
            "is rearranged by a view or an annotation; use T.copy or T.gemm",
            loc,
        )
    if isinstance(stmt, ir.Fill) or (
        isinstance(stmt, ir.Copy) and stmt.src.buffer.storage is not stmt.dst.buffer.storage
    ):
        dst, point = stmt.dst, tuple(ir.Var("i", extent.dtype) for extent in stmt.dst.shape)
        value = stmt.value if isinstance(stmt, ir.Fill) else ir.Load(stmt.src.buffer, stmt.src.at(point))
        store = ir.Store(dst.buffer, dst.at(point), ir.cast(value, dst.buffer.dtype), loc=loc)
        loop = ir.Parallel(point, dst.shape, (store,), loc=loc)
        if isinstance(stmt, ir.Copy):
            loop = replace(loop, width=stmt.width, tma=stmt.tma, eviction=stmt.eviction, unawaited=stmt.unawaited)
        yield loop
        return
    spares = {name: _temporary(regions[name][0], stmt) for name in names}
    for name, spare in spares.items():
        region, reads = regions[name]
        yield ir.Allocate(spare.buffer, loc=loc)
        fetch = ir.Copy(region, spare, loc=loc)
        if reads and name == "c" and isinstance(stmt, ir.Gemm) and stmt.clear != ir.FALSE:
            yield ir.If(stmt.clear, (), (fetch,), loc=loc)
        elif reads:
            yield fetch
    yield replace(stmt, **spares)  # type: ignore[arg-type]
    yield from (ir.Copy(spare, regions[name][0], loc=loc) for name, spare in spares.items() if name in ("dst", "c"))


def _temporary(like: Region, stmt: Stmt) -> Region:
    buffer = like.buffer
    extents = [ir.static(span.extent) or ir.static(buffer.shape[span.axis]) or 0 for span in like.spans]
    if buffer.scope == "global" and not all(isinstance(extent, ir.Const) for extent in like.shape):
        raise CompileError(
            f"`{buffer.name}` is annotated, so this needs a temporary tile, but its size is known only at run time; "
            "work on tiles of a fixed size",
            stmt.loc,
        )
    scope = buffer.scope if isinstance(stmt, ir.Gemm) else "fragment"
    spare = replace(ir.on_chip(f"{buffer.name}_temp", buffer.dtype, extents, scope), scratch=True)
    return Region(spare, (ir.ZERO,) * len(extents), tuple(ir.Span(*span) for span in enumerate(like.shape)))
