"""The program for a call whose scalars JAX is tracing. They are on the device, so each launch loads them.

    def main(x, s: float32):             def main(x, s: tensor):
        t = s * 2                  ->        with Kernel:
        with Kernel: x[i] = t                    s = s[]; t = s * 2; x[i] = t

The host never learns their values, so nothing else that it does may depend on one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.core.primitives import Trait
from pytile.errors import ArgumentError, Loc
from pytile.irtools import visit
from pytile.runtime.traced import TRACED

Loaded = tuple[tuple[ir.Var, DType], ...]


def given_tracers(program: ir.Program, args: Sequence[Any]) -> Loaded:
    """Those parameters, each with the dtype of its argument."""
    found = []
    for param, arg in zip(program.params, args):
        if isinstance(param, ir.Var) and param.name not in program.pointers and TRACED.owns(arg):
            array, wanted = TRACED.describe(arg, param.name), param.dtype
            if array.shape:
                raise ArgumentError(f"`{param.name}` is a scalar of type {wanted}, not an array of shape {array.shape}")
            if not _converts(array.dtype, wanted, getattr(arg, "weak_type", False)):
                raise ArgumentError(
                    f"`{param.name}` has type {wanted}, which may not hold the {array.dtype} that JAX is tracing; "
                    "convert it with astype"
                )
            found.append((param, array.dtype))
    return tuple(found)


def _converts(given: DType, wanted: DType, is_weak: bool) -> bool:
    """Floats are rounded, as Python's are. An integer that was Python's takes the wanted dtype, as it does in JAX."""
    if wanted.is_float or given is dtypes.bool_:
        return True
    fits = not given.is_float and wanted.min <= given.min and given.max <= wanted.max
    return fits or (is_weak and given.is_integer and wanted.is_integer)


def loading(program: ir.Program, loaded: Loaded) -> ir.Program:
    tensors: dict[Any, ir.Buffer] = {var: ir.Buffer(var.name, dtype, (), "global") for var, dtype in loaded}
    # What each of the host's unknown values is, and the parameter that makes it unknown.
    values = {var: (ir.cast(ir.Load(tensor, ()), var.dtype), var.name) for var, tensor in tensors.items()}

    def refuse(exprs: Sequence[ir.Expr], loc: Loc | None) -> None:
        for name in sorted(values[var][1] for var in visit.variables(*exprs) if var in values):
            raise ArgumentError(
                f"JAX is tracing `{name}`, but the host needs its value here, before the launch; "
                "pass a Python number, or name it in jax.jit's static_argnames",
                loc,
            )

    def on_host(body: ir.Body) -> ir.Body:
        kept: list[ir.Stmt] = []
        for stmt in body:
            sources = [values[var][1] for var in visit.variables(*visit.operands(stmt)) if var in values]
            if sources and isinstance(stmt, ir.Let) and visit.is_pure(stmt.value):
                values[stmt.var] = stmt.value, min(sources)
                continue
            refuse(visit.operands(stmt), stmt.loc)
            for buffer in (access.buffer for access in visit.accesses([stmt])):
                refuse(buffer.shape + buffer.strides, stmt.loc)
            if isinstance(stmt, ir.Allocate):
                refuse(stmt.buffer.shape, stmt.loc)
            kept.append(in_kernel(stmt) if isinstance(stmt, ir.Kernel) else visit.map_bodies(stmt, on_host))
        return tuple(kept)

    def in_kernel(kernel: ir.Kernel) -> ir.Kernel:
        needed = visit.variables(*visit.expressions(kernel.body))
        for var, (value, _) in reversed(values.items()):
            needed |= visit.variables(value) if var in needed else set()
        own: dict[Any, ir.Expr] = {var: ir.Var(var.name, var.dtype) for var in values if var in needed}
        lets = [ir.Let(new, visit.substitute(values[var][0], own), loc=kernel.loc) for var, new in own.items()]  # type: ignore[arg-type]
        waits = [replace(call) for call in visit.calls(kernel.body, Trait.GRID_WAIT)[:1] if lets]  # for their writer
        return replace(kernel, body=(*waits, *lets, *visit.substitute_in(kernel.body, own)))

    for tensor in program.tensors:
        refuse(tensor.shape + tensor.strides, program.loc)
    refuse(program.sizes, program.loc)
    return replace(
        program, params=tuple(tensors.get(each, each) for each in program.params), body=on_host(program.body)
    )
