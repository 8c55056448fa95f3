"""The scans as torch operators, with their gradients.

The gradients of products and of `logcumsumexp` are recurrences themselves, so they divide by nothing.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any, NoReturn

import torch

from pytile.ops import _gradients, _scan
from pytile.ops._arrays import axis_of, require_flag
from pytile.ops._recurrences import PRODUCT_GRADIENT
from pytile.ops._registration import OPS, as_tensor, define, define_gradient, like_first, stand_in, wide
from pytile.ops._scan import Along
from pytile.ops._user_operations import require_function
from pytile.runtime import arrays, tracers
from pytile.runtime.library import dtype_of

_ALONG = "int dim, bool reverse, bool deterministic"
_OFFSETS = "Tensor? offsets=None"
_FUNCTIONS: dict[int, Callable[..., Any]] = {}  # by keys, since an operator can take no function
_PROCESS = secrets.randbits(62)  # so that a graph that is loaded elsewhere finds no other function


def cumsum(x: Any, along: Along, dtype: Any) -> Any:
    return _accumulate(OPS.cumsum, x, along, dtype)


def cumprod(x: Any, along: Along, dtype: Any) -> Any:
    return _accumulate(OPS.cumprod, x, along, dtype)


def cummax(x: Any, along: Along) -> Any:
    return OPS.cummax.default(x := as_tensor(x, "x"), *_checked(x, along))


def logcumsumexp(x: Any, along: Along) -> Any:
    return OPS.logcumsumexp.default(x := as_tensor(x, "x"), *_checked(x, along))


def linear_recurrence(a: Any, b: Any, along: Along) -> Any:
    return OPS.linear_recurrence.default(as_tensor(a, "a"), b := as_tensor(b, "b"), *_checked(b, along))


def associative_scan(inputs: Sequence[Any], combine: Any, along: Along) -> Any:
    require_function(combine)
    tensors = [as_tensor(value, f"inputs[{number}]") for number, value in enumerate(inputs)]
    options = _checked(tensors[0], along)
    if torch.compiler.is_compiling() or tracers.are_watching():  # a graph needs the function for good
        code = combine.__code__ if isinstance(combine, FunctionType) else None
        # torch.compile guards only a function's code, unless it sees more of it used.
        if not code:
            id(combine.__self__ if isinstance(combine, MethodType) else combine)
        elif code.co_freevars or code.co_argcount + code.co_kwonlyargcount > 2 * len(tensors):
            id(combine), combine.__closure__  # which leaves a closure that is made in its graph to us
            _remember(combine)
            return OPS.associative_scan.default(tensors, combine.pytile_key, *options)
        return OPS.associative_scan.default(tensors, _remember(combine), *options)
    key = _remember(combine, holder := object())
    try:
        return OPS.associative_scan.default(tensors, key, *options)
    finally:
        del _FUNCTIONS[key], holder


@torch.compiler.assume_constant_result
def _remember(function: Any, holder: object = None) -> int:
    """Keep a function for its operator, under a key that is unique while it, or the `holder`, lives."""
    _FUNCTIONS[key := id(holder or function) ^ _PROCESS] = function
    if isinstance(function, FunctionType) and not holder:
        vars(function)["pytile_key"] = key
    return key


def _accumulate(operator: Any, x: Any, along: Along, dtype: Any) -> Any:
    if dtype is not None and not isinstance(dtype, torch.dtype):
        dtype = _as_torch(dtype)
    *options, offsets = _checked(x := as_tensor(x, "x"), along)
    return operator.default(x, *options, dtype, offsets)


def _checked(x: Any, along: Along) -> tuple[Any, ...]:
    flags = require_flag(along.reverse, "reverse"), require_flag(along.deterministic, "deterministic")
    return axis_of(x.dim(), along.dim), *flags, None if along.offsets is None else as_tensor(along.offsets, "offsets")


@torch.compiler.assume_constant_result
def _as_torch(dtype: Any) -> Any:
    return _scan.require_sum_dtype(dtype).as_torch()


# ---------------------------------------------------------------------------------- the operators' bodies


def _with_dtype(run: Callable[..., Any]) -> Callable[..., Any]:
    def body(x: Any, dim: int, reverse: bool, deterministic: bool, dtype: Any = None, offsets: Any = None) -> Any:
        return run(x, Along(dim, reverse, deterministic, offsets), dtype)

    return body


def _sums_like(x: Any, dim: int, reverse: bool, deterministic: bool, dtype: Any = None, offsets: Any = None) -> Any:
    return x.new_empty(x.shape, dtype=dtype or _scan.default_sum_dtype(dtype_of(x.dtype, "x"), arrays.TORCH).as_torch())


def _states_like(a: Any, b: Any, *rest: object) -> Any:
    return b.new_empty(b.shape, dtype=_scan.recurrence_dtype(dtype_of(a.dtype, "a"), dtype_of(b.dtype, "b")).as_torch())


def _run_associative_scan(inputs: list[Any], combine: int, *along: Any) -> list[Any]:
    if combine not in _FUNCTIONS:
        raise RuntimeError("this graph holds an associative_scan of another process's `combine`; trace it again here")
    return _scan.run_associative_scan(inputs, _FUNCTIONS[combine], Along(*along))


# ---------------------------------------------------------------------------------- gradients


def _shifted(x: Any, first: float, dim: int, reverse: bool, offsets: Any) -> Any:
    """What a scan of `x` has met one step before each place, or `first` where a sequence starts."""
    if not x.dim():
        return torch.full_like(x, first)
    return x.roll(-1 if reverse else 1, dim).masked_fill(_starts(x, dim, reverse, offsets), first)


def _starts(x: Any, dim: int, reverse: bool, offsets: Any) -> Any:
    """Where a scan starts a sequence, to broadcast with `x`."""
    length = x.shape[dim]
    edges = torch.zeros(length + 1, dtype=torch.bool, device=x.device)
    edges[0] = edges[-1] = True
    if offsets is not None:
        edges.index_fill_(0, offsets.long().clamp(0, length), True)
    return (edges[1:] if reverse else edges[:-1]).view(length, *[1] * (x.dim() - 1 - dim % x.dim()))


def _cumsum_backward(
    _: object, dy: Any, like: Any, offsets: Any, dim: int, reverse: bool, in_order: bool, *rest: object
) -> Any:
    dtype = None if dy.dtype == like.dtype else wide(dy, like)
    return (OPS.cumsum.default(dy, dim, not reverse, in_order, dtype, offsets),)


def _cumprod_backward(
    _: object, dy: Any, x: Any, y: Any, offsets: Any, dim: int, reverse: bool, in_order: bool, *rest: object
) -> Any:
    """The product of the earlier elements, times the sum of `dy` under the products of the later ones."""
    dtype = wide(x, y)
    x = x.to(y.dtype).to(dtype)
    if y.dtype != dtype:  # which has lost range and digits
        y = OPS.cumprod.default(x, dim, reverse, in_order, None, offsets)
    gates, before = _shifted(x, 0, dim, not reverse, offsets), _shifted(y, 1, dim, reverse, offsets)
    after = OPS.cumprod_recurrence.default(gates, dy.to(dtype), dim, not reverse, in_order, offsets)
    vanishes = (before == 0) & after.isinf() | before.isinf() & (after == 0)
    return (before.masked_fill(vanishes, 0) * after.masked_fill(vanishes, 0),)


def _logcumsumexp_backward(
    _: object, dy: Any, x: Any, y: Any, offsets: Any, dim: int, reverse: bool, in_order: bool
) -> Any:
    """Element t has the weight exp(x[t] - y[s]) in result s, which is exp(x[t] - y[t]) times gates of at most 1."""
    if x.dtype != wide(x):  # the exponentials would magnify the rounding of `y`
        y = OPS.logcumsumexp.default(x := x.float(), dim, reverse, in_order, offsets)

    def share(part: Any, whole: Any, is_none: Any) -> Any:
        return (part - whole).masked_fill(part.isinf() & (part == whole), 0).masked_fill(is_none, -math.inf).exp()

    next_x, next_y = (_shifted(each, math.inf, dim, not reverse, offsets) for each in (x, y))
    sums = OPS.linear_recurrence.default(share(y, next_y, next_x == math.inf), dy, dim, not reverse, in_order, offsets)
    return (share(x, y, x == -math.inf) * sums,)


def _recurrence_backward(
    needed: Sequence[bool], dh: Any, a: Any, h: Any, offsets: Any, dim: int, reverse: bool, in_order: bool
) -> Any:
    if not torch.is_grad_enabled():
        db, da = OPS.linear_recurrence_backward.default(dh, a, h, dim, reverse, in_order, offsets)
        return da if needed[0] else None, db
    gates = _shifted(a, 0, dim, not reverse, offsets)
    db = OPS.linear_recurrence.default(gates, dh, dim, not reverse, in_order, offsets)
    started = db.masked_fill(_starts(h, dim, reverse, offsets), 0) if h.dim() else torch.zeros_like(db)
    return started * _shifted(h, 0, dim, reverse, offsets) if needed[0] else None, db


def _cummax_backward(_: object, dy: Any, x: Any, offsets: Any, dim: int, reverse: bool, in_order: bool) -> Any:
    if not x.dim():
        return (dy,)
    ages = OPS.cummax_ages.default(x.detach(), dim, reverse, offsets)
    return (OPS.cummax_backward.default(dy.to(wide(dy)), ages, dim, reverse),)


def _ages(x: Any, dim: int, reverse: bool, offsets: Any = None) -> Any:
    """How many steps ago the scan met each of its results: as in torch, the last element that equals it or is NaN.

    This is an operator so that torch.compile cannot compare an `x` that it has left unrounded.
    """
    x = x.half() if x.element_size() == 1 else x  # torch cannot compare 8-bit floats
    is_peak = (x == _scan.run_cummax(x, Along(dim, reverse, offsets=offsets))) | x.isnan()
    steps = _places(x, dim, _age_dtype(x, dim))
    steps = steps.flip(0) if reverse else steps
    return (steps - _scan.run_cummax(torch.where(is_peak, steps, 0), Along(dim, reverse))).contiguous()


def _age_dtype(x: Any, dim: int) -> Any:
    return torch.int32 if x.shape[dim] < 2**31 else torch.int64


def _places(x: Any, dim: int, dtype: Any) -> Any:
    """The index along `dim`, to broadcast with `x`."""
    return torch.arange(x.shape[dim], dtype=dtype, device=x.device).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


def _sum_at_peaks(dy: Any, ages: Any, dim: int, reverse: bool) -> Any:
    sums = dy.clone(memory_format=torch.contiguous_format)
    _gradients.sum_segments(sums, ages, dim, reverse)
    return sums.masked_fill_(ages != 0, 0)


def _spread_from_peaks(_: object, gradient: Any, ages: Any, dim: int, reverse: bool) -> tuple[Any, ...]:
    """The transpose of `_sum_at_peaks`."""
    return gradient.gather(dim, _places(ages, dim, torch.int64) + (ages if reverse else -ages)), None


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*map(stand_in, inputs[0]))


def _associative_scan_backward(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
    refused = OPS.associative_scan_backward.default([each for each in gradients if each is not None], ctx.saved_tensors)
    return refused, *[None] * 5


def _refuse_backward(*tensors: Any) -> NoReturn:
    """An operator, so that torch.compile can trace the backward pass, and only running it fails."""
    raise RuntimeError(
        "pytile.ops.associative_scan has no gradient, and this backward pass goes through it. Use linear_recurrence, "
        "or call it in a torch.autograd.Function; if no gradient is meant to pass, detach() its inputs"
    )


define(f"cumsum(Tensor x, {_ALONG}, ScalarType? dtype=None, {_OFFSETS})", _with_dtype(_scan.run_cumsum), _sums_like)
define(f"cumprod(Tensor x, {_ALONG}, ScalarType? dtype=None, {_OFFSETS})", _with_dtype(_scan.run_cumprod), _sums_like)
define(f"cummax(Tensor x, {_ALONG}, {_OFFSETS})", lambda x, *along: _scan.run_cummax(x, Along(*along)))
define(
    f"cummax_ages(Tensor x, int dim, bool reverse, {_OFFSETS})",
    _ages,
    lambda x, dim, *_: x.new_empty(x.shape, dtype=_age_dtype(x, dim)),
)
define("cummax_backward(Tensor dy, Tensor ages, int dim, bool reverse)", _sum_at_peaks)
define(f"logcumsumexp(Tensor x, {_ALONG}, {_OFFSETS})", lambda x, *along: _scan.run_logcumsumexp(x, Along(*along)))
define(
    f"linear_recurrence(Tensor a, Tensor b, {_ALONG}, {_OFFSETS})",
    lambda a, b, *along: _scan.run_linear_recurrence(a, b, Along(*along)),
    _states_like,
)
define(
    f"cumprod_recurrence(Tensor a, Tensor b, {_ALONG}, {_OFFSETS})",
    lambda a, b, *along: _scan.run_linear_recurrence(a, b, Along(*along), PRODUCT_GRADIENT),
    _states_like,
)
define(
    f"linear_recurrence_backward(Tensor dh, Tensor a, Tensor h, {_ALONG}, {_OFFSETS}) -> (Tensor, Tensor)",
    lambda dh, a, h, *along: tuple(_scan.linear_recurrence_backward(dh, a, h, Along(*along))),
    lambda dh, a, *_: (like_first(dh), like_first(a)),
)
define(
    f"associative_scan(Tensor[] inputs, int combine, {_ALONG}, Tensor? offsets) -> Tensor[]",
    _run_associative_scan,
    lambda inputs, *_: [*map(like_first, inputs)],
)
define(
    "associative_scan_backward(Tensor[] gradients, Tensor[] inputs) -> Tensor[]",
    _refuse_backward,
    lambda gradients, inputs: [*map(like_first, inputs)],
)

define_gradient("cumsum", _cumsum_backward, lambda y, x, offsets: (stand_in(x), offsets))
define_gradient("cumprod", _cumprod_backward, lambda y, x, offsets: (x, y, offsets))
define_gradient("cummax", _cummax_backward, lambda y, x, offsets: (x, offsets))
define_gradient("cummax_backward", _spread_from_peaks, lambda dx, dy, ages: (ages,))
define_gradient("logcumsumexp", _logcumsumexp_backward, lambda y, x, offsets: (x, y, offsets))
for _name in ("linear_recurrence", "cumprod_recurrence"):
    define_gradient(_name, _recurrence_backward, lambda h, a, b, offsets: (a, h, offsets))
torch.library.register_autograd("pytile::associative_scan", _associative_scan_backward, setup_context=_remember_inputs)
