"""The scans as operators, with their gradients.

The gradients of products and of `logcumsumexp` are recurrences themselves, so they divide by nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from pytile.ops import _gradients, _scan
from pytile.ops._arrays import axis_of, require_flag
from pytile.ops._recurrences import PRODUCT_GRADIENT
from pytile.ops._registration import Batching, Framework, Gradient, define, like_first, optional, wide, widened
from pytile.ops._scan import Along
from pytile.ops._user_operations import Key, key_of, operation_of, require_function
from pytile.runtime import arrays
from pytile.runtime.library import dtype_of

_ALONG = "int dim, bool reverse, bool deterministic"
_OFFSETS = "Tensor? offsets=None"


def cumsum(F: Framework, x: Any, along: Along, dtype: Any) -> Any:
    return _accumulate(F, "cumsum", x, along, dtype)


def cumprod(F: Framework, x: Any, along: Along, dtype: Any) -> Any:
    return _accumulate(F, "cumprod", x, along, dtype)


def cummax(F: Framework, x: Any, along: Along) -> Any:
    return F.apply("cummax", x := F.as_array(x, "x"), *_checked(F, x, along))


def logcumsumexp(F: Framework, x: Any, along: Along) -> Any:
    return F.apply("logcumsumexp", x := F.as_array(x, "x"), *_checked(F, x, along))


def linear_recurrence(F: Framework, a: Any, b: Any, along: Along) -> Any:
    return F.apply("linear_recurrence", F.as_array(a, "a"), b := F.as_array(b, "b"), *_checked(F, b, along))


def associative_scan(F: Framework, inputs: Sequence[Any], combine: Any, along: Along) -> Any:
    require_function(combine)
    tensors = [F.as_array(value, f"inputs[{number}]") for number, value in enumerate(inputs)]
    return F.apply("associative_scan", tensors, F.key_of_combine(combine, tensors), *_checked(F, tensors[0], along))


def key_as_it_is(combine: Any, tensors: Sequence[Any]) -> int:
    """A key for what the function computes now, whatever happens to it before the backward pass."""
    return key_of(operation_of(combine, tuple(dtype_of(each.dtype, "inputs") for each in tensors)))


def _accumulate(F: Framework, name: str, x: Any, along: Along, dtype: Any) -> Any:
    *options, offsets = _checked(F, x := F.as_array(x, "x"), along)
    return F.apply(name, x, *options, F.sum_dtype(dtype), offsets)


def _checked(F: Framework, x: Any, along: Along) -> tuple[Any, ...]:
    flags = require_flag(along.reverse, "reverse"), require_flag(along.deterministic, "deterministic")
    return axis_of(x.ndim, along.dim), *flags, optional(F, along.offsets, "offsets")


# ---------------------------------------------------------------------------------- the operators' bodies


def _with_dtype(run: Callable[..., Any]) -> Callable[..., Any]:
    def body(x: Any, dim: int, reverse: bool, deterministic: bool, dtype: Any = None, offsets: Any = None) -> Any:
        return run(x, Along(dim, reverse, deterministic, offsets), dtype)

    return body


def _sums_like(F: Framework, x: Any, dim: int, reverse: bool, in_order: bool, dtype: Any = None, *_: Any) -> Any:
    return x.new_empty(x.shape, dtype=dtype or _scan.default_sum_dtype(dtype_of(x.dtype, "x"), arrays.TORCH).as_torch())


def _states_like(F: Framework, a: Any, b: Any, *rest: object) -> Any:
    return b.new_empty(b.shape, dtype=_scan.recurrence_dtype(dtype_of(a.dtype, "a"), dtype_of(b.dtype, "b")).as_torch())


# ---------------------------------------------------------------------------------- gradients


def _shifted(F: Framework, x: Any, first: float, dim: int, reverse: bool, offsets: Any) -> Any:
    """What a scan of `x` has met one step before each place, or `first` where a sequence starts."""
    if not x.ndim:
        return F.xp.full_like(x, first)
    return F.filled(F.xp.roll(x, -1 if reverse else 1, dim), _starts(F, x, dim, reverse, offsets), first)


def _starts(F: Framework, x: Any, dim: int, reverse: bool, offsets: Any) -> Any:
    """Where a scan starts a sequence, to broadcast with `x`."""
    length = x.shape[dim]
    edges = ((places := F.arange(length + 1, x)) == 0) | (places == length)
    if offsets is not None:
        cuts = F.xp.clip(F.as_indices(offsets), 0, length)
        edges = edges | F.scatter(edges.shape, 0, cuts, F.xp.ones_like(cuts, dtype=edges.dtype))
    return _along(edges[1:] if reverse else edges[:-1], x, dim)


def _along(vector: Any, x: Any, dim: int) -> Any:
    """A value for each place along `dim`, to broadcast with `x`."""
    return vector.reshape(x.shape[dim], *[1] * (x.ndim - 1 - dim % x.ndim))


def _cumsum_backward(
    F: Framework, _: object, dy: Any, like: Any, offsets: Any, dim: int, reverse: bool, in_order: bool, *rest: object
) -> Any:
    dtype = None if dy.dtype == like.dtype else wide(F, dy, like)
    return (F.apply("cumsum", dy, dim, not reverse, in_order, dtype, offsets),)


def _cumprod_backward(
    F: Framework, _: object, dy: Any, x: Any, y: Any, offsets: Any, dim: int, reverse: bool, in_order: bool, *rest: Any
) -> Any:
    """The product of the earlier elements, times the sum of `dy` under the products of the later ones."""
    dtype, isinf = wide(F, x, y), F.xp.isinf
    x = F.cast(F.cast(x, y.dtype), dtype)
    if y.dtype != dtype:  # which has lost range and digits
        y = F.apply("cumprod", x, dim, reverse, in_order, None, offsets)
    gates, before = _shifted(F, x, 0, dim, not reverse, offsets), _shifted(F, y, 1, dim, reverse, offsets)
    after = F.apply("cumprod_recurrence", gates, F.cast(dy, dtype), dim, not reverse, in_order, offsets)
    vanishes = (before == 0) & isinf(after) | isinf(before) & (after == 0)
    return (F.filled(before, vanishes, 0) * F.filled(after, vanishes, 0),)


def _logcumsumexp_backward(
    F: Framework, _: object, dy: Any, x: Any, y: Any, offsets: Any, dim: int, reverse: bool, in_order: bool
) -> Any:
    """Element t has the weight exp(x[t] - y[s]) in result s, which is exp(x[t] - y[t]) times gates of at most 1."""
    if x.dtype != wide(F, x):  # the exponentials would magnify the rounding of `y`
        y = F.apply("logcumsumexp", x := widened(F, x), dim, reverse, in_order, offsets)

    def share(part: Any, whole: Any, is_none: Any) -> Any:
        return F.xp.exp(F.filled(F.filled(part - whole, F.xp.isinf(part) & (part == whole), 0), is_none, -math.inf))

    next_x, next_y = (_shifted(F, each, math.inf, dim, not reverse, offsets) for each in (x, y))
    sums = F.apply("linear_recurrence", share(y, next_y, next_x == math.inf), dy, dim, not reverse, in_order, offsets)
    return (share(x, y, x == -math.inf) * sums,)


def _recurrence_backward(
    F: Framework, needed: Sequence[bool], dh: Any, a: Any, h: Any, offsets: Any, dim: int, reverse: bool, in_order: bool
) -> Any:
    gates = _shifted(F, a, 0, dim, not reverse, offsets)
    db = F.apply("linear_recurrence", gates, dh, dim, not reverse, in_order, offsets)
    started = F.filled(db, _starts(F, h, dim, reverse, offsets), 0) if h.ndim else F.xp.zeros_like(db)
    return started * _shifted(F, h, 0, dim, reverse, offsets) if needed[0] else None, db


def _fused_recurrence_backward(
    F: Framework, needed: Sequence[bool], dh: Any, a: Any, h: Any, offsets: Any, *options: Any
) -> Any:
    db, da = F.apply("linear_recurrence_backward", dh, a, h, *options, offsets)
    return da if needed[0] else None, db


def _associative_scan_backward(F: Framework, _: object, seeds: Sequence[Any], *saved: Any) -> Any:
    count, (*arrays, offsets, combine, dim, reverse, in_order) = len(seeds), saved
    inputs, first = arrays[:count], arrays[0]
    before = [F.xp.roll(y, -1 if reverse else 1, dim) if y.ndim else y for y in arrays[count:]]
    starts = _starts(F, first if first.ndim else first.reshape(1), dim, reverse, offsets)
    starts = F.xp.broadcast_to(starts, first.shape) if first.ndim else starts.reshape(())
    operands = [*(seed for seed, x in zip(seeds, inputs) if F.is_float(x)), *inputs, *before, starts]
    found = iter(F.apply("associative_scan_backward", operands, count, combine, dim, reverse, in_order, offsets))
    return ([next(found) if F.is_float(x) else None for x in inputs],)


def _cummax_backward(F: Framework, _: object, dy: Any, x: Any, offsets: Any, dim: int, reverse: bool, __: bool) -> Any:
    if not x.ndim:
        return (dy,)
    ages = F.apply("cummax_ages", F.constant(x), dim, reverse, offsets)
    return (F.apply("cummax_backward", widened(F, dy), ages, dim, reverse),)


def _ages(F: Framework, x: Any, dim: int, reverse: bool, offsets: Any = None) -> Any:
    """How many steps ago the scan met each of its results: as in torch, the last element that equals it or is NaN.

    This is an operator so that a compiler cannot compare an `x` that it has left unrounded.
    """
    x = F.cast(x, F.xp.float16) if x.dtype.itemsize == 1 else x  # torch cannot compare 8-bit floats
    is_peak = (x == F.apply("cummax", x, dim, reverse, False, offsets)) | F.xp.isnan(x)
    steps = _along(F.arange(x.shape[dim], x, _age_dtype(F, x, dim)), x, dim)
    steps = F.xp.flip(steps, (0,)) if reverse else steps
    return F.contiguous(steps - F.apply("cummax", F.xp.where(is_peak, steps, 0), dim, reverse, False))


def _age_dtype(F: Framework, x: Any, dim: int) -> Any:
    return F.xp.int32 if x.shape[dim] < 2**31 else F.xp.int64


def _sum_at_peaks(F: Framework, dy: Any, ages: Any, dim: int, reverse: bool) -> Any:
    _gradients.sum_segments(sums := F.writable(dy), ages, dim, reverse)
    return F.filled(sums[...], ages != 0, 0)


def _spread_from_peaks(F: Framework, _: object, gradient: Any, ages: Any, dim: int, reverse: bool) -> tuple[Any, ...]:
    """The transpose of `_sum_at_peaks`."""
    places = _along(F.arange(ages.shape[dim], ages), ages, dim)
    return F.gather(gradient, dim, places + (ages if reverse else -ages)), None


def _on(*names: str) -> list[Batching]:
    return [Batching(names)]


define(
    f"cumsum(Tensor x, {_ALONG}, ScalarType? dtype=None, {_OFFSETS})",
    _with_dtype(_scan.run_cumsum),
    _sums_like,
    Gradient(_cumsum_backward, lambda F, y, x, offsets: (F.stand_in(x), offsets)),
    _on("x"),
)
define(
    f"cumprod(Tensor x, {_ALONG}, ScalarType? dtype=None, {_OFFSETS})",
    _with_dtype(_scan.run_cumprod),
    _sums_like,
    Gradient(_cumprod_backward, lambda F, y, x, offsets: (x, y, offsets)),
    _on("x"),
)
define(
    f"cummax(Tensor x, {_ALONG}, {_OFFSETS})",
    lambda x, *along: _scan.run_cummax(x, Along(*along)),
    gradient=Gradient(_cummax_backward, lambda F, y, x, offsets: (x, offsets)),
    batching=_on("x"),
)
define(
    f"cummax_ages(Tensor x, int dim, bool reverse, {_OFFSETS})",
    _ages,
    lambda F, x, dim, *_: x.new_empty(x.shape, dtype=_age_dtype(F, x, dim)),
    batching=_on("x"),
    is_composite=True,
)
define(
    "cummax_backward(Tensor dy, Tensor ages, int dim, bool reverse)",
    _sum_at_peaks,
    gradient=Gradient(_spread_from_peaks, lambda F, dx, dy, ages: (ages,)),
    batching=_on("dy", "ages"),
    is_composite=True,
)
define(
    f"logcumsumexp(Tensor x, {_ALONG}, {_OFFSETS})",
    lambda x, *along: _scan.run_logcumsumexp(x, Along(*along)),
    gradient=Gradient(_logcumsumexp_backward, lambda F, y, x, offsets: (x, y, offsets)),
    batching=_on("x"),
)
for _name, _operation in (("linear_recurrence", None), ("cumprod_recurrence", PRODUCT_GRADIENT)):
    define(
        f"{_name}(Tensor a, Tensor b, {_ALONG}, {_OFFSETS})",
        lambda a, b, *along, operation=_operation: _scan.run_linear_recurrence(a, b, Along(*along), operation),
        _states_like,
        Gradient(_recurrence_backward, lambda F, h, a, b, offsets: (a, h, offsets), _fused_recurrence_backward),
        _on("a", "b"),
    )
define(
    f"linear_recurrence_backward(Tensor dh, Tensor a, Tensor h, {_ALONG}, {_OFFSETS}) -> (Tensor, Tensor)",
    lambda dh, a, h, *along: tuple(_scan.linear_recurrence_backward(dh, a, h, Along(*along))),
    lambda F, dh, a, *_: (like_first(F, dh), like_first(F, a)),
    batching=_on("dh", "a", "h"),
)
define(
    f"associative_scan(Tensor[] inputs, int combine, {_ALONG}, Tensor? offsets) -> Tensor[]",
    lambda inputs, combine, *along: _scan.run_associative_scan(inputs, Key(combine), Along(*along)),
    lambda F, inputs, *_: [like_first(F, each) for each in inputs],
    Gradient(_associative_scan_backward, lambda F, results, inputs, offsets: (*inputs, *results, offsets)),
    _on("inputs"),
)
define(
    f"associative_scan_backward(Tensor[] operands, int count, int combine, {_ALONG}, Tensor? offsets) -> Tensor[]",
    lambda operands, count, combine, *along: _scan.associative_scan_backward(
        operands, count, Key(combine), Along(*along)
    ),
    lambda F, operands, count, *_: [like_first(F, each) for each in operands[: -1 - 2 * count]],
    batching=_on("operands"),
)
