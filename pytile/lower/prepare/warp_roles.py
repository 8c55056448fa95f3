"""Give each warp role one body of its own, which later passes lower as if it were the whole block.

    for k in range(n):                  role 0:
        role 0: consume(k)      ->          for k in range(n): consume(k)
        role 1: produce(k)              role 1:
                                            for k in range(n): produce(k)

A statement outside all roles that touches a role's fragment joins that role.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from pytile import ir
from pytile.errors import CompileError
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass

_MEETING = 15  # the named barrier at which all threads meet between roles


@lowering_pass(provides="roles", on=ir.WarpRole)
def separate_roles(body: Body, ctx: Context) -> Body:
    roles = {stmt.first: stmt for stmt in visit.walk(body) if isinstance(stmt, ir.WarpRole)}
    owners = _fragment_owners(body)
    written = [at for at, stmt in enumerate(body) if visit.contains([stmt], ir.WarpRole)]
    drawn_in = [at for at, stmt in enumerate(body) if any(a.buffer in owners for a in visit.accesses([stmt]))]
    start, end = min(written + drawn_in), max(written + drawn_in) + 1

    meeting = ir.Barrier((_MEETING, ctx.threads), loc=body[written[0]].loc)
    section: list[Stmt] = []
    for at in range(start, end):
        outside = not written[0] <= at <= written[-1]
        section += [meeting] if at > start and (outside or at == written[0]) else []
        section += _adopted(body[at], owners, roles[min(roles)] if outside else None)
    shared: list[Stmt] = [
        stmt
        for stmt in visit.walk(visit.rewrite(section, lambda stmt: () if isinstance(stmt, ir.WarpRole) else None))
        if isinstance(stmt, ir.MBarrierInit) or (isinstance(stmt, ir.Allocate) and stmt.buffer.scope == "shared")
    ]
    before = [stmt for stmt in body[:start] if not (isinstance(stmt, ir.Allocate) and stmt.buffer in owners)]
    held = [stmt for stmt in body[:start] if stmt not in before]
    # What the section defines at its top level stays in scope after it.
    lasting: list[Stmt] = [stmt for stmt in section if isinstance(stmt, ir.Let) and visit.is_pure(stmt.value)]
    lasting += [s for s in section if isinstance(s, ir.Allocate) and s.buffer not in owners and s not in shared]
    _check_scope(section, lasting, body[end:])

    def seen_by(first: int) -> Callable[[Stmt], Iterable[Stmt] | None]:
        def rule(stmt: Stmt) -> Iterable[Stmt] | None:
            if isinstance(stmt, ir.WarpRole):
                return stmt.body if stmt.first == first else ()
            if isinstance(stmt, ir.Allocate) and stmt.buffer in owners:
                return (stmt,) if owners[stmt.buffer].first == first else ()
            return () if stmt in shared or (isinstance(stmt, ir.Allocate) and stmt in lasting) else None

        return rule

    edges = sorted({0, ctx.threads, *roles, *(role.first + role.count for role in roles.values())})
    groups = [
        ir.WarpRole(
            first, last - first, visit.rewrite(held + section, seen_by(first)), loc=roles.get(first, meeting).loc
        )
        for first, last in zip(edges, edges[1:], strict=False)
    ]
    private = [
        stmt
        for stmt in before
        if isinstance(stmt, ir.Allocate) and stmt.buffer.scope == "local" and stmt.buffer not in _accessed(body[end:])
    ]
    groups = [replace(group, body=_with_own_locals(group.body, private, ctx)) for group in groups]
    before = [
        replace(stmt, zeroed=True) if isinstance(stmt, ir.Allocate) and stmt in private else stmt for stmt in before
    ]
    allocations = [stmt for stmt in lasting if isinstance(stmt, ir.Allocate)]
    after = (
        [ir.Barrier(loc=body[end].loc), *(s for s in lasting if isinstance(s, ir.Let)), *body[end:]]
        if body[end:]
        else []
    )
    entry = [ir.Barrier(loc=meeting.loc)] if any(access.buffer.in_memory for access in visit.accesses(before)) else []

    def numbered(group: ir.WarpRole) -> ir.WarpRole:
        foreign = _accessed((*before, *after, *(other for other in groups if other is not group)))
        return replace(group, thread=ctx.facts.counter("local_tid", group.count), foreign=foreign)

    return (*before, *shared, *allocations, *entry, *map(numbered, groups), *after)


def _with_own_locals(body: Body, outer: list[ir.Allocate], ctx: Context) -> Body:
    """Give a role copies of the locals that it writes: what one role does to a counter says nothing of another's."""
    written = visit.written(body)
    copies = {stmt.buffer: replace(stmt.buffer) for stmt in outer if stmt.buffer in written}

    def fill(old: Buffer, at: tuple[ir.Expr, ...]) -> Body:
        if len(at) == len(old.shape):
            return (ir.Store(copies[old], at, ir.Load(old, at)),)
        return build.repeat(ctx, "i", old.extents[len(at)], lambda index: fill(old, (*at, index)))

    start = [stmt for old, new in copies.items() for stmt in (ir.Allocate(new), *fill(old, ()))]
    return (*start, *visit.redirect(body, lambda buffer, at: (copies.get(buffer, buffer), at)))


def _accessed(body: Iterable[Stmt]) -> frozenset[Buffer]:
    return frozenset(access.buffer for access in visit.accesses(body))


def _fragment_owners(body: Body) -> dict[Buffer, ir.WarpRole]:
    owners: dict[Buffer, ir.WarpRole] = {}
    for role in (stmt for stmt in visit.walk(body) if isinstance(stmt, ir.WarpRole)):
        for stmt in visit.walk(role.body):
            for fragment in (a.buffer for a in visit.own_accesses(stmt) if a.buffer.scope == "fragment"):
                if owners.setdefault(fragment, role).first != role.first:
                    raise CompileError(
                        f"two warp roles use the fragment `{fragment.name}`, which lies in the registers of one; "
                        "give each its own, or pass the data through shared memory",
                        stmt.loc,
                    )
    return owners


def _adopted(top: Stmt, owners: dict[Buffer, ir.WarpRole], default: ir.WarpRole | None) -> Body:
    """The statement with each tile operation that is outside all roles put into one."""

    def adopt(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.WarpRole):
            return (stmt,)
        is_tile_operation = isinstance(stmt, ir.BLOCK_WIDE)
        accesses = visit.accesses([stmt]) if is_tile_operation else visit.own_accesses(stmt)
        claims = {owners[a.buffer].first: owners[a.buffer] for a in accesses if a.buffer in owners}
        role = next(iter(claims.values()), default)
        strays = [a for a in accesses if a.buffer.scope == "fragment" and a.buffer not in owners]
        if is_tile_operation and role and len(claims) < 2:
            owners.update({access.buffer: role for access in strays})
            return (replace(role, body=(stmt,)),)
        if (
            is_tile_operation
            or claims
            or strays
            or any(a.writes and a.buffer.in_memory and not a.atomic for a in accesses)
        ):
            raise CompileError(
                "between warp roles, each goes its own way, so nothing there can be done by the block as a whole; "
                "put this inside a T.ws block, or before the first",
                stmt.loc,
            )
        return (ir.Barrier((_MEETING, 0), loc=stmt.loc),) if isinstance(stmt, ir.Barrier) else None

    return visit.rewrite([top], adopt)


def _check_scope(section: list[Stmt], lasting: list[Stmt], after: Body) -> None:
    lost = {var for stmt in section if stmt not in lasting for var in visit.defined(stmt)}
    for stmt in visit.walk([*(stmt for stmt in lasting if after), *after]):
        if used := visit.variables(*visit.operands(stmt)) & lost:
            name = min(var.name for var in used)
            raise CompileError(
                f"`{name}` is read between the warp roles and needed after them; read it again there", stmt.loc
            )
