"""Make index arithmetic 64 bits wide, for tensors that 32 bits cannot address.

    c[bx * 1024 + i] = a[n - 1]        ->        the same with bx, i and n as int64

Block indices, loop variables and sizes change type, and so does what is computed from them.
Values that the user typed (parameters, elements, mutable scalars) keep theirs.
"""

from __future__ import annotations

from dataclasses import replace

from pytile import dtypes, ir, visit
from pytile.ir import Body, Buffer, Expr, Op, Stmt, Var


def widen(program: ir.Program, wide_variant: bool = True) -> ir.Program:
    if not wide_variant:
        return program
    wider: dict[Var, Var] = {}
    tensors: dict[Buffer, Buffer] = {}

    def wide(var: Var) -> Var:
        return wider.setdefault(var, Var(var.name, dtypes.int64))

    def retype(expr: Expr) -> Expr:
        if isinstance(expr, Var):
            return wider.get(expr, expr)
        args = [retype(child) for child in visit.children(expr)]
        if isinstance(expr, ir.Load):
            return ir.Load(tensor(expr.buffer), tuple(args))
        if not isinstance(expr, Op) or [arg.dtype for arg in args] == [arg.dtype for arg in expr.args]:
            return visit.with_children(expr, args)
        if expr.name in ("cast", "reinterpret", "clz", "popcount"):  # these depend on the operand's width
            return ir.op(
                expr.name, args[0] if expr.name == "cast" else ir.cast(args[0], dtypes.int32), dtype=expr.dtype
            )
        return ir.op(expr.name, *(arg if arg.dtype is dtypes.bool_ else index(arg) for arg in args))

    def index(expr: Expr) -> Expr:
        return ir.cast(expr, dtypes.int64)

    def tensor(buffer: Buffer) -> Buffer:
        if buffer.scope == "global" and buffer not in tensors:
            shape, strides = tuple(map(retype, buffer.shape)), tuple(map(retype, buffer.strides))
            if buffer.strides == ir.dense_strides(buffer.shape):
                strides = ir.dense_strides(tuple(map(index, shape)))
            new = replace(buffer, shape=shape, strides=strides, base=buffer.base and tensor(buffer.base))
            tensors[buffer] = tensors[new] = new
        return tensors.get(buffer, buffer)

    def statement(old: Stmt) -> Stmt:
        new = visit.map_operands(old, retype)
        if isinstance(new, ir.Let) and new.value.dtype is not new.var.dtype:
            new = replace(new, var=wide(new.var))
        elif isinstance(new, ir.For):
            new = replace(visit.map_operands(new, index), var=wide(new.var))
        elif isinstance(new, ir.Parallel):
            new = replace(new, vars=tuple(map(wide, new.vars)))
        elif isinstance(new, ir.Kernel):
            new = replace(new, blocks=tuple(map(wide, new.blocks)))
        elif isinstance(new, ir.Allocate):
            new = replace(new, buffer=tensor(new.buffer))
        elif isinstance(new, (ir.Store, ir.Atomic)) and new.value is not None:
            new = replace(new, value=ir.cast(new.value, new.buffer.dtype))
        elif isinstance(new, ir.Fill):
            new = replace(new, value=ir.cast(new.value, new.dst.buffer.dtype))
        elif isinstance(new, ir.Call) and isinstance(old, ir.Call):
            new = replace(new, args=tuple(ir.cast(a, b.dtype) for a, b in zip(new.args, old.args, strict=True)))
        return visit.map_bodies(new, block)

    def block(body: Body) -> Body:
        return tuple(map(statement, body))

    sizes = tuple(map(wide, program.sizes))
    params = tuple(tensor(p) if isinstance(p, Buffer) else wider.get(p, p) for p in program.params)
    body = visit.redirect(block(program.body), lambda buffer, indices: (tensor(buffer), indices))
    return replace(program, params=params, sizes=sizes, body=body, results=tuple(map(tensor, program.results)))
