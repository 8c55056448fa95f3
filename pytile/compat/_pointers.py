"""TileLang's and TVM's spellings of pointers, and of the tensors that are made from them."""

from __future__ import annotations

import math
from typing import Any

import pytile.language as T
from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.buffers import Array, Memory, View
from pytile.frontend.builder import current
from pytile.frontend.parameters import AnyPointer, Handle, TensorType
from pytile.frontend.pointers import Pointer
from pytile.frontend.sizes import in_sizes
from pytile.frontend.values import as_index, as_tuple, as_value, describe, is_scalar
from pytile.language import _addresses as addresses

# fmt: off
__all__ = [
    "Ptr", "__ldg", "address_of", "buffer", "decl_buffer", "handle", "handle_add_byte_offset", "isnullptr",
    "make_tensor", "make_tensor_from_addr", "match_buffer", "ptr", "reinterpret", "tvm_access_ptr", "type_annotation",
]
# fmt: on


class _PointerType(str, AnyPointer):
    """As a dtype, it is int64. As a parameter's annotation, it takes an array or an address."""

    def __call__(self, dtype: object = None, storage_scope: str = "global", *, is_size_var: bool = False) -> Any:
        """The same annotation; or, with no argument, what stands for the array in a call of `compile`."""
        return None if dtype is None else self

    def __repr__(self) -> str:
        return "T.ptr"


ptr = handle = Ptr = _PointerType(addresses.ptr)


def address_of(obj: object, span: object = None) -> Any:
    return T.address_of(obj)


def make_tensor(
    ptr: object,
    shape: object,
    dtype: object = T.float32,
    strides: object = None,
    *,
    alignment: int | None = None,
    restrict: bool = False,
) -> Any:
    """The first tensor of a `T.ptr` parameter is its type, which calls check, if the host knows its shape."""
    parameters = current("T.make_tensor").parameters
    if isinstance(ptr, Handle) and ptr.name not in parameters.declared:
        sizes = (*as_tuple(shape), *(() if strides is None else as_tuple(strides)))
        if all(in_sizes(as_index(size, "a tensor's extent").use()) is not None for size in sizes):
            return parameters.tensor(ptr.name, TensorType.of(shape, T.dtype(dtype), strides))
    return addresses.make_tensor(ptr, shape, dtype, strides, alignment=alignment, restrict=restrict)


def make_tensor_from_addr(
    addr: object, shape: object, dtype: object = T.float32, strides: object = None, storage_scope: str = "global"
) -> Any:
    if storage_scope != "global" and not isinstance(addr, (Pointer, Memory)):
        raise CompileError(f"a number can address global memory alone; give a pointer into the {storage_scope} buffer")
    return addresses.make_tensor(addr, shape, dtype, strides)


def match_buffer(
    param: object,
    shape: object = None,
    dtype: object = T.float32,
    data: object = None,
    strides: object = None,
    elem_offset: object = None,
    scope: str = "global",
    align: int = -1,
    offset_factor: int = 0,
    buffer_type: str = "default",
    axis_separators: object = None,
) -> Any:
    """`make_tensor`, or a name for a slice. `align` and `offset_factor` are promises, which a call has no need of."""
    if isinstance(param, View) and (shape is None or len(as_tuple(shape)) == param.ndim):
        return param if shape is None else param[tuple(slice(0, extent) for extent in as_tuple(shape))]
    if data is not None or scope != "global" or buffer_type != "default" or axis_separators:
        raise CompileError(
            "T.match_buffer gives a parameter a shape, a dtype and strides; "
            "leave out data, scope, buffer_type and axis_separators, and use T.view for another look at a tensor"
        )
    if elem_offset is not None and ir.static(as_index(elem_offset, "elem_offset").expr) != 0:
        raise CompileError("a tensor starts at its argument's first element, so it has no elem_offset; pass a slice")
    return make_tensor(param, shape, dtype, strides or None)


def decl_buffer(
    shape: object,
    dtype: object = T.float32,
    data: object = None,
    strides: object = None,
    elem_offset: object = None,
    scope: str = "global",
    align: int = 0,
    offset_factor: int = 0,
    buffer_type: str = "",
    axis_separators: object = None,
) -> Any:
    """A new buffer, or one in the memory of `data`."""
    if axis_separators or buffer_type not in ("", "default"):
        raise CompileError(
            "a buffer has one flat memory and its own strides; leave out buffer_type and axis_separators"
        )
    if data is not None:
        return make_tensor(_moved(data, elem_offset, T.dtype(dtype).bytes), shape, dtype, strides or None)
    if strides or elem_offset is not None:
        raise CompileError("the compiler lays out a new buffer; strides and elem_offset need `data`")
    return T.alloc_buffer(shape, dtype, scope=scope)


def buffer(shape: object, dtype: object = T.float32, data: object = None, strides: object = None, **more: Any) -> Any:
    """A parameter's type, or `decl_buffer`."""
    if data is None and not more:
        return T.Buffer(shape, dtype, strides=strides or None)
    return decl_buffer(shape, dtype, data, strides, **more)


def _moved(start: Any, count: Any, size: int) -> Any:
    """A pointer, `count` elements of `size` bytes further on."""
    if count is None or ir.static(as_index(count, "an offset").expr) == 0:
        return start
    start = addresses.as_pointer(start)
    if not isinstance(start, Pointer):
        return _opaque(as_value(start, "a pointer") + T.int64(count) * size)
    if size % start.view.dtype.bytes:
        start = Pointer(addresses.memory_at(start, T.uint8), [as_index(0, "an index")], start.mode)
    return _along(start, count * (size // start.view.dtype.bytes))


def _along(start: Pointer, count: Any) -> Pointer:
    """A pointer that is `count` elements further on, in row-major order. It stays an element of the same buffer."""
    view, outer = start.view, start.view.buffer
    is_dense = outer.scope != "global" or outer.strides == ir.dense_strides(outer.shape)
    if not isinstance(view, Array) or not is_dense or not view.ndim:
        return Pointer(addresses.memory_at(start, view.dtype), [as_index(count, "an offset")], start.mode)
    steps = [math.prod(view.shape[axis + 1 :]) for axis in range(view.ndim)]
    flat = sum(index * step for index, step in zip(start.point, steps)) + count
    point = [flat // steps[0], *(flat // step % extent for step, extent in zip(steps[1:], view.shape[1:]))]
    return Pointer(view, [as_index(index, "an offset") for index in point], start.mode)


def _opaque(address: object) -> Pointer:
    return Pointer(addresses.memory_at(address, T.uint8), [as_index(0, "an index")], "update")


def handle_add_byte_offset(handle: object, offset: object) -> Any:
    return _moved(handle, offset, 1)


def isnullptr(x: object, span: object = None) -> Any:
    pointer = addresses.as_pointer(x)
    if isinstance(pointer, Pointer):
        if pointer.view.buffer.scope != "global":
            return False
        pointer = Pointer(pointer.view, pointer.point, "read")
    return as_value(pointer, "a pointer") == 0


def type_annotation(dtype: object) -> Any:
    return T.dtype(dtype)


def tvm_access_ptr(ptype: Any, data: object, offset: object, extent: object, rw_mask: Any) -> Any:
    """`offset` counts elements of `ptype`, which is a dtype or a value of it."""
    dtype, start = ptype.dtype if is_scalar(ptype) else T.dtype(ptype), addresses.as_pointer(data)
    start = start if isinstance(start, Pointer) else _opaque(start)
    if start.view.dtype is not dtype:
        start = Pointer(addresses.memory_at(start, dtype), [as_index(0, "an index")], start.mode)
    moved = _moved(start, offset, dtype.bytes)
    return Pointer(moved.view, moved.point, addresses.mode_of(rw_mask))


def reinterpret(value: Any, dtype: Any) -> Any:
    """As `T.reinterpret`. A number becomes a pointer to bytes as a "handle", and TVM's null handle is None."""
    if isinstance(value, str):
        value, dtype = dtype, value
    if isinstance(value := addresses.as_pointer(value), Pointer) and _is_handle(dtype):
        return value
    if not _is_handle(dtype):
        return T.reinterpret(value, dtype)
    return None if ir.static(as_value(value, "an address").expr) == 0 else _opaque(value)


def _is_handle(dtype: object) -> bool:
    return dtype is ptr or (isinstance(dtype, str) and dtype == "handle")


def __ldg(load_or_buf: Any, index: object = None) -> Any:
    """A plain load: that of a tensor which the kernel does not write goes through the read-only cache anyway."""
    if isinstance(load_or_buf, View) == (index is None):
        raise CompileError(f"T.__ldg takes an element, or a buffer and an index; not {describe(load_or_buf)}")
    return load_or_buf if index is None else load_or_buf[index]


class BufferMethods:
    """What a buffer gains."""

    READ, WRITE, elem_offset = 1, 2, 0

    def access_ptr(
        self: Any,
        access_mask: Any,
        ptr_type: str = "handle",
        content_lanes: int = 1,
        offset: Any = 0,
        extent: Any = None,
    ) -> Any:
        start = T.access_ptr(self, access_mask, extent=extent)
        return _moved(start, offset, self.dtype.bytes)


for _name, _member in vars(BufferMethods).items():
    if not _name.startswith("_"):
        setattr(View, _name, _member)
