"""Find the tensors that roles write in separate places, so that each role may treat its share as its own.

    role 0: y[128 * i : 128 * i + 64] = s            role 1: y[128 * j + 64 : 128 * j + 128] = t

Nothing orders one role's TMA stores against another's writes. Here nothing has to.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from pytile import ir
from pytile.ir import Body, Region
from pytile.irtools import visit
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass


@lowering_pass(requires="indices", provides="shares", on=ir.WarpRole)
def find_shares(body: Body, ctx: Context) -> Body:
    copies = {
        stmt: role
        for role in ctx.roles
        for stmt in visit.walk(role.body)
        if isinstance(stmt, ir.Copy) and stmt.dst.buffer.scope == "global"
    }
    others = visit.written(visit.rewrite(body, lambda stmt: () if stmt in copies else None))
    shared_out = {copy.dst.buffer.storage for copy in copies} - others
    for first, second in itertools.combinations(copies, 2):
        storage, is_same_role = first.dst.buffer.storage, copies[first] is copies[second]
        if storage is second.dst.buffer.storage and not (is_same_role or _never_meet(first.dst, second.dst, ctx)):
            shared_out.discard(storage)
    return tuple(replace(s, foreign=s.foreign - shared_out) if isinstance(s, ir.WarpRole) else s for s in body)


def _never_meet(a: Region, b: Region, ctx: Context) -> bool:
    """Whether, on some axis, the two cover different parts of a period by which all their variables move them."""
    if a.buffer is not b.buffer:
        return False
    for axis, starts in enumerate(zip(a.origin, b.origin, strict=True)):
        first, second = map(ctx.facts.linear, starts)
        period = math.gcd(2**32, *first.terms.values(), *second.terms.values())  # indices wrap
        gap = (second.constant - first.constant) % period
        if _length(a, axis) <= gap <= period - _length(b, axis):
            return True
    return False


def _length(region: Region, axis: int) -> float:
    span = next((span for span in region.spans if span.axis == axis), None)
    return 1 if span is None else (span.step == 1 and ir.static(span.extent)) or math.inf
