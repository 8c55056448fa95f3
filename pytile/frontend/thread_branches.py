"""Give a meaning to tile operations under a condition on the thread's index alone.

Such an operation happens once, if any thread meets the condition. Where they can, the other threads help with it.
Branches that wait for each other must run side by side instead, so they become warp roles:

    if tx < 128: wait(full); use(tile)                  role 0..127: wait(full); use(tile)
    else:                                       ->      role 128..255:
        if tx < 160: load(tile); arrive(full)               role 128..159: load(tile); arrive(full)

So does one that the others cannot help, since they lack its variables. `roles` then flattens them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.helped_branches import ONLY_IN_ROLES, Branches, Declined, OwnBarrier, Side, has_tiles, helped
from pytile.frontend.meetings import OWN_BARRIER, BareBarrier
from pytile.frontend.overlap import overlapped
from pytile.frontend.thread_sets import SIGNALS, WAITS, ThreadBlock, Threads, fragments_in, span_of
from pytile.ir import Body, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import conjuncts
from pytile.target import WARPGROUP

MISPLACED_REGISTERS = (
    "T.set_max_nreg belongs directly in a `with T.ws(...)`, or in a branch that whole warpgroups take, "
    "outside its loops and conditions"
)


def settle_thread_branches(body: Body, thread_ids: Sequence[Var], extents: Sequence[int]) -> Body:
    stmts = visit.walk(body)
    branches = any(isinstance(stmt, ir.If) and _is_collective([stmt]) for stmt in stmts)
    parts_threads = branches and not visit.variables(*visit.expressions(body)).isdisjoint(thread_ids)
    if parts_threads or any(isinstance(stmt, (ir.NamedBarrier, ir.WarpRole)) for stmt in stmts):
        block = ThreadBlock(thread_ids, extents)
        body = _Branches(_with_thread_tests_first(body, block), block).with_own_barriers()
        body = overlapped(_Branches(body, block).kernel)
        body = visit.rewrite(_Branches(body, block).settle(body, block.everyone), _named_again)
        stmts = visit.walk(body)
    in_roles = {stmt for role in stmts if isinstance(role, ir.WarpRole) for stmt in role.body}
    for stmt in stmts:
        if isinstance(stmt, ir.SetMaxNReg) and stmt not in in_roles:
            raise CompileError(MISPLACED_REGISTERS, stmt.loc)
    return body


def _named_again(stmt: Stmt) -> Body | None:
    return (ir.NamedBarrier(stmt.id, stmt.count, loc=stmt.loc),) if isinstance(stmt, OwnBarrier) else None


def _is_collective(body: Sequence[Stmt]) -> bool:
    """Whether it matters to others which threads run these statements."""
    return has_tiles(body) or visit.contains(body, (*WAITS, *SIGNALS, *ONLY_IN_ROLES))


def _with_thread_tests_first(body: Body, block: ThreadBlock) -> Body:
    """`if tx < 32 and k > 0:` becomes `if tx < 32: if k > 0:`."""
    parts: dict[Stmt, list[ir.If]] = {
        stmt: [ir.If(part, ()) for part in conjuncts(stmt.condition)]
        for stmt in visit.walk(body)
        if isinstance(stmt, ir.If) and not stmt.otherwise and len(conjuncts(stmt.condition)) > 1 and has_tiles([stmt])
    }
    if not parts:
        return body

    def probed(stmt: Stmt) -> Body | None:
        return (*parts[stmt], visit.map_bodies(stmt, visit.rewrite, probed)) if stmt in parts else None

    known = block.takers(visit.rewrite(body, probed))

    def split(stmt: Stmt) -> Body | None:
        first, rest = ([p.condition for p in parts.get(stmt, ()) if (p in known) is side] for side in (True, False))
        if not isinstance(stmt, ir.If) or not first or not rest:
            return None
        inner = ir.If(ir.all_of(*rest), visit.rewrite(stmt.then, split), loc=stmt.loc)
        return (ir.If(ir.all_of(*first), (inner,), loc=stmt.loc),)

    return visit.rewrite(body, split)


class _Branches:
    def __init__(self, body: Body, block: ThreadBlock) -> None:
        self.body, self.block, self.has_mbarriers = body, block, visit.contains(body, ir.MBarrierInit)
        self.takers = {stmt: threads for stmt, threads in block.takers(body).items() if _is_collective([stmt])}
        self.kernel = Branches(body, block, self.takers)
        self.sides = self.kernel.sides
        reached = self.reached(body, frozenset(block.everyone)) if self.takers else ()
        bare = {stmt: threads for stmt, threads in reached if isinstance(stmt, BareBarrier)}
        # These stand in branches that wait for each other.
        self.joining = {stmt for stmt, threads in bare.items() if any(map(threads.isdisjoint, {*bare.values()}))}

    def reached(self, body: Sequence[Stmt], threads: Threads) -> Iterator[tuple[Stmt, Threads]]:
        """Each statement, with the threads that may come to it."""
        for stmt in body:
            yield stmt, threads
            if stmt in self.takers:
                for side, taking, _ in self.sides(stmt, threads):
                    yield from self.reached(side, taking)
            elif not isinstance(stmt, ir.BLOCK_WIDE):
                inside = threads.intersection(span_of(stmt)) if isinstance(stmt, ir.WarpRole) else threads
                for inner in visit.bodies(stmt):
                    yield from self.reached(inner, inside)

    def with_own_barriers(self) -> Body:
        reached = self.reached(self.body, frozenset(self.block.everyone))
        named = {stmt: len(threads) for stmt, threads in reached if isinstance(stmt, ir.NamedBarrier)}
        if not named or not all(stmt.waits for stmt in named):  # then others may arrive at any of them
            return self.body
        own = {s: (OwnBarrier(s.id, s.count, loc=s.loc),) for s, count in named.items() if ir.static(s.count) == count}
        return visit.rewrite(self.body, own.get)  # type: ignore[arg-type]

    def own_level(self, body: Sequence[Stmt]) -> Iterator[Stmt]:
        """The statements outside all roles and branches on the thread's index, and those themselves."""
        for stmt in body:
            yield stmt
            if stmt not in self.takers and not isinstance(stmt, (ir.WarpRole, *ir.BLOCK_WIDE)):
                for inner in visit.bodies(stmt):
                    yield from self.own_level(inner)

    # ------------------------------------------------------------------ which branches become roles

    def side_by_side(self, body: Body, span: range) -> set[Stmt]:
        """The branches that part the threads of `span` into roles."""
        places = {stmt: at for at, top in enumerate(body) for stmt in self.own_level([top])}
        branches = [stmt for stmt in places if stmt in self.takers]

        def stretch(stmts: Iterable[Stmt]) -> range:
            found = [places[stmt] for stmt in stmts]
            return range(min(found), max(found) + 1) if found else range(0)

        bound: list[Stmt] = [stmt for stmt in places if isinstance(stmt, ir.WarpRole)]
        bound += [s for s in branches if visit.contains([s], ONLY_IN_ROLES) or self.joining & {*visit.walk([s])}]
        if bound or self.wait_for_each_other(branches, span):
            bound += [stmt for stmt in branches if visit.contains([stmt], WAITS)]
        if not bound and self.has_mbarriers:
            # Helping costs barriers, and these spare them, unless the whole group has work among them.
            bound = [stmt for stmt in branches if has_tiles([stmt]) and self.parts_warpgroups(stmt, span)]
            within = stretch(bound)
            if any(isinstance(stmt, ir.BLOCK_WIDE) and at in within for stmt, at in places.items()):
                return set()
        within, held = stretch(bound), set(fragments_in(bound))
        return {stmt for stmt in branches if places[stmt] in within or not held.isdisjoint(fragments_in([stmt]))}

    def parts_warpgroups(self, branch: Stmt, span: range) -> bool:
        sides = [taking for _, taking, _ in self.sides(branch, frozenset(span))]
        return all(min(t) % WARPGROUP == 0 == len(t) % WARPGROUP and max(t) - min(t) < len(t) for t in sides)

    def wait_for_each_other(self, branches: Sequence[Stmt], span: range) -> bool:
        """Whether running the branches in the order of the text might leave some threads waiting for later ones."""
        uses = [(s, t) for s, t in self.reached(branches, frozenset(span)) if isinstance(s, (*WAITS, *SIGNALS))]
        via_others = span != self.block.everyone
        return any(
            waiters != others and (via_others or (isinstance(other, SIGNALS) and _channel(other) is _channel(wait)))
            for wait, waiters in uses
            if isinstance(wait, WAITS)
            for other, others in uses
        )

    def settle(self, body: Body, span: range) -> Body:
        """`body` as the threads of `span` run it together."""
        threads, apart = frozenset(span), self.side_by_side(body, span)

        def rule(stmt: Stmt) -> Body | None:
            if isinstance(stmt, ir.WarpRole):
                own = range(max(stmt.first, span.start), min(stmt.first + stmt.count, span.stop))
                return (
                    (replace(stmt, first=own.start, count=len(own), body=self.settle(stmt.body, own)),) if own else ()
                )
            if isinstance(stmt, OwnBarrier):
                return (ir.Barrier(loc=stmt.loc),)
            if stmt not in self.takers:
                return (stmt,) if isinstance(stmt, ir.Parallel) else None
            sides, jumps = self.sides(stmt, threads), visit.jumps_out([stmt])
            if stmt in apart and not jumps:
                return tuple(self.as_roles(sides, stmt))
            if not has_tiles([stmt]) or (not visit.bodies(stmt)[1] and sides and _only_issues(sides[0], span)):
                return (stmt,)
            try:
                return tuple(each for side in sides for each in self.helped(side, span))
            except Declined:  # lowering refuses a tile operation that stays where it is
                meetings = ir.Barrier(loc=stmt.loc), ir.Barrier(loc=stmt.loc)
                return (stmt,) if jumps else (meetings[0], *self.as_roles(sides, stmt), meetings[1])

        return visit.rewrite(body, rule)

    def helped(self, side: Side, span: range) -> Body:
        for stmt in self.joining.intersection(visit.walk(side.body)):
            raise CompileError(
                "branches on the thread's index can meet at a bare T.sync_threads() only if each is taken by whole "
                f"neighbouring warps; move it between two such sets of branches, or, {OWN_BARRIER}",
                stmt.loc,
            )
        return helped(side, span, self.kernel)

    def as_roles(self, sides: Iterable[Side], branch: Stmt) -> Iterator[Stmt]:
        """A role for each side. One that is not whole warps gets the warps around it, whose other threads help."""
        for side in sides:
            span, loc = self.block.warps_of(side.threads), branch.loc
            *lead, last = side.body
            body: Body = (ir.If(side.guard, side.body, loc=loc),)
            if len(span) == len(side.threads):
                body = self.settle(side.body, span)
            elif last in self.takers and all(isinstance(s, ir.Let) and visit.is_pure(s.value) for s in lead):
                yield from (*lead, *self.as_roles(self.sides(last, side.threads, side.guard), last))
                continue
            elif not has_tiles(side.body) and (runs := self.block.runs_of_warps(side.threads)):
                edges = [ir.WarpRole(run.start, len(run), (), loc=loc) for run in runs]
                yield from (*edges, *body, *map(replace, edges))
                continue
            elif _only_issues(side, span):
                body = (ir.If(ir.equal(self.block.number, span.start), side.body, loc=loc),)
            elif has_tiles(side.body):
                with suppress(Declined):
                    body = self.helped(side, span)
            yield ir.WarpRole(span.start, len(span), body, loc=loc)


def _channel(stmt: Stmt) -> object:
    """What joins a wait with the statements that end it."""
    return getattr(stmt, "mbarriers", type(stmt))


def _only_issues(side: Side, span: range) -> bool:
    """Whether the first thread alone takes it, to start TMA loads, which need no other."""
    others = visit.rewrite(side.body, lambda stmt: () if isinstance(stmt, ir.TmaLoad) else None)
    return side.threads == {span.start} and not has_tiles(others)
