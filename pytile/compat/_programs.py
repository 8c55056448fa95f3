"""What a TileLang function says of itself: its options and its inner blocks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pytile import ir
from pytile.api.pass_configs import options_from
from pytile.compat._keywords import with_barriers
from pytile.errors import CompileError
from pytile.frontend.builder import current
from pytile.frontend.remap import Rule, remap

__all__ = ["annotate_compile_flags", "annotate_pass_configs", "func_attr", "sblock"]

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
