"""The escape hatch: the user's own CUDA C, and calls of its device functions. docs/extern.md is the manual."""

from __future__ import annotations

import linecache
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.errors import CompileError, Loc
from pytile.frontend.buffers import Array, Cell, Element, Memory, View
from pytile.frontend.builder import current
from pytile.frontend.values import Value, as_dtype, as_index, as_tuple, as_value, describe, fresh, is_scalar, static_int
from pytile.language import _regions as regions
from pytile.language._allocate import alloc_local
from pytile.language._arguments import choice

Mode = Literal["read", "write", "update"]
_MODES: dict[str, Mode] = {"r": "read", "w": "write", "rw": "update"}
_NO_RESULT = (None, "", "handle", "void")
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


class Pointer(NamedTuple):
    """What `T.access_ptr` gives."""

    view: View
    point: Sequence[Value]
    mode: Mode

    def __repr__(self) -> str:
        return f"<pointer into {self.view.buffer.name}>"


def access_ptr(
    base: object,
    access_type: str | int = "r",
    *extents: object,
    offset: object = 0,
    extent: object = None,
    ignore_last_ndim: int = 0,
) -> Any:
    """A pointer to an element, or to the first of a buffer or a slice, for `call_extern`.

    The function may read through it ("r"), write ("w") or both ("rw"), anywhere in the buffer, so the extents are
    not needed. `offset` moves it along the last axis, and `ignore_last_ndim` to index 0 on that many last axes.
    """
    if type(access_type) is int and 1 <= access_type <= len(_MODES):
        access_type = list(_MODES)[access_type - 1]
    mode, place = choice(access_type, "access_type", _MODES), regions.tile_operand(base, "what a pointer points at")
    for each in (*(e for given in extents for e in as_tuple(given)), *([] if extent is None else [extent])):
        as_index(each, "an extent of T.access_ptr")
    view = place.view if isinstance(place, Element) else place
    if view.buffer.scope == "fragment":
        raise CompileError(
            f"the fragment `{view.buffer.name}` is spread over the threads' registers, so it has no address; "
            "pass an element's value, or copy what this thread needs to a T.alloc_local"
        )
    point = list(place.point) if isinstance(place, Element) else [as_index(0, "an index")] * view.ndim
    ignored = min(static_int(ignore_last_ndim, "ignore_last_ndim", least=0), view.ndim)
    point[view.ndim - ignored :] = [as_index(0, "an index")] * ignored
    if ir.static(as_index(offset, "offset").expr) != 0:
        if not point:
            raise CompileError(f"`{view.buffer.name}` is one scalar, so a pointer to it takes no offset")
        point[-1] = point[-1] + as_index(offset, "offset")
    return Pointer(view, point, mode)


def address_of(element: object) -> Any:
    """`access_ptr(element, "rw")`."""
    return access_ptr(element, "rw")


def call_extern(*args: object, dtype: object = None) -> Any:
    """`T.call_extern(dtype, name, *operands)`: this thread, or this iteration of `T.Parallel`, calls a device function.

    The operands are scalars and pointers. `dtype` is the result's, or "handle" for none; it may be a keyword instead.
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
    result = None if isinstance(dtype, (str, type(None))) and dtype in _NO_RESULT else fresh("result", as_dtype(dtype))
    given = [_operand(operand, what) for operand in operands]
    pointers = [each for each in given if isinstance(each, Pointer)]
    if pure and any(pointer.mode != "read" for pointer in pointers):
        raise CompileError(f'{what} cannot write through a pointer; use T.access_ptr(..., "r"), or T.call_extern')

    # A variable has no address, so an array of one element stands in for it.
    cells: dict[View, Any] = {view: alloc_local(1, view.dtype) for view, _, _ in pointers if isinstance(view, Cell)}
    for cell, array in cells.items():
        array[0] = cell[()]

    def address(pointer: Pointer) -> ir.Expr:
        view, point, mode = pointer
        if view in cells:
            return ir.Address(cells[view].buffer, (ir.ZERO,), mode)
        view.touch()
        return ir.Address(view.buffer, view.address(point), mode)

    exprs = tuple(address(each) if isinstance(each, Pointer) else each.use() for each in given)
    types = tuple(expr.dtype for expr in exprs)
    builder.emit(ir.Extern, "extern", exprs, result, types, function=name, pure=pure)
    for cell, array in cells.items():
        if any(pointer.view is cell and pointer.mode != "read" for pointer in pointers):
            cell[()] = array[0]
    return None if result is None else Value(result, builder.block)


def _operand(thing: object, what: str) -> Pointer | Value:
    if isinstance(thing, Memory):
        return address_of(Array(thing.buffer, current().root))
    if isinstance(thing, Pointer):
        return thing
    if not is_scalar(thing):
        raise CompileError(f"{what} takes scalars, and pointers from T.access_ptr; not {describe(thing)}")
    return as_value(thing)
