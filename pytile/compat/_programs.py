"""What a TileLang function says of itself: its options, the types of its pointers, and its inner blocks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pytile.language as T
from pytile import ir
from pytile.api.pass_configs import options_from
from pytile.compat._keywords import with_barriers
from pytile.errors import CompileError
from pytile.frontend.builder import current
from pytile.frontend.parameters import AnyPointer, Handle, TensorType
from pytile.frontend.remap import Rule, remap
from pytile.frontend.values import as_index, describe

# fmt: off
__all__ = [
    "annotate_compile_flags", "annotate_pass_configs", "func_attr", "handle", "make_tensor", "match_buffer", "ptr",
    "sblock",
]
# fmt: on

# A call finds out for itself whether its arguments overlap.
_IDLE_ATTRIBUTES = ("global_symbol", "tir.noalias", "tirx.noalias", "tirx.is_entry_func")


def annotate_pass_configs(configs: Mapping[str, object]) -> None:
    """`pass_configs`, for the keys that the decorator or `compile` does not give."""
    builder = current("T.annotate_pass_configs")
    builder.options = options_from(with_barriers({"pass_configs": configs})["pass_configs"]).over(builder.options)


def annotate_compile_flags(flags: object) -> None:
    """`compile_flags`, which go before those of the decorator or of `compile`."""
    builder = current("T.annotate_compile_flags")
    builder.options = options_from(None, compile_flags=flags).over(builder.options)


def func_attr(attrs: Mapping[str, Any]) -> None:
    for key, value in attrs.items():
        if key == "tilelang_pass_configs":
            annotate_pass_configs(value)
        elif key == "tilelang_compile_flags":
            annotate_compile_flags(value)
        elif key not in _IDLE_ATTRIBUTES:
            raise CompileError(
                f"pytile cannot honour the attribute {key!r}; give out_idx, target and pass_configs to the decorator, "
                "and cluster_dims to T.Kernel"
            )


class Pointer(AnyPointer):
    def __call__(self) -> None:
        """What stands for the array in a call of `compile`."""

    def __repr__(self) -> str:
        return "T.ptr, which only annotates parameters,"


ptr = handle = Pointer()


def make_tensor(ptr: object, shape: object, dtype: object = T.float32, strides: object = None) -> Any:
    """The tensor that a `T.ptr` parameter is. The argument must have that type."""
    builder = current("T.make_tensor")
    if not isinstance(ptr, Handle):
        raise CompileError(
            f"T.make_tensor takes a parameter that is annotated T.ptr, not {describe(ptr)}; "
            "instead of a table of pointers, pass one tensor and a table of offsets"
        )
    if ptr.name in builder.parameters.declared:
        raise CompileError(f"`{ptr.name}` is a tensor already; T.view gives it another shape or dtype")
    return builder.parameters.tensor(ptr.name, TensorType.of(shape, T.dtype(dtype), strides))


def match_buffer(
    param: object,
    shape: object,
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
    """`make_tensor`. `align` and `offset_factor` are promises, which a call has no need of."""
    if elem_offset is not None and ir.static(as_index(elem_offset, "elem_offset").expr) != 0:
        raise CompileError("a tensor starts at its argument's first element, so it has no elem_offset; pass a slice")
    if data is not None or scope != "global" or buffer_type != "default" or axis_separators:
        raise CompileError(
            "T.match_buffer gives a parameter a shape, a dtype and strides; "
            "leave out data, scope, buffer_type and axis_separators, and use T.view for another look at a tensor"
        )
    return make_tensor(param, shape, dtype, strides or None)


@contextmanager
def sblock(name: str = "") -> Iterator[None]:
    """A plain `with`, but that the safe values which are annotated in it end with it."""
    builder = current("T.sblock")
    if (launch := builder.launch) is None:
        yield
        return
    outer = launch.safe_values
    own: dict[ir.Buffer, Rule] = {}
    launch.safe_values, block = own, builder.open("call", runtime=False)
    builder.epoch += 1
    yield
    builder.close_inline()
    builder.block.entries[-1] = lambda: remap(block.freeze(), own)
    builder.epoch += 1
    launch.safe_values = outer
