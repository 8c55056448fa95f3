"""`topk` and `paged_attention` as operators."""

from __future__ import annotations

from typing import Any

from pytile.ops import _paged_attention, _topk
from pytile.ops._arrays import axis_of, require_flag, require_number
from pytile.ops._registration import Batching, Framework, Gradient, define


def topk(F: Framework, x: Any, k: Any, dim: Any, largest: bool) -> tuple[Any, Any]:
    axis = axis_of((x := F.as_array(x, "x")).ndim, dim)
    count = k if isinstance(k, F.INTEGERS) else _topk.require_count(k, x.shape[axis] if x.ndim else 1)
    return F.apply("topk", x, count, axis, require_flag(largest, "largest"))


def paged_attention(F: Framework, q: Any, k: Any, v: Any, table: Any, lengths: Any, scale: Any) -> Any:
    tensors = F.as_array(q, "q"), F.as_array(k, "k_cache"), F.as_array(v, "v_cache")
    pages = F.as_array(table, "page_table"), F.as_array(lengths, "lengths")
    return F.apply("paged_attention", *tensors, *pages, None if scale is None else require_number(scale, "scale"))


def _topk_like(F: Framework, x: Any, k: Any, dim: int, largest: bool) -> tuple[Any, Any]:
    shape = [k if axis == dim else extent for axis, extent in enumerate(x.shape)]
    return x.new_empty(shape), x.new_empty(shape, dtype=F.xp.int64)


def _topk_backward(F: Framework, _: object, gradient: Any, __: None, like: Any, indices: Any, *options: Any) -> Any:
    if not like.shape:
        return (gradient,)
    spread = F.cast(gradient, F.xp.float16) if gradient.dtype.itemsize == 1 else gradient  # as torch's scatter needs
    return (F.cast(F.scatter(like.shape, options[1], indices, spread), like.dtype),)


define(
    "topk(Tensor x, SymInt k, int dim, bool largest) -> (Tensor, Tensor)",
    _topk.run_topk,
    _topk_like,
    Gradient(_topk_backward, lambda F, results, x: (F.stand_in(x), results[1])),
    [Batching(("x",))],
)
define(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor lengths, float? scale)",
    _paged_attention.run_paged_attention,
    lambda F, q, k, v, *rest: q.new_empty((*q.shape[:-1], v.shape[-1])),
    batching=[Batching(merged=("q", "page_table", "lengths"))],
)
