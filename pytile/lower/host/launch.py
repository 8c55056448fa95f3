"""Split host from device: what a kernel takes from outside becomes the arguments of its `Launch`.

    with Kernel(m) as bx:                    Launch(grid=m, arguments=[(y, y), (n_3, n * 3)]):
        y[bx + n * 3] = 0           ->           y[bx + n_3] = 0

Integer arithmetic on host values alone is done once, on the host.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pytile import ir
from pytile.errors import CompileError
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.lower.analysis.tensors import unchanging
from pytile.lower.context import Context
from pytile.lower.host.print_buffer import make_print_buffer
from pytile.lower.passes import lowering_pass
from pytile.target import MAX_HOISTED, MAX_PARAMETER_BYTES, TENSOR_MAP_BYTES

_LARGEST = 24  # nodes of a value that takes the place of its name


def snapshot_host_scalars(kernel: ir.Kernel) -> tuple[Body, ir.Kernel]:
    """Bind, before the launch, the mutable host scalars that a kernel reads."""
    own = {stmt.buffer for stmt in visit.walk(kernel.body) if isinstance(stmt, (ir.Allocate, ir.MBarrierInit))}
    values: dict[Expr, Var] = {}
    for stmt in visit.walk(kernel.body):
        for buffer, indices, _, writes, _ in visit.own_accesses(stmt):
            if buffer.scope != "global" and buffer not in own:
                if writes or indices != ():
                    raise CompileError(f"`{buffer.name}` belongs to the host, and a kernel can only read it", stmt.loc)
                values.setdefault(ir.Load(buffer, ()), Var(buffer.name, buffer.dtype))
    if not values:
        return (), kernel
    body = visit.map_exprs(kernel.body, lambda expr: visit.map_elements(expr, lambda load: values.get(load, load)))
    return tuple(ir.Let(var, load, loc=kernel.loc) for load, var in values.items()), replace(kernel, body=body)


@lowering_pass(requires="grid", provides="scalars")
def pass_host_values(body: Body, ctx: Context) -> Body:
    on_device, scalars = {ctx.thread, *ctx.block_ids, *visit.definitions(body)}, ctx.scalars

    def hoist(expr: Expr) -> Expr:
        if expr.variables <= on_device:
            return expr
        if isinstance(expr, Var):
            return scalars.setdefault(expr, expr)
        if (len(scalars) < MAX_HOISTED or expr in scalars) and _is_invariant(expr, on_device):
            if expr not in scalars:
                scalars[expr] = Var("_".join(dict.fromkeys(_words(expr)))[:32], expr.dtype)
                ctx.facts.declare(scalars[expr], *ctx.facts.bounds(expr))
            return scalars[expr]
        return visit.map_children(expr, hoist)

    return visit.map_exprs(_without_host_bindings(body, on_device, {}), hoist)


def _without_host_bindings(body: Body, on_device: set[Var], values: dict[Var, Expr]) -> Iterator[Stmt]:
    """A name for a host value would hide that what follows from it is one too. `values` are those of the names."""
    values = dict(values)
    for stmt in body:
        if values:
            stmt = visit.map_operands(stmt, lambda expr: visit.substitute(expr, values))
            for var in visit.defined(stmt):  # which a copy of the statement may have bound
                values.pop(var, None)
        if type(stmt) is ir.Let and _is_invariant(stmt.value, on_device) and len(visit.nodes(stmt.value)) <= _LARGEST:
            values[stmt.var] = stmt.value
        else:
            yield visit.map_bodies(stmt, _without_host_bindings, on_device, values)


def make_launch(body: Body, name: str, program: ir.Program, ctx: Context) -> ir.Launch:
    maps = [each for each in visit.expressions(body) if isinstance(each, ir.TensorMap)]
    accesses = [access for access in visit.accesses(body) if access.buffer.scope == "global"]
    tensors = {ctx.origins[access.buffer]: access.buffer for access in accesses if not access.buffer.is_indirect}
    restrict = frozenset(tensors[tensor] for tensor in unchanging(body, ctx) & tensors.keys())
    arguments = [ir.Argument(flat, tensor) for tensor, flat in tensors.items()]
    arguments += [ir.Argument(each, each.tensor) for each in dict.fromkeys(maps)]
    arguments += [ir.Argument(var, value) for value, var in (ctx.scalars | ctx.inverses).items()]
    rank: dict[object, int] = {param: n for n, param in enumerate(dict.fromkeys((*program.params, *program.tensors)))}
    arguments.sort(key=lambda argument: rank.get(argument.value, len(rank)))
    arguments.sort(key=lambda argument: not isinstance(argument[0], ir.TensorMap))  # or each would need padding
    if print_buffer := make_print_buffer(body, ctx):
        arguments.append(ir.Argument(print_buffer.var, ir.const(0, print_buffer.var.dtype)))
    _check_size(arguments, ctx)
    function = ir.Function(
        name,
        ctx.threads,
        ctx.thread,
        tuple(ctx.block_ids),
        ctx.shared_bytes,
        body,
        restrict,
        ctx.min_blocks_per_sm,
        ctx.kernel.cluster,
        print_buffer,
        ctx.kernel.cluster_yz,
        cooperative=ctx.kernel.cooperative,
    )
    return ir.Launch(function, tuple(ctx.grid), tuple(arguments), loc=ctx.kernel.loc)


def _is_invariant(expr: Expr, on_device: set[Var]) -> bool:
    if not isinstance(expr, (ir.Op, Var)) or expr.loaded or not on_device.isdisjoint(expr.variables):
        return False
    return expr.dtype.is_integer and not any(node.dtype.is_float for node in visit.nodes(expr))


def _words(expr: Expr) -> Iterator[str]:
    """A name for a hoisted value, such as n_floordiv_4."""
    if isinstance(expr, ir.Op):
        yield from _words(expr.args[0])
        yield expr.name
        for arg in expr.args[1:]:
            yield from _words(arg)
    else:
        yield expr.name if isinstance(expr, Var) else str(abs(ir.static(expr) or 0))


def _check_size(arguments: list[ir.Argument], ctx: Context) -> None:
    size = 0
    for parameter, _ in arguments:
        width = {Buffer: 8, ir.TensorMap: TENSOR_MAP_BYTES}.get(type(parameter), parameter.dtype.bytes)
        size += -size % min(width, 64) + width
    if size > MAX_PARAMETER_BYTES:
        raise CompileError(
            f"the kernel's {len(arguments)} parameters take {size:,} bytes, and the limit is {MAX_PARAMETER_BYTES:,}; "
            "pass fewer tensors and scalars",
            ctx.kernel.loc,
        )
