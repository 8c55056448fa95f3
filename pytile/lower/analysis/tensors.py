"""Which tensors stay as they are during a launch."""

from __future__ import annotations

from pytile import ir
from pytile.core.primitives import Trait
from pytile.ir import Body, Buffer, Expr
from pytile.irtools import visit
from pytile.lower.context import Context


def unchanging(body: Body, ctx: Context) -> set[Buffer]:
    """The tensors that nothing writes during the launch, as far as the program lets on.

    An atomic load says that someone else may be writing. If it acquires, it speaks for whatever else they wrote.
    The user's own code may write through any address that it is given as a number.
    """
    written = visit.written(body)
    for stmt in visit.walk(body):
        if Trait.GRID_WAIT in stmt.traits:  # a load through the read-only cache could move above it
            return set()
        if stmt.orders and not (isinstance(stmt, ir.Atomic) and stmt.buffer in written):
            return set()
        if isinstance(stmt, ir.Extern) and not stmt.pure and any(map(_may_be_address, stmt.args)):
            return set()
    accesses = [access for access in visit.accesses(body) if access.buffer.scope == "global"]
    changing = {ctx.origins.get(access.buffer, access.buffer) for access in accesses if access.writes or access.atomic}
    changing.update(ctx.kernel.hints.unrestricted)
    tensors = {ctx.origins.get(access.buffer, access.buffer) for access in accesses}
    return {tensor for tensor in tensors if not any(ctx.may_alias(tensor, other) for other in changing)}


def may_signal(body: Body, tensor: Buffer) -> bool:
    """Whether the user's own code may fence, and it or an atomic then write a flag outside a tensor."""
    calls = [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Extern) and not stmt.pure]
    atomics = (stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Atomic) and stmt.buffer is not tensor)
    writes = any(access.writes and access.buffer.scope == "global" for access in visit.accesses([*calls, *atomics]))
    return bool(calls) and (writes or any(_may_be_address(arg) for call in calls for arg in call.args))


def _may_be_address(operand: Expr) -> bool:
    return operand.dtype.is_integer and operand.dtype.bits == 64 and not isinstance(operand, (ir.Address, ir.Const))


def is_readable(buffer: Buffer, ctx: Context) -> bool:
    """Whether any element of a tensor may be read at any time, though the program would not: no write can race."""
    if buffer.scope != "global" or buffer.is_indirect:
        return False
    return any(tensor.storage is buffer.storage for tensor in unchanging(ctx.kernel.body, ctx))
