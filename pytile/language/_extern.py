"""The escape hatch: the user's own CUDA C, calls of its device functions, and inline PTX. See docs/extern.md."""

from __future__ import annotations

import linecache
import re
from collections.abc import Sequence
from typing import Any

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import CompileError, Loc
from pytile.frontend.buffers import Cell, View
from pytile.frontend.builder import current
from pytile.frontend.pointers import Pointer
from pytile.frontend.values import Value, any_dtype, as_tuple, as_value, describe, fresh, is_scalar, named
from pytile.frontend.vectors import Vector, regrouped
from pytile.language._addresses import access_ptr, as_pointer
from pytile.language._allocate import alloc_local

_NO_RESULT = (None, "", "handle", "void")
_OF_CUDAS_VECTORS = [each for each in dtypes.ALL if each.is_integer or each.bits > 8]
_FUNCTION = re.compile(r"(::)?[A-Za-z_]\w*(::[A-Za-z_]\w*)*(<[\w\s:,<>*+-]*>)?", re.ASCII)


def import_source(source: str | None = None) -> None:
    """Put CUDA C before the program's kernels, for `call_extern`. The same text goes in only once."""
    builder = current("T.import_source")
    if source is not None and not isinstance(source, str):
        raise CompileError(f"imported source must be a string of CUDA C, not {describe(source)}")
    if source and "\0" in source:
        raise CompileError("imported source cannot hold a null character")
    if source and source.strip() and all(source != known.text for known in builder.sources):
        builder.sources.append(ir.Source(source, _start(source, builder.loc, len(builder.sources)), builder.loc))


def _start(source: str, imported_at: Loc, number: int) -> Loc:
    """Where the text begins: in the Python file, if it stands there as it is."""
    text = "".join(linecache.getlines(imported_at.file))
    if source in text:
        return Loc(imported_at.file, text.count("\n", 0, text.index(source)) + 1)
    return Loc(f"<imported source {number + 1}>", 1)


def call_extern(*args: object, dtype: object = None) -> Any:
    """`T.call_extern(dtype, name, *operands)`: this thread, or this iteration of `T.Parallel`, calls a device function.

    The operands are scalars and pointers. `dtype` is the result's, or "handle" for none; it may be a keyword instead.
    For a vector dtype, the function is called for each lane.
    """
    return _call("T.call_extern", args, dtype, pure=False)


def call_pure_extern(*args: object, dtype: object = None) -> Any:
    """As `call_extern`, for a function without side effects, which the compiler may then repeat or leave out."""
    return _call("T.call_pure_extern", args, dtype, pure=True)


def _call(what: str, args: Sequence[object], dtype: object, pure: bool) -> Any:
    builder = current(what)
    builder.on_device(what).has_externs = True
    if dtype is None and len(args) > 1 and isinstance(args[1], str):
        dtype, *args = args
    elif dtype is None and args and (args[0] in _NO_RESULT or dtypes.lookup(args[0])):
        args = ()
    name, *operands = args or (None,)
    if not isinstance(name, str) or not _FUNCTION.fullmatch(name):
        raise CompileError(f"{what} takes a dtype, then the name of a C function; not {describe(name)}")
    kind = None if isinstance(dtype, (str, type(None))) and dtype in _NO_RESULT else any_dtype(dtype)
    if kind is not None and kind.lanes > 1:
        columns = zip(*(Vector.spread(operand, kind.lanes) for operand in (kind, name, *operands)), strict=True)
        return Vector(kind, [_call(what, column, None, pure) for column in columns])
    given = [_operand(operand, what) for operand in operands]
    if pure:
        _require_read_only(what, given)
    _emit(name, given, result := fresh("result", kind) if kind else None, pure)
    return result and Value(result, builder.block)


def asm(ptx: str, *operands: object, results: object = (), pure: bool = False) -> Any:
    """Inline PTX, which each thread or iteration runs once. `%0` and on are its `results`, and then its operands.

    `results` is a dtype, which gives one value, or a tuple of them. If it is `pure`, it may be repeated or left out.
    """
    builder = current("T.asm")
    builder.on_device("T.asm").has_externs = True
    if not isinstance(ptx, str) or "\0" in ptx:
        raise CompileError(f"T.asm takes a string of PTX, and then its operands; not {describe(ptx)}")
    wanted = list(map(any_dtype, as_tuple(results)))
    kinds, given = list(map(_word, wanted)), [_operand(_in_word(operand), "T.asm") for operand in operands]
    for number in map(int, re.findall(r"%(\d+)", ptx.replace("%%", ""))):
        if number >= len(kinds) + len(given):
            raise CompileError(f"this PTX uses %{number}, but has {len(kinds)} results and {len(given)} operands")
    if pure:
        _require_read_only("a pure T.asm", given)
    constraints = [f"={_register(kind)}" for kind in kinds]
    constraints += ["n" if type(thing) is int else _constraint(each) for thing, each in zip(operands, given)]
    if len(kinds) < 2:
        result = fresh("result", kinds[0]) if kinds else None
        _emit(ptx, given, result, pure, tuple(constraints))
        values = [Value(result, builder.block)] if result else []
    else:
        held = [alloc_local(1, kind) for kind in kinds]
        _emit(ptx, [*(access_ptr(each, "w") for each in held), *given], None, False, tuple(constraints))
        values = [named(each[0], "result") for each in held]
    made = [Vector(to, regrouped([each], to.element)) if to.lanes > 1 else each for each, to in zip(values, wanted)]
    return (tuple(made) or None) if isinstance(results, (tuple, list)) else made[0]


def _word(dtype: DType) -> DType:
    """The type of the register that holds a value. A vector's first lane is in its lowest bits."""
    if dtype.lanes == 1:
        return dtype
    if not (word := dtypes.lookup(f"uint{dtype.lanes * dtype.bits}")) or dtype.element is dtypes.bool_:
        raise CompileError(f"no register holds a {dtype}; give each of its lanes, and put them in braces in the PTX")
    return word


def _in_word(operand: object) -> object:
    return regrouped(operand.lanes, _word(operand.dtype))[0] if isinstance(operand, Vector) else operand


def _register(dtype: DType) -> str:
    """The constraint for a value. PTX has no registers of 8 bits."""
    if dtype.is_float and dtype.bits >= 32:
        return "f" if dtype.bits == 32 else "d"
    return "r" if dtype is dtypes.bool_ else {1: "h", 2: "h", 4: "r", 8: "l"}[dtype.bytes]


def _constraint(operand: Pointer | Value) -> str:
    if isinstance(operand, Pointer):
        return "r" if operand.view.buffer.scope == "shared" else "l"
    return _register(operand.dtype)


def _require_read_only(what: str, operands: Sequence[Pointer | Value]) -> None:
    if any(isinstance(each, Pointer) and each.mode != "read" for each in operands):
        raise CompileError(f'{what} cannot write through a pointer; use T.access_ptr(..., "r"), or the impure form')


def _emit(
    function: str,
    operands: Sequence[Pointer | Value],
    result: ir.Var | None,
    pure: bool,
    constraints: tuple[str, ...] | None = None,
) -> None:
    # A variable has no address, so an array of one element stands in for it.
    variables = [each for each in operands if isinstance(each, Pointer) and isinstance(each.view, Cell)]
    cells: dict[View, Any] = {each.view: alloc_local(1, each.view.dtype) for each in variables}
    for cell, array in cells.items():
        array[0] = cell[()]

    def address(pointer: Pointer) -> ir.Expr:
        view = pointer.view
        if view in cells:
            return ir.Address(cells[view].buffer, (ir.ZERO,), pointer.mode)
        view.touch()
        return ir.Address(view.buffer, view.address(pointer.point), pointer.mode)

    exprs = tuple(address(each) if isinstance(each, Pointer) else each.use() for each in operands)
    types = tuple(each.dtype if isinstance(each, _Whole) else expr.dtype for each, expr in zip(operands, exprs))
    current().emit(ir.Extern, "extern", exprs, result, types, function=function, pure=pure, constraints=constraints)
    for cell, array in cells.items():
        if any(each.view is cell and each.mode != "read" for each in variables):
            cell[()] = array[0]


class _Whole(Pointer):
    """A vector that is passed by value, from a local array of its lanes."""

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        return self.view.dtype.with_lanes(self.view.buffer.size)


def _operand(thing: object, what: str) -> Pointer | Value:
    if isinstance(thing, Vector):
        dtype = thing.dtype
        if dtype.lanes > (2 if dtype.is_narrow_float else 4) or dtype.element not in _OF_CUDAS_VECTORS:
            raise CompileError(f"CUDA C has no type for a {dtype}; pass its lanes, or T.reinterpret it as words")
        lanes = alloc_local(dtype.lanes, dtype.element)
        for number, lane in enumerate(thing.lanes):
            lanes[number] = lane
        return _Whole(lanes, access_ptr(lanes).point, "read")
    if isinstance(thing := as_pointer(thing), Pointer):
        return thing
    if not is_scalar(thing):
        raise CompileError(f"{what} takes scalars, and pointers from T.access_ptr; not {describe(thing)}")
    return as_value(thing)
