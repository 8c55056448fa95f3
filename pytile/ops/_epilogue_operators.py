"""A matmul's epilogue in a graph of torch's, which holds it as the text that `_mods` reads.

If no gradient will pass, it stays in the GEMM's kernel. Otherwise the backward pass needs its argument, and it is a
launch of its own.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import Error
from pytile.ops import _matmul
from pytile.ops._arrays import dense, empty_like
from pytile.ops._compile import compile_lazily
from pytile.ops._matmul_plain import Epilogue
from pytile.ops._mods import Call
from pytile.ops._registration import Gradient, define
from pytile.ops._torch_graphs import trace

_TILE = 4096


def text_of(epilogue: Any) -> str:
    """Empty if no graph is being made, or if the function does what a text cannot say."""
    if not callable(epilogue) or not torch.compiler.is_compiling():
        return ""
    captured: list[Any] = []
    try:
        text = trace(epilogue, "epilogue", 1, captured)
    except (Error, AttributeError):
        return ""
    return "" if captured else text


@cache
def _function(text: str) -> Epilogue:
    return lambda value: Call(text, [value], (), value.dtype).result


@cache
def _kernel(text: str, dtype: DType, result: DType, is_backward: bool) -> Any:
    size, wide = T.dynamic("size"), dtypes.accumulator(dtype)
    sums, results = T.Tensor((size,), dtype), T.Tensor((size,), result)

    @T.prim_func
    def epilogue(x: sums, y: results) -> None:
        with T.Kernel(T.ceildiv(size, _TILE), threads=256) as block:
            for i in T.Parallel(_TILE):
                y[block * _TILE + i] = _function(text)(wide(x[block * _TILE + i]))

    @T.prim_func
    def epilogue_backward(x: sums, dy: results, dx: sums) -> None:
        with T.Kernel(T.ceildiv(size, _TILE), threads=256) as block:
            for i in T.Parallel(_TILE):
                at = block * _TILE + i
                dx[at] = Call(text, [wide(x[at])], (), wide).gradients(wide(dy[at]), ())[0]

    return compile_lazily(epilogue_backward if is_backward else epilogue)


def _apply(x: Any, text: str, narrows: bool) -> Any:
    sums = dense(x, "x")
    y = empty_like(sums, dtype=dtypes.float16 if narrows else None)
    _kernel(text, sums.dtype, y.dtype, False)(*(each.argument((sums.size,)) for each in (sums, y)))
    return y.value


def _apply_backward(x: Any, dy: Any, text: str) -> Any:
    sums, gradient = dense(x, "x"), dense(dy, "dy")
    dx = empty_like(sums)
    _kernel(text, sums.dtype, gradient.dtype, True)(*(each.argument((sums.size,)) for each in (sums, gradient, dx)))
    return dx.value


define(
    "matmul_with_epilogue(Tensor a, Tensor b, bool tf32, Tensor? bias, Tensor? scale_a, Tensor? scale_b, "
    "ScalarType? out_dtype, str text)",
    lambda *arguments: _matmul.run_matmul(*arguments[:7], _function(arguments[7])),  # type: ignore[call-arg]
    lambda F, *arguments: F.apply("matmul", *arguments[:7]),
)
define(
    "epilogue(Tensor x, str text, bool narrows)",
    _apply,
    lambda F, x, text, narrows: x.new_empty(x.shape, dtype=torch.float16 if narrows else x.dtype),
    Gradient(lambda F, _, dy, x, text, __: (F.apply("epilogue_backward", x, dy, text),), lambda F, y, x: (x,)),
)
define("epilogue_backward(Tensor x, Tensor dy, str text)", _apply_backward)
