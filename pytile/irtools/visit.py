"""Walking and rebuilding the IR, for any node."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, repeat
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from pytile import ir
from pytile.core.hints import Hints
from pytile.core.layout import Layout, Panels, Sweep
from pytile.core.primitives import Trait
from pytile.core.thread_map import ThreadMap
from pytile.errors import InternalError, Loc
from pytile.ir import Access, Address, Body, Buffer, Expr, Load, Op, Region, Stmt, Var

S = TypeVar("S", bound=Stmt)


class _Fields(NamedTuple):
    """The names of a statement type's fields."""

    every: tuple[str, ...]
    operands: tuple[str, ...]
    bodies: tuple[str, ...]


# What a field may hold beside operands and bodies. A `Var` is one that the statement binds. A `Launch` is opaque.
_LAYOUTS = Layout, Sweep, Panels, ThreadMap
_DATA = (int, str, NoneType, Buffer, Var, Loc, Hints, *_LAYOUTS, ir.GemmPlan, ir.Combine, ir.Function, ir.Argument)


def _held(hint: Any, depth: int = 0) -> Iterator[tuple[type, int]]:
    """The classes in a type, each with the number of collections around it."""
    origin, parts = get_origin(hint), [part for part in get_args(hint) if part is not ...]
    if origin is None:
        yield hint, depth
    elif origin is not Literal:
        inner = depth if origin in (Union, UnionType) else depth + (1 if origin is tuple else 2)
        yield from chain.from_iterable(_held(part, inner) for part in parts)


def _find_fields(node: Any) -> _Fields:
    """Sort a statement's fields by their types. One that a traversal would pass over unseen is refused."""
    every = tuple(field.name for field in dataclasses.fields(node))
    hints, operands, bodies = get_type_hints(node), [], []
    for name in every:
        held = set(_held(hints[name]))
        nodes = {(kind, depth) for kind, depth in held if not (isinstance(kind, type) and issubclass(kind, _DATA))}
        if nodes == {(Stmt, 1)} == held:
            bodies.append(name)
        elif nodes and all(kind in (Expr, Region) and depth <= 1 for kind, depth in nodes):
            operands.append(name)
        elif nodes:
            raise InternalError(f"no traversal can classify {node.__name__}.{name}, of type {hints[name]}")
    return _Fields(every, tuple(operands), tuple(bodies))


class _FieldTable(dict[type, _Fields]):
    def __missing__(self, node: type) -> _Fields:
        return self.setdefault(node, _find_fields(node))


_FIELDS = _FieldTable()


def bodies(stmt: Stmt) -> list[Body]:
    names = _FIELDS[type(stmt)].bodies
    return [getattr(stmt, name) for name in names] if names else []


def walk(body: Iterable[Stmt]) -> list[Stmt]:
    """Every statement, outer before inner, in program order."""
    found = []
    for stmt in body:
        found.append(stmt)
        if _FIELDS[type(stmt)].bodies:
            found += _inside(stmt)
    return found


@lru_cache(4096)  # most statements go through many passes unchanged
def _inside(stmt: Stmt) -> Body:
    return tuple(walk(chain.from_iterable(bodies(stmt))))


def operands(stmt: Stmt) -> list[Expr]:
    """The expressions that a statement evaluates itself."""
    found: list[Expr] = []
    for name in _FIELDS[type(stmt)].operands:
        value = getattr(stmt, name)
        for item in value if type(value) is tuple else (value,):
            if isinstance(item, Expr):
                found.append(item)
            elif type(item) is Region:
                found += item.origin + item.shape
    return found


def defined(stmt: Stmt) -> tuple[Var, ...]:
    """The variables that a statement binds, for its own body or for what follows it."""
    if isinstance(stmt, (ir.Let, ir.For)):
        return (stmt.var,)
    if isinstance(stmt, (ir.Atomic, ir.Call)):
        return () if stmt.result is None else (stmt.result,)
    if isinstance(stmt, ir.Parallel):
        return stmt.vars
    if isinstance(stmt, ir.WarpRole):
        return () if stmt.thread is None else (stmt.thread,)
    return stmt.blocks + stmt.thread_ids if isinstance(stmt, ir.Kernel) else ()


def definitions(body: Iterable[Stmt]) -> set[Var]:
    """The variables that the statements bind, at any depth."""
    return set().union(*map(_all_definitions, body))


@lru_cache(4096)
def _all_definitions(stmt: Stmt) -> frozenset[Var]:
    return frozenset(defined(stmt)).union(*map(definitions, bodies(stmt)))


def expressions(body: Iterable[Stmt]) -> list[Expr]:
    """The operands of the statements, at any depth."""
    return list(chain.from_iterable(map(_all_expressions, body)))


@lru_cache(4096)
def _all_expressions(stmt: Stmt) -> tuple[Expr, ...]:
    return *operands(stmt), *chain.from_iterable(map(expressions, bodies(stmt)))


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


def elements(*exprs: Expr) -> list[Load | Address]:
    """The loads and addresses among the nodes."""
    found, pending = [], list(exprs)
    for expr in pending:
        if type(expr) is Load or type(expr) is Address:
            found.append(expr)
            pending += expr.indices
        elif type(expr) is Op and expr.loaded:
            pending += expr.args
    return found


def variables(*exprs: Expr) -> set[Var]:
    found: set[Var] = set()
    for expr in exprs:
        found |= expr.variables
    return found


def loaded(*exprs: Expr) -> set[Buffer]:
    """The buffers that the expressions read."""
    return {buffer for expr in exprs for buffer in expr.loaded}


def is_pure(*exprs: Expr) -> bool:
    """Whether the expressions read no buffer, and so have one value wherever their variables are in scope."""
    for expr in exprs:
        if expr.loaded:
            return False
    return True


@lru_cache(4096)
def own_accesses(stmt: Stmt) -> tuple[Access, ...]:
    """What a statement reads and writes, without the statements inside it."""
    found = []
    for node in elements(*operands(stmt)):
        if isinstance(node, Load):
            found.append(Access(node.buffer, node.indices, True, False))
        else:
            found.append(Access(node.buffer, None, node.mode != "write", node.mode != "read"))
    return (*found, *stmt.effects())


@lru_cache(4096)
def _all_accesses(stmt: Stmt) -> tuple[Access, ...]:
    found = own_accesses(stmt)
    for name in _FIELDS[type(stmt)].bodies:
        found += tuple(accesses(getattr(stmt, name)))
    return found


def accesses(body: Iterable[Stmt]) -> list[Access]:
    return list(chain.from_iterable(map(_all_accesses, body)))


def certain_accesses(body: Body) -> Iterator[tuple[Stmt, Access]]:
    """The accesses that every run of `body` makes."""
    for stmt in body:
        yield from ((stmt, access) for access in stmt.effects())
        pending = operands(stmt)
        for expr in pending:
            if isinstance(expr, Load):
                yield stmt, Access(expr.buffer, expr.indices, True, False)
            lazy = isinstance(expr, Op) and expr.name in ("select", "and", "or")
            pending += children(expr)[: 1 if lazy else None]


def written(body: Iterable[Stmt]) -> set[Buffer]:
    """The storage that the statements may write."""
    return {access.buffer.storage for access in accesses(body) if access.writes}


def contains(body: Iterable[Stmt], kinds: type | tuple[type, ...]) -> bool:
    return any(map(isinstance, walk(body), repeat(kinds)))


def calls(body: Iterable[Stmt], trait: Trait) -> list[ir.Call]:
    """The calls, at any depth, of the primitives that have a trait."""
    return [stmt for stmt in walk(body) if isinstance(stmt, ir.Call) and trait in stmt.traits]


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
    if type(expr) is Op:
        return ir.op(expr.name, *new, dtype=expr.dtype)
    if type(expr) is Address:
        return Address(expr.buffer, tuple(new), expr.mode)
    assert type(expr) is Load
    return Load(expr.buffer, tuple(new))


def map_children(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    below = children(expr)
    new = tuple(map(rule, below))
    return expr if new == below else with_children(expr, new)


def transform(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node, inner before outer."""
    below = children(expr)
    return rule(with_children(expr, [transform(child, rule) for child in below]) if below else expr)


def map_elements(expr: Expr, rule: Callable[[Load | Address], Expr]) -> Expr:
    """Apply `rule` to every load and address, inner before outer."""
    if type(expr) is Op and expr.loaded:
        return with_children(expr, [map_elements(arg, rule) for arg in expr.args])
    if type(expr) is not Load and type(expr) is not Address:
        return expr
    if not is_pure(*expr.indices):
        expr = dataclasses.replace(expr, indices=tuple(map_elements(index, rule) for index in expr.indices))
    return rule(expr)


def substitute(expr: Expr, values: Mapping[Any, Expr]) -> Expr:
    """Replace variables."""
    if type(expr) is Var:
        return values.get(expr, expr)
    if values.keys().isdisjoint(expr.variables):
        return expr
    return with_children(expr, [substitute(child, values) for child in children(expr)])


def _changed(stmt: S, changes: dict[str, Any]) -> S:
    """As `dataclasses.replace`, in half the time."""
    new = object.__new__(type(stmt))
    for name in _FIELDS[type(stmt)].every:
        object.__setattr__(new, name, changes[name] if name in changes else getattr(stmt, name))
    return new


def _mapped(value: Any, rule: Callable[[Expr], Expr], on_region: Callable[[Region], Region] | None) -> Any:
    if isinstance(value, Expr):
        return rule(value)
    if type(value) is Region:
        spans = tuple(ir.Span(axis, rule(extent), step) for axis, extent, step in value.spans)
        region = Region(value.buffer, tuple(map(rule, value.origin)), spans)
        return on_region(region) if on_region else region
    if type(value) is not tuple:
        return value
    return tuple([rule(item) if isinstance(item, Expr) else _mapped(item, rule, on_region) for item in value])


def map_operands(stmt: S, rule: Callable[[Expr], Expr], on_region: Callable[[Region], Region] | None = None) -> S:
    """The statement with `rule` applied to each of its operands, and then `on_region` to each of its regions."""
    changes: dict[str, Any] = {}
    for name in _FIELDS[type(stmt)].operands:
        old = getattr(stmt, name)
        new = rule(old) if isinstance(old, Expr) else old and _mapped(old, rule, on_region)
        if new is not old and new != old:
            changes[name] = new
    return _changed(stmt, changes) if changes else stmt


def map_bodies(stmt: S, rule: Callable[..., Iterable[Stmt]], *more: object) -> S:
    """The statement with each body that it holds replaced by `rule(body, *more)`."""
    changes: dict[str, Any] = {}
    for name in _FIELDS[type(stmt)].bodies:
        old = getattr(stmt, name)
        if (new := tuple(rule(old, *more))) != old:
            changes[name] = new
    return _changed(stmt, changes) if changes else stmt


def rewrite(body: Iterable[Stmt], rule: Callable[[Stmt], Iterable[Stmt] | None]) -> Body:
    """Replace each statement by what `rule` gives; where it gives None, keep it and look inside."""
    result: list[Stmt] = []
    for stmt in body:
        if (replacement := rule(stmt)) is not None:
            result += replacement
        else:
            result.append(map_bodies(stmt, rewrite, rule) if _FIELDS[type(stmt)].bodies else stmt)
    return tuple(result)


def map_exprs(body: Iterable[Stmt], rule: Callable[[Expr], Expr]) -> Body:
    """Apply `rule` to every operand of every statement."""
    return tuple([map_bodies(map_operands(stmt, rule), map_exprs, rule) for stmt in body])


def substitute_in(body: Iterable[Stmt], values: Mapping[Any, Expr]) -> Body:
    """Replace variables in every statement."""
    return map_exprs(body, lambda expr: substitute(expr, values)) if values else tuple(body)


Element = tuple[Buffer, tuple[Expr, ...]]


def redirect(body: Iterable[Stmt], rule: Callable[[Buffer, tuple[Expr, ...]], Element]) -> Body:
    """Send every load, store, address and region to the buffer and indices that `rule` gives.

    For a region the rule sees the origin, and may put new axes in front of it.
    """

    def on_element(node: Load | Address) -> Expr:
        buffer, indices = rule(node.buffer, node.indices)
        if buffer is node.buffer and indices is node.indices:
            return node
        return Load(buffer, indices) if isinstance(node, Load) else Address(buffer, indices, node.mode)

    def on_operand(expr: Expr) -> Expr:
        return map_elements(expr, on_element)

    def on_region(region: Region) -> Region:
        buffer, origin = rule(region.buffer, region.origin)
        added = len(origin) - len(region.origin)
        return Region(buffer, origin, tuple(span._replace(axis=span.axis + added) for span in region.spans))

    def on_stmt(stmt: Stmt) -> Stmt:
        stmt = map_operands(stmt, on_operand, on_region)
        if isinstance(stmt, (ir.Store, ir.Atomic)):
            buffer, indices = rule(stmt.buffer, stmt.indices)
            if buffer is not stmt.buffer or indices is not stmt.indices:
                return _changed(stmt, {"buffer": buffer, "indices": indices})
        return map_bodies(stmt, block)

    def block(stmts: Iterable[Stmt]) -> Body:
        return tuple(map(on_stmt, stmts))

    return block(body)


def rename(body: Iterable[Stmt], buffers: Mapping[Buffer, Buffer]) -> Body:
    """Put other buffers in the place of some, where they are accessed and where they are allocated."""

    def allocate(stmt: Stmt) -> Body | None:
        is_renamed = isinstance(stmt, ir.Allocate) and stmt.buffer in buffers
        return (_changed(stmt, {"buffer": buffers[stmt.buffer]}),) if is_renamed else None  # type: ignore[attr-defined]

    return rewrite(redirect(body, lambda buffer, at: (buffers.get(buffer, buffer), at)), allocate)
