"""Walking and rebuilding the IR, for any node."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, TypeVar

from pytile import ir
from pytile.ir import Access, Address, Body, Buffer, Expr, Load, Op, Region, Stmt, Var

S = TypeVar("S", bound=Stmt)


def _find_fields(node: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of a statement type's operand fields, and of its bodies."""
    fields = dataclasses.fields(node)
    return (
        tuple(f.name for f in fields if "Expr" in str(f.type) or f.type == "Region"),
        tuple(f.name for f in fields if f.type == "Body"),
    )


_fields: Callable[[type], tuple[tuple[str, ...], tuple[str, ...]]] = cache(_find_fields)


def bodies(stmt: Stmt) -> list[Body]:
    return [getattr(stmt, name) for name in _fields(type(stmt))[1]]


def walk(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement, outer before inner, in program order."""
    for stmt in body:
        yield stmt
        for name in _fields(type(stmt))[1]:
            yield from walk(getattr(stmt, name))


def operands(stmt: Stmt) -> list[Expr]:
    """The expressions that a statement evaluates itself."""
    found: list[Expr] = []
    for name in _fields(type(stmt))[0]:
        value = getattr(stmt, name)
        if isinstance(value, Expr):
            found.append(value)
        elif isinstance(value, Region):
            found += value.origin + value.shape
        elif value is not None:
            found += [item for item in value if isinstance(item, Expr)]
    return found


def defined(stmt: Stmt) -> tuple[Var, ...]:
    """The variables that a statement binds, for its own body or for what follows it."""
    if isinstance(stmt, (ir.Let, ir.For)):
        return (stmt.var,)
    if isinstance(stmt, (ir.Atomic, ir.Call)):
        return () if stmt.result is None else (stmt.result,)
    if isinstance(stmt, (ir.Parallel, ir.Callback)):
        return stmt.vars
    return stmt.blocks + stmt.thread_ids if isinstance(stmt, ir.Kernel) else ()


def children(expr: Expr) -> tuple[Expr, ...]:
    if type(expr) is Op:
        return expr.args
    return expr.indices if type(expr) is Load or type(expr) is Address else ()


def nodes(*exprs: Expr) -> list[Expr]:
    """Every node of the expressions, outer before inner."""
    found = list(exprs)
    for expr in found:
        if type(expr) is not Var and type(expr) is not ir.Const:
            found += children(expr)
    return found


def variables(*exprs: Expr) -> set[Var]:
    return {node for node in nodes(*exprs) if type(node) is Var}


def is_pure(*exprs: Expr) -> bool:
    """Whether the expressions read no buffer, and so have one value wherever their variables are in scope."""
    return not any(type(node) is Load for node in nodes(*exprs))


@lru_cache(4096)  # most statements go through many passes unchanged
def own_accesses(stmt: Stmt) -> tuple[Access, ...]:
    """What a statement reads and writes, without the statements inside it."""
    found = []
    for node in nodes(*operands(stmt)):
        if type(node) is Load:
            found.append(Access(node.buffer, node.indices, True, False))
        elif type(node) is Address:
            found.append(Access(node.buffer, None, node.mode != "write", node.mode != "read"))
    return (*found, *stmt.effects())


def accesses(body: Iterable[Stmt]) -> list[Access]:
    return [access for stmt in walk(body) for access in own_accesses(stmt)]


def written(body: Iterable[Stmt]) -> set[Buffer]:
    """The storage that the statements may write."""
    return {access.buffer.storage for access in accesses(body) if access.writes}


def contains(body: Iterable[Stmt], kinds: type | tuple[type, ...]) -> bool:
    return any(isinstance(stmt, kinds) for stmt in walk(body))


def jumps_out(body: Iterable[Stmt]) -> bool:
    """Whether the statements hold a `Break` or `Continue` of a loop around them."""
    return any(
        isinstance(stmt, (ir.Break, ir.Continue)) or (isinstance(stmt, ir.If) and jumps_out(stmt.then + stmt.otherwise))
        for stmt in body
    )


def with_children(expr: Expr, new: Sequence[Expr]) -> Expr:
    """`expr` with other children; an operation on constants is folded."""
    if all(map(operator.is_, new, children(expr))):
        return expr
    if isinstance(expr, Op):
        return ir.op(expr.name, *new, dtype=expr.dtype)
    if isinstance(expr, Address):
        return Address(expr.buffer, tuple(new), expr.mode)
    assert isinstance(expr, Load)
    return Load(expr.buffer, tuple(new))


def transform(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node, inner before outer."""
    below = children(expr)
    return rule(with_children(expr, [transform(child, rule) for child in below]) if below else expr)


def substitute(expr: Expr, values: Mapping[Any, Expr]) -> Expr:
    """Replace variables."""
    if type(expr) is Var:
        return values.get(expr, expr)
    below = children(expr)
    return with_children(expr, [substitute(child, values) for child in below]) if below else expr


def map_operands(stmt: S, rule: Callable[[Expr], Expr]) -> S:
    """The statement with `rule` applied to each of its operands."""
    changes: dict[str, Any] = {}
    for name in _fields(type(stmt))[0]:
        old = new = getattr(stmt, name)
        if isinstance(old, Expr):
            new = rule(old)
        elif isinstance(old, Region):
            spans = tuple(span._replace(extent=rule(span.extent)) for span in old.spans)
            new = Region(old.buffer, tuple(map(rule, old.origin)), spans)
        elif old is not None:
            new = tuple(rule(item) if isinstance(item, Expr) else item for item in old)
        if new is not old and new != old:
            changes[name] = new
    return dataclasses.replace(stmt, **changes) if changes else stmt


def map_bodies(stmt: S, rule: Callable[[Body], Iterable[Stmt]]) -> S:
    """The statement with `rule` applied to each body that it holds."""
    changes: dict[str, Any] = {}
    for name in _fields(type(stmt))[1]:
        old = getattr(stmt, name)
        if (new := tuple(rule(old))) != old:
            changes[name] = new
    return dataclasses.replace(stmt, **changes) if changes else stmt


def rewrite(body: Iterable[Stmt], rule: Callable[[Stmt], Iterable[Stmt] | None]) -> Body:
    """Replace each statement by what `rule` gives; where it gives None, keep it and look inside."""
    result: list[Stmt] = []
    for stmt in body:
        replacement = rule(stmt)
        if replacement is None:
            result.append(map_bodies(stmt, lambda inner: rewrite(inner, rule)))
        else:
            result += replacement
    return tuple(result)


def map_exprs(body: Iterable[Stmt], rule: Callable[[Expr], Expr]) -> Body:
    """Apply `rule` to every operand of every statement."""
    return tuple(map_bodies(map_operands(stmt, rule), lambda inner: map_exprs(inner, rule)) for stmt in body)


Element = tuple[Buffer, tuple[Expr, ...]]


def redirect(body: Iterable[Stmt], rule: Callable[[Buffer, tuple[Expr, ...]], Element]) -> Body:
    """Send every load, store, address and region to the buffer and indices that `rule` gives.

    For a region the rule sees the origin, and may put new axes in front of it.
    """

    def on_node(node: Expr) -> Expr:
        if type(node) is Load:
            return Load(*rule(node.buffer, node.indices))
        return Address(*rule(node.buffer, node.indices), node.mode) if type(node) is Address else node

    def on_region(region: Region) -> Region:
        buffer, origin = rule(region.buffer, region.origin)
        added = len(origin) - len(region.origin)
        return Region(buffer, origin, tuple(span._replace(axis=span.axis + added) for span in region.spans))

    def on_stmt(stmt: Stmt) -> Stmt:
        stmt = map_operands(stmt, lambda expr: transform(expr, on_node))
        if isinstance(stmt, (ir.Store, ir.Atomic)):
            buffer, indices = rule(stmt.buffer, stmt.indices)
            return dataclasses.replace(stmt, buffer=buffer, indices=indices)
        values = {name: getattr(stmt, name) for name in _fields(type(stmt))[0]}
        regions: dict[str, Any] = {name: on_region(v) for name, v in values.items() if isinstance(v, Region)}
        return dataclasses.replace(stmt, **regions) if regions else map_bodies(stmt, lambda b: redirect(b, rule))

    return tuple(map(on_stmt, body))
