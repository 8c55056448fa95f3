"""Split host from device: what a kernel takes from outside becomes the arguments of its `Launch`.

    with Kernel(m) as bx:                    Launch(grid=m, arguments=[(y, y), (n_3, n * 3)]):
        y[bx + n * 3] = 0           ->           y[bx + n_3] = 0

Integer arithmetic on host values alone is done once, on the host. A grid that CUDA's y and z
cannot hold is laid out along x.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pytile import dtypes, ir, visit
from pytile.errors import CompileError
from pytile.ir import Body, Buffer, Expr, Var
from pytile.lower.context import Context
from pytile.lower.integers import choose_operators
from pytile.target import MAX_GRID_X, MAX_GRID_YZ, MAX_HOISTED, MAX_PARAMETER_BYTES, TENSOR_MAP_BYTES


def snapshot_host_scalars(kernel: ir.Kernel) -> tuple[Body, ir.Kernel]:
    """Bind, before the launch, the mutable host scalars that a kernel reads."""
    own = {stmt.buffer for stmt in visit.walk(kernel.body) if isinstance(stmt, ir.Allocate)}
    values: dict[Expr, Var] = {}
    for stmt in visit.walk(kernel.body):
        for buffer, indices, _, writes, _ in visit.own_accesses(stmt):
            if buffer.scope != "global" and buffer not in own:
                if writes or indices != ():
                    raise CompileError(f"`{buffer.name}` belongs to the host, and a kernel can only read it", stmt.loc)
                values.setdefault(ir.Load(buffer, ()), Var(buffer.name, buffer.dtype))
    if not values:
        return (), kernel
    body = visit.map_exprs(kernel.body, lambda expr: visit.transform(expr, lambda node: values.get(node, node)))
    return tuple(ir.Let(var, load, loc=kernel.loc) for load, var in values.items()), replace(kernel, body=body)


def make_launch(body: Body, name: str, program: ir.Program, ctx: Context) -> ir.Launch:
    blocks = Var("block_x"), Var("block_y"), Var("block_z")
    grid, indices = _grid(blocks, ctx)
    used = visit.variables(*(expr for stmt in visit.walk(body) for expr in visit.operands(stmt)))
    prologue: Body = tuple(
        ir.Let(var, ir.cast(i, var.dtype)) for var, i in zip(ctx.kernel.blocks, indices, strict=False) if var in used
    )
    on_device = {ctx.thread, *blocks, *(var for stmt in visit.walk(prologue + body) for var in visit.defined(stmt))}
    scalars: dict[Expr, Var] = {}

    def hoist(expr: Expr) -> Expr:
        if isinstance(expr, Var) and expr not in on_device:
            return scalars.setdefault(expr, expr)
        if (
            isinstance(expr, ir.Op)
            and (len(scalars) < MAX_HOISTED or expr in scalars)
            and _is_invariant(expr, on_device)
        ):
            if expr not in scalars:
                scalars[expr] = Var("_".join(dict.fromkeys(_words(expr)))[:32], expr.dtype)
                ctx.facts.declare(scalars[expr], *ctx.facts.bounds(expr))
            return scalars[expr]
        return visit.with_children(expr, [hoist(child) for child in visit.children(expr)])

    prologue, body = visit.map_exprs(prologue, hoist), visit.map_exprs(body, hoist)
    body = choose_operators(body, ctx.facts)  # first, while the block indices have the ranges of the grid
    body = choose_operators(prologue, ctx.facts) + body

    accesses = [access for access in visit.accesses(body) if access.buffer.scope == "global"]
    tensors = {ctx.origins[access.buffer]: access.buffer for access in accesses}
    written = [ctx.origins[access.buffer] for access in accesses if access.writes]
    restrict = frozenset(flat for tensor, flat in tensors.items() if not any(ctx.may_alias(tensor, w) for w in written))
    arguments = [ir.Argument(flat, tensor) for tensor, flat in tensors.items()]
    operands = visit.nodes(*(expr for stmt in visit.walk(body) for expr in visit.operands(stmt)))
    arguments += [ir.Argument(node, node.tensor) for node in dict.fromkeys(operands) if isinstance(node, ir.TensorMap)]
    arguments += [ir.Argument(var, value) for value, var in scalars.items()]
    rank: dict[object, int] = {param: n for n, param in enumerate(dict.fromkeys((*program.params, *program.tensors)))}
    arguments.sort(key=lambda argument: rank.get(argument.value, len(rank)))
    arguments.sort(key=lambda argument: not isinstance(argument[0], ir.TensorMap))  # or each would need padding
    _check_size(arguments, ctx)
    function = ir.Function(
        name, ctx.threads, ctx.thread, blocks, ctx.shared_bytes, body, restrict, ctx.min_blocks, ctx.kernel.cluster
    )
    return ir.Launch(function, grid, tuple(arguments), loc=ctx.kernel.loc)


def _is_invariant(expr: Expr, on_device: set[Var]) -> bool:
    return expr.dtype.is_integer and not any(
        node.dtype.is_float or not isinstance(node, (Var, ir.Const, ir.Op)) or node in on_device
        for node in visit.nodes(expr)
    )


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


def _grid(blocks: tuple[Var, ...], ctx: Context) -> tuple[tuple[Expr, ...], list[Expr]]:
    """The grid to launch, and the user's block indices in terms of CUDA's."""
    kernel, facts = ctx.kernel, ctx.facts
    grid = (*kernel.grid, ir.ONE, ir.ONE)[:3]
    limits = [facts.bounds(extent) for extent in grid]
    if (
        limits[0][0] * limits[1][0] * limits[2][0] > MAX_GRID_X
        and min(limits)[0] > 0
        and max(limits[1:])[0] > MAX_GRID_YZ
    ):
        raise CompileError(
            f"a grid this shape holds at most {MAX_GRID_X:,} blocks; give each block more work", kernel.loc
        )
    # A block that runs has extents of at least 1, and at most CUDA's limit.
    x, y = (
        facts.simplify(ir.cast(ir.index_op("min", ir.index_op("max", e, 1), MAX_GRID_X), dtypes.int32))
        for e in grid[:2]
    )
    indices: list[Expr] = list(blocks)
    if max(limits[1][1], limits[2][1]) > MAX_GRID_YZ:
        total: Expr = ir.const(1, dtypes.int64)
        for extent in grid:
            total = ir.index_op("min", total * ir.index_op("min", ir.index_op("max", extent, 0), 2**31), 2**31)
        if kernel.cluster > 1:  # the launcher must still see, and refuse, an x that clusters do not divide
            is_whole = ir.equal(grid[0] % kernel.cluster, 0)
            total = ir.op("select", is_whole, total, ir.index_op("min", total, grid[0]))
        grid, number = (total, ir.ONE, ir.ONE), indices[0]
        indices = [number % x, number // x % y if len(kernel.grid) > 2 else number // x, number // x // y]
    for block, extent in zip(blocks, grid, strict=True):
        facts.declare(block, 0, min(facts.bounds(extent)[1], MAX_GRID_X) - 1)
    if kernel.panel > 1 and len(kernel.grid) > 1 and kernel.cluster == 1:
        # Neighbouring blocks walk across a panel and then along it, so that they share rows and columns in L2.
        number = ir.cast(
            indices[1], dtypes.int32 if limits[0][1] * limits[1][1] * kernel.panel < 2**31 else dtypes.int64
        )
        number = number * x + indices[0]
        length, across = (x, y) if kernel.panel_order == "row" else (y, x)
        size = ir.cast(length, number.dtype) * kernel.panel
        first, within = number // size * kernel.panel, number % size
        width = ir.index_op("min", across - first, kernel.panel)
        indices[:2] = [within // width, first + within % width][:: 1 if kernel.panel_order == "row" else -1]
    return grid, [facts.simplify(index) for index in indices]
