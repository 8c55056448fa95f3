"""The public functions: each runs its kernel, or its operator in torch or JAX. torch.compile traces all of this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytile.ops import (
    _attention,
    _attention_operators,
    _cross_entropy,
    _decoding_operators,
    _grouped_matmul,
    _line_operators,
    _matmul,
    _matmul_operators,
    _mod_tracing,
    _norms,
    _paged_attention,
    _rows,
    _scan,
    _scan_operators,
    _sparse,
    _topk,
)
from pytile.ops._arrays import require_flag
from pytile.ops._scan import Along
from pytile.runtime import autograd, tracers
from pytile.runtime.traced import TRACED


def cumsum(
    x: Any, dim: int, reverse: bool = False, *, dtype: Any = None, offsets: Any = None, deterministic: bool = False
) -> Any:
    """The running sum along `dim`, from the far end if `reverse`. That of integers or bools has 64 bits.

    With a `dtype`, each element is converted to it and the result has it. `offsets` are the starts of packed sequences
    along `dim` and then its length, and the scan restarts in each sequence.
    Long lines of floats are summed in an order that depends on timing, unless `deterministic`.
    """
    along = Along(dim, reverse, deterministic, offsets)
    if (F := _framework(x, offsets)) is not None:
        return _scan_operators.cumsum(F, x, along, dtype)
    return _scan.run_cumsum(x, along, dtype)


def cumprod(
    x: Any, dim: int, reverse: bool = False, *, dtype: Any = None, offsets: Any = None, deterministic: bool = False
) -> Any:
    """The running product, with the options and the dtypes of `cumsum`."""
    along = Along(dim, reverse, deterministic, offsets)
    if (F := _framework(x, offsets)) is not None:
        return _scan_operators.cumprod(F, x, along, dtype)
    return _scan.run_cumprod(x, along, dtype)


def cummax(x: Any, dim: int, reverse: bool = False, *, offsets: Any = None, deterministic: bool = False) -> Any:
    """The running maximum, with the options of `cumsum`. NaN spreads. Every run gives the same values."""
    along = Along(dim, reverse, deterministic, offsets)
    if (F := _framework(x, offsets)) is not None:
        return _scan_operators.cummax(F, x, along)
    return _scan.run_cummax(x, along)


def logcumsumexp(x: Any, dim: int, reverse: bool = False, *, offsets: Any = None, deterministic: bool = False) -> Any:
    """log(cumsum(exp(x))), computed stably, with the options of `cumsum`."""
    along = Along(dim, reverse, deterministic, offsets)
    if (F := _framework(x, offsets)) is not None:
        return _scan_operators.logcumsumexp(F, x, along)
    return _scan.run_logcumsumexp(x, along)


def linear_recurrence(
    a: Any, b: Any, dim: int, reverse: bool = False, *, offsets: Any = None, deterministic: bool = False
) -> Any:
    """h[t] = a[t] * h[t - 1] + b[t] along `dim`, with the options of `cumsum`. A sequence starts with h[t] = b[t]."""
    along = Along(dim, reverse, deterministic, offsets)
    if (F := _framework(a, b, offsets)) is not None:
        return _scan_operators.linear_recurrence(F, a, b, along)
    return _scan.run_linear_recurrence(a, b, along)


def associative_scan(
    inputs: Any,
    dim: int,
    combine: Callable[..., Any],
    reverse: bool = False,
    *,
    offsets: Any = None,
    deterministic: bool = False,
) -> Any:
    """The inclusive scan of an array, or of a tuple of arrays of one shape, with the options of `cumsum`.

    `combine(*earlier, *later)` gives a scalar for each input, in the kernel language. It must be associative, but need
    not commute, and needs no identity. With `reverse`, the earlier is at the higher index.
    """
    along, is_tuple = Along(dim, reverse, deterministic, offsets), isinstance(inputs, (tuple, list))
    listed = list(inputs) if is_tuple else [inputs]
    if (F := _framework(*listed, offsets)) is not None:
        results = _scan_operators.associative_scan(F, listed, combine, along)
    else:
        results = _scan.run_associative_scan(listed, combine, along)
    return tuple(results) if is_tuple else results[0]


def softmax(x: Any, dim: int = -1) -> Any:
    """exp(x) / sum(exp(x)) along `dim`, computed stably, in float32 or wider."""
    if (F := _framework(x)) is not None:
        return _line_operators.softmax(F, x, dim)
    return _rows.run_softmax(x, dim)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, residual: Any = None) -> Any:
    """x / sqrt(mean(x * x) + eps) * weight along the last axis, computed in float32 or wider.

    With a `residual`, it normalises x + residual, and returns that sum too, second.
    """
    return _norm(x, residual, weight, None, eps, False)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, residual: Any = None) -> Any:
    """(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias along the last axis, computed in float32 or wider.

    With a `residual`, it normalises x + residual, and returns that sum too, second.
    """
    return _norm(x, residual, weight, bias, eps, True)


def _norm(x: Any, residual: Any, weight: Any, bias: Any, eps: float, centres: bool) -> Any:
    if (F := _framework(x, residual, weight, bias)) is not None:
        y, summed, _ = _line_operators.norm(F, x, residual, weight, bias, eps, centres)
    else:
        y, summed, _ = _norms.run_norm(x, residual, weight, bias, eps, centres)
    return y if residual is None else (y, summed)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """As `torch.nn.functional.cross_entropy`, for logits of shape (classes,) or (batch, classes, ...).

    `target` holds the classes' numbers, or their probabilities. A number that is no class's gives NaN.
    """
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    options = _cross_entropy.Options.checked(ignore_index, reduction, label_smoothing)
    widens = _autocast_dtype(input) is not None
    if (F := _framework(input, target, weight)) is not None:
        return _line_operators.cross_entropy(F, input, target, weight, options, widens)
    return _cross_entropy.run_cross_entropy(input, target, weight, options, widens)[0]


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    epilogue: Callable[[Any], Any] | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    out_dtype: Any = None,
    tf32: bool = False,
) -> Any:
    """epilogue((a * scale_a) @ (b * scale_b) + bias), with torch's batch axes, broadcasting and autocast.

    A transposed view is read in place. Sums are carried in float32 or wider, and rounded once to `out_dtype`:
    by default the operands', but int32 for unscaled integers and float32 for other 8-bit operands.
    A scale serves a whole operand, a row of `a` or a column of `b`, or a block of 128 along either axis.
    float32 is multiplied exactly, unless `tf32` lets tensor cores take only its first 10 mantissa bits.
    """
    a, b, bias = _autocast(a), _autocast(b), _autocast(bias)
    if (F := _framework(a, b, bias, scale_a, scale_b)) is not None:
        return _matmul_operators.matmul(F, a, b, tf32, bias, scale_a, scale_b, out_dtype, epilogue)
    return _matmul.run_matmul(a, b, tf32, bias, scale_a, scale_b, out_dtype, epilogue)


def grouped_matmul(a: Any, b: Any, offsets: Any, *, out_dtype: Any = None, tf32: bool = False) -> Any:
    """A product for each group g, which runs from offsets[g] to offsets[g + 1]. The host never reads `offsets`.

    With `b` of shape (groups, k, n), the groups are rows of `a`, and the result has a row for each of those.
    With `b` of shape (k, n), they divide k, and the result has a matrix for each group. The rest is as in `matmul`.
    """
    a, b = _autocast(a), _autocast(b)
    if (F := _framework(a, b, offsets)) is not None:
        return _matmul_operators.grouped_matmul(F, a, b, offsets, tf32, out_dtype)
    return _grouped_matmul.run_grouped_matmul(a, b, offsets, tf32, out_dtype)


def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    align: str = "start",
    offsets: Any = None,
    key_offsets: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    layout: str = "bhsd",
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """softmax(q k^T * scale) v, for arrays of shape (batch, heads, sequence, head size), or as `layout="bshd"` says.

    `k` and `v` may have another sequence length than `q`, and fewer heads: each then serves a group
    of neighbouring query heads. `scale` is 1 / sqrt(head size) by default. A query that sees no key gives 0.

    With `causal`, query i sees keys 0 to i; with `window=(back, ahead)`, keys i - back to i + ahead. `align="end"`
    moves those so that the last query stands at the last key. `offsets` and `key_offsets` mark packed sequences.
    `score_mod(score, b, h, q_idx, kv_idx)` changes each score, and `mask_mod(b, h, q_idx, kv_idx)` says if it is seen.
    `return_lse` adds a second result, each query's log-sum-exp. `deterministic` fixes the order of the gradients' sums.
    """
    captured: list[Any] = []
    texts = _traced(q, score_mod, "score_mod", 5, captured), _traced(q, mask_mod, "mask_mod", 4, captured)
    options = _attention.checked_options(causal, scale, window, align, layout, deterministic, *texts)
    gives_lse = require_flag(return_lse, "return_lse")
    if (F := _framework(q, k, v, offsets, key_offsets, *captured)) is not None:
        out, lse, _ = _attention_operators.attention(F, q, k, v, offsets, key_offsets, captured, options)
    else:
        out, lse, _ = _attention.run_attention(q, k, v, offsets, key_offsets, captured, options, gives_lse)
    return (out, lse) if gives_lse else out


def _traced(q: Any, function: Any, name: str, count: int, captured: list[Any]) -> str:
    if function is None:
        return ""
    tracer = _torch_framework() if hasattr(q, "__torch_function__") else _mod_tracing
    return tracer.trace(function, name, count, captured)


def _autocast(x: Any) -> Any:
    """An operand of a GEMM, as torch.autocast would convert it. float64 and 8-bit floats stay as they are."""
    dtype = _autocast_dtype(x)
    return x if dtype is None else x.to(dtype)


def _autocast_dtype(x: Any) -> Any:
    """None unless autocast is on, and applies to `x`."""
    if not hasattr(x, "__torch_function__"):
        return None
    import torch

    kind = "cuda" if x.is_cuda else "cpu"
    applies = x.dtype in (torch.float32, torch.float16, torch.bfloat16) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if applies else None


def paged_attention(
    q: Any, k_cache: Any, v_cache: Any, page_table: Any, lengths: Any, *, scale: float | None = None
) -> Any:
    """Attention of one token in each sequence, `q` (batch, heads, head size), to the first `lengths` of its cache.

    The caches are (pages, page size, key heads, head size). Row s of `page_table` lists the pages of sequence s.
    `scale` multiplies the scores, and is 1 / sqrt(head size) by default.
    """
    if (F := _framework(q, k_cache, v_cache, page_table, lengths)) is not None:
        return _decoding_operators.paged_attention(F, q, k_cache, v_cache, page_table, lengths, scale)
    return _paged_attention.run_paged_attention(q, k_cache, v_cache, page_table, lengths, scale)


def topk(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> _topk.TopK:
    """The `k` greatest `values` along `dim`, or else the least, and their `indices`. NaN is the greatest.

    They are always sorted, and of equal elements the first comes first.
    """
    if (F := _framework(x)) is not None:
        return _topk.TopK(*_decoding_operators.topk(F, x, k, dim, largest))
    return _topk.TopK(*_topk.run_topk(x, k, dim, largest))


def compress_sparse(a: Any, metadata: Any = "int16") -> tuple[Any, Any]:
    """The half of `a` that `T.gemm_sp` keeps, and its metadata, in integers of that dtype.

    Along the last axis, each four elements may have two that are not 0; each two may have one, if they have 32 bits.
    It is a `KernelFault` if there are more.
    """
    if TRACED.among([a]):
        return _jax_framework().compress_sparse(a, metadata)
    return _sparse.run_compress_sparse(a, metadata)


def _framework(*values: object) -> Any:
    """The framework that is recording what happens to these arguments, for gradients, a compiler or a tracer."""
    # A look into `sys.modules` would have torch.compile walk it, while its own imports change it.
    if not (tensors := [value for value in values if hasattr(value, "__torch_function__")]):
        return _jax_framework() if TRACED.among(values) else None
    import torch

    if torch.compiler.is_compiling():
        return _torch_framework()
    is_seen = autograd.is_recording(tensors) or autograd.in_forward_mode() or tracers.are_watching()
    return _torch_framework() if is_seen else None


def _torch_framework() -> Any:
    from pytile.ops import _torch  # which imports torch

    return _torch


def _jax_framework() -> Any:
    from pytile.ops import _jax  # which imports JAX

    return _jax
