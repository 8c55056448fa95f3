"""Give a kernel that prints or asserts a print buffer, through which the host learns of it.

A trap would cost the process its CUDA context, so a thread that fails an assertion ends alone, and the rest
of its block follow at their next barrier. That is unsafe beside mbarriers, TMA and wgmma, which would wait for
the thread for ever or write to a block that has gone: there it runs on.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.core.primitives import Trait
from pytile.ir import Body, Stmt, Var
from pytile.irtools import visit
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass


@lowering_pass(requires="picks", provides="assertion_places", on=ir.Assert)
def locate_assertions(body: Body, ctx: Context) -> Body:
    """Make each assertion name its thread and its block, as the user's code knows them."""

    def locate(stmt: Stmt) -> Iterable[Stmt] | None:
        return (replace(stmt, place=(ctx.thread, *ctx.kernel.blocks)),) if isinstance(stmt, ir.Assert) else None

    return visit.rewrite(body, locate)


def make_print_buffer(body: Body, ctx: Context) -> ir.PrintBuffer | None:
    entries = tuple(dict.fromkeys(stmt for stmt in visit.walk(body) if isinstance(stmt, (ir.Print, ir.Assert))))
    if not entries:
        return None
    ctx.remark(
        "call-waits", entries[0].loc, "the call waits for the launch, to show what it prints and check its assertions"
    )
    stops = ctx.kernel.cluster == 1 and not any(map(_is_waited_for, visit.walk(body)))
    return ir.PrintBuffer(Var("print_buffer", dtypes.uint64), entries, stops)


def _is_waited_for(stmt: Stmt) -> bool:
    return Trait.WAITED_FOR in stmt.traits or (isinstance(stmt, ir.Barrier) and stmt.named is not None)
