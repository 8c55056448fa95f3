"""An operator's results without their data. T.dynamic sizes stay symbolic, and so do those that `Shapes` allows."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from pytile import ir
from pytile.errors import ArgumentError
from pytile.frontend.buffers import shape_text
from pytile.irtools import visit
from pytile.runtime.library import dense_strides, dtype_of
from pytile.torch._kernels import Arguments, Kernel
from pytile.torch._schema import Schema, spec_of
from pytile.torch._symbolic import Shapes

_SYMBOLIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod")},
    "cast": lambda value: value,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def results(kernel: Kernel, schema: Schema, shapes: Shapes, arguments: Arguments) -> Any:
    specs = {name: spec_of(value, name) for name, value in arguments.items()}
    for name in schema.dense:
        specs[name] = specs[name] and specs[name]._replace(strides=dense_strides(specs[name].shape))
    program = kernel.trace(specs)
    schema.check(program)
    program = shapes.program(arguments, specs, program)
    known = {param: arguments[param.name] for param in program.params if isinstance(param, ir.Var)}
    tensors = {each: arguments[each.name] for each in program.params if isinstance(each, ir.Buffer)}
    given = {buffer: tensor for buffer, tensor in tensors.items() if tensor is not None}
    for buffer, tensor in given.items():
        if not buffer.dtype.is_held_by(dtype_of(tensor.dtype, buffer.name)) or tensor.dim() != len(buffer.shape):
            raise _mismatch(buffer, tensor)
        for size, value in zip(buffer.shape + buffer.strides, (*tensor.shape, *tensor.stride())):
            if isinstance(size, ir.Var):
                known.setdefault(size, value)
    for buffer, tensor in given.items():
        for declared, extent in zip(buffer.shape, tensor.shape):
            if (agrees := _evaluate(declared, known) == extent) is False:
                raise _mismatch(buffer, tensor)
            torch._check(agrees)
    like = next(iter(given.values()))
    extents = [[_evaluate(extent, known) for extent in result.shape] for result in program.results]
    return schema.pack(
        [like.new_empty(shape, dtype=each.dtype.as_torch()) for each, shape in zip(program.results, extents)]
    )


def _mismatch(buffer: ir.Buffer, tensor: Any) -> ArgumentError:
    wanted = f"dtype {buffer.dtype.numpy} and shape {shape_text(buffer.shape)}"
    return ArgumentError(f"`{buffer.name}` must have {wanted}, not {tensor.dtype} and {tuple(tensor.shape)}")


def _evaluate(expr: ir.Expr, known: dict[ir.Var, Any]) -> Any:
    """An integer expression's value. Where torch has no symbolic operator for it, its sizes become constants."""
    match expr:
        case ir.Var():
            return known[expr]
        case ir.Op("add", (ir.Op("floordiv", pair), ir.Op("cast", (ir.Op("ne", (ir.Op("mod", same), zero)),)))) if (
            pair == same and ir.static(zero) == 0
        ):  # T.ceildiv
            a, b = (_evaluate(each, known) for each in pair)
            return (a + b - 1) // b if b > 0 else -(-a // b)
        case ir.Op(name, args) if all(each.dtype.is_integer and each.dtype.bits >= 32 for each in (expr, *args)):
            if name in _SYMBOLIC:
                return _SYMBOLIC[name](*(_evaluate(each, known) for each in args))
    values = {var: (float if var.dtype.is_float else int)(known[var]) for var in visit.variables(expr)}
    return ir.static(visit.substitute(expr, {var: ir.const(value, var.dtype) for var, value in values.items()}))
