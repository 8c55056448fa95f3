"""Check the arguments of attention, choose its kernels and launch them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pytile.core import dtypes
from pytile.errors import ArgumentError
from pytile.ops import _attention_backward as backward
from pytile.ops import _attention_forward as forward
from pytile.ops import _attention_hopper as hopper
from pytile.ops import _mods
from pytile.ops._arrays import dense, empty_like, hopper_sm_count, require_flag, require_number, target_of
from pytile.ops._attention_forms import Form
from pytile.runtime import arrays
from pytile.runtime.library import Array, dense_strides
from pytile.target import VECTOR_BYTES, WIDE_ELEMENTS

_DTYPES = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)
_AXES = {False: "batch, heads, sequence, head size", True: "batch, sequence, heads, head size"}
_LEAST_SCALE = 1e-30  # that is sure to stay positive in a kernel
_MOST_KEPT_BITS = 1 << 29


class Options(NamedTuple):
    """A query sees `back` keys before its own place and `ahead` after it, or all if that is None."""

    scale: float | None
    back: int | None
    ahead: int | None
    aligns_ends: bool
    tokens_first: bool
    deterministic: bool
    score_mod: str
    mask_mod: str


def checked_options(
    causal: Any, scale: Any, window: Any, align: Any, layout: Any, deterministic: Any, score_mod: str, mask_mod: str
) -> Options:
    """torch.compile traces this."""
    back = ahead = None
    if window is not None:
        is_pair = isinstance(window, (tuple, list)) and len(window) == 2
        if not is_pair or not all(
            each is None or (isinstance(each, numbers.Integral) and int(each) >= 0) for each in window
        ):
            raise ArgumentError(
                f"`window` must be a pair: how many keys a query sees before its own place, and how many after it, "
                f"each at least 0 or None for all; not {window!r}"
            )
        back, ahead = (None if each is None else int(each) for each in window)
    for name, value, choices in ("align", align, ("start", "end")), ("layout", layout, ("bhsd", "bshd")):
        if not isinstance(value, str) or value not in choices:
            raise ArgumentError(f"`{name}` must be {choices[0]!r} or {choices[1]!r}, not {value!r}")
    scale = None if scale is None else require_number(scale, "scale")
    ahead = 0 if require_flag(causal, "causal") else ahead
    flags = align == "end", layout == "bshd", require_flag(deterministic, "deterministic")
    return Options(scale, back, ahead, *flags, score_mod, mask_mod)


def run_attention(
    q: Any, k: Any, v: Any, offsets: Any, key_offsets: Any, captured: Sequence[Any], options: Options, gives_lse: bool
) -> tuple[Any, Any, Any]:
    """The result; the log-sum-exp, or None; and with a `score_mod` what its rounding left out, or None."""
    call = _Call(q, k, v, offsets, key_offsets, captured, options)
    queries, keys, values = call.inputs
    (batch, heads, length, size), value_size = queries.shape, values.shape[3]
    out = call.allocate((batch, heads, length, value_size))
    count = 1 + bool(options.score_mod) if gives_lse else 0
    lse = [empty_like(queries, (batch, heads, length), dtypes.accumulator(queries.dtype)) for _ in range(count)]
    operands = [*call.inputs, call.heads_first(out)]
    if batch * heads * length:
        form, sm_count = call.form(operands), _hopper_sm_count(operands)
        arguments = [*(each.argument() for each in (*operands, *lse)), *call.tables()]
        if sm_count and hopper.serves(form, call.scalars[2]):
            causal, is_queued = form.is_bounded[1], form.may_part_sequences
            plan, blocks = hopper.choose_plan(batch * heads, length, size, causal, sm_count, is_queued)
            hopper.attention_kernel(form, plan, gives_lse)(*call.scalars, blocks, *arguments)
        else:
            tiles = forward.choose_plan(form, length, sm_count > 0, target_of(queries))
            kernel = forward.forward_kernel(form, tiles, gives_lse)
            kernel(*call.scalars, *arguments)
    return out.value, lse[0].value if lse else None, lse[1].value if lse[1:] else None


def run_attention_backward(
    inputs: Sequence[Any], options: Options, results: Sequence[Any], gradients: Sequence[Any], learned: Sequence[int]
) -> list[Any]:
    """The gradients of q, k and v, and of the captured arrays at `learned`. The `results` are the forward pass's."""
    if learned and options.deterministic:
        raise ArgumentError(
            "the gradient of a tensor that `score_mod` reads is summed in no fixed order; "
            "detach() it, or leave out `deterministic`"
        )
    call = _Call(*inputs, options)  # type: ignore[call-arg]
    (out, lse, rest), (dout, dlse) = results, gradients
    found = [call.allocate(each.shape) for each in call.inputs]
    given = [call.heads_first(_in_rows(value, name)) for value, name in ((out, "out"), (dout, "dout"))]
    operands = [*call.inputs, *given, *map(call.heads_first, found)]
    form, library, device = call.form(operands), found[0].library, found[0].device
    sums = [library.allocate(call.captured[at].shape, form.wide, device, zeroed=True) for at in learned]
    logs = [dense(dlse, "dlse"), *(dense(each, "lse") for each in (lse, rest)[: len(form.logs())])]
    (batch, key_heads, keys, _), sm_count = call.inputs[1].shape, _hopper_sm_count(operands)
    plan = backward.choose_plan(form, options.deterministic, batch * key_heads, keys, sm_count, target_of(found[0]))
    backward.backward_kernel(form, plan, tuple(learned))(
        *call.scalars,
        *(each.argument() for each in (*operands, *logs)),
        *call.tables(),
        *(each.argument(each.shape or (1,)) for each in sums),
    )
    return [each.value for each in (*found, *sums)]


class _Call:
    """Checked arguments. The `inputs` have their heads before their tokens, as the kernels take them."""

    def __init__(
        self, q: Any, k: Any, v: Any, offsets: Any, key_offsets: Any, captured: Sequence[Any], options: Options
    ) -> None:
        given = {name: _in_rows(value, name) for name, value in (("q", q), ("k", k), ("v", v))}
        for name, array in given.items():
            if len(array.shape) != 4:
                raise ArgumentError(f"`{name}` must have shape ({_AXES[options.tokens_first]}), not {array.shape}")
            if array.dtype not in _DTYPES or array.dtype is not given["q"].dtype:
                raise ArgumentError(f"`{name}` is {array.dtype}; q, k and v must share one of {', '.join(_DTYPES)}")
        self.options = options
        queries, keys, values = self.inputs = [self.heads_first(array) for array in given.values()]
        (batch, heads, length, size), (_, key_heads, key_length, _) = queries.shape, keys.shape
        if keys.shape[::3] != (batch, size) or (heads % key_heads if key_heads else heads):
            raise ArgumentError(
                f"`k` must have the batch and head size of `q` {given['q'].shape}, and a divisor of its heads"
            )
        if values.shape[:3] != keys.shape[:3]:
            shapes = given["k"].shape, given["v"].shape
            raise ArgumentError(f"`v` must have the shape of `k`, {shapes[0]}, but for its last axis; not {shapes[1]}")
        if length + key_length >= WIDE_ELEMENTS // 2:
            raise ArgumentError(f"`q` and `k` must have under {WIDE_ELEMENTS // 2:,} tokens between them")
        self.offsets = _checked_offsets(offsets, key_offsets, length, key_length)
        self.captured = [arrays.describe(value, "an array that a function reads") for value in captured]
        scale = max(size, 1) ** -0.5 if options.scale is None else options.scale
        if not math.isfinite(scale):
            raise ArgumentError(f"`scale` must be finite, not {scale}")
        diagonal, most = key_length - length if options.aligns_ends and not self.offsets else 0, max(length, key_length)
        self.scalars = scale, diagonal - min(options.back or 0, most), diagonal + min(options.ahead or 0, most)

    def heads_first(self, array: Array) -> Array:
        if not self.options.tokens_first:
            return array
        shape, strides = ((each[0], each[2], each[1], each[3]) for each in (array.shape, array.strides))
        value = array.value.swapaxes(1, 2) if array.library.has_views else array.value
        return array._replace(value=value, shape=shape, strides=strides)

    def allocate(self, shape: tuple[int, ...]) -> Array:
        """An array in the caller's layout."""
        batch, heads, length, size = shape
        return empty_like(self.inputs[0], (batch, length, heads, size) if self.options.tokens_first else shape)

    def form(self, operands: Sequence[Array]) -> Form:
        (queries, keys, values), options = self.inputs, self.options
        masks = math.prod(
            extent for axis, extent in enumerate(queries.shape[:2]) if _mods.reads(options.mask_mod, axis)
        )
        return Form(
            queries.dtype,
            keys.shape[3],
            values.shape[3],
            queries.shape[1] // keys.shape[1] if keys.shape[1] else 1,
            any(each.strides != dense_strides(each.shape) for each in operands),
            (options.back is not None, options.ahead is not None),
            tuple(each.dtype for each in self.offsets),
            options.aligns_ends and bool(self.offsets),
            options.score_mod,
            options.mask_mod,
            tuple((each.dtype, len(each.shape) or 1) for each in self.captured),
            bool(options.score_mod) or self.scalars[0] < _LEAST_SCALE,
            bool(options.mask_mod) and masks * queries.shape[2] * keys.shape[2] <= _MOST_KEPT_BITS,
        )

    def tables(self) -> list[Any]:
        return [each.argument(None if each.shape else (1,)) for each in (*self.offsets, *self.captured)]


def _in_rows(value: Any, name: str) -> Array:
    """The argument itself if each head is contiguous, and it neither repeats nor reverses an axis; else a copy."""
    array = arrays.describe(value, name)
    return array if array.strides[-1:] == (1,) and min(array.strides) > 0 else dense(value, name)


def _hopper_sm_count(operands: Sequence[Array]) -> int:
    """How many SMs there are, if TMA and wgmma can serve these arrays; else 0."""

    def suits(array: Array) -> bool:
        is_aligned = not any(stride * 2 % VECTOR_BYTES for stride in array.strides[:3])
        return array.dtype.bytes == 2 and array.shape[3] <= hopper.MAX_SIZE and is_aligned

    return hopper_sm_count(*operands) if all(map(suits, operands)) else 0


def _checked_offsets(offsets: Any, key_offsets: Any, length: int, key_length: int) -> list[Array]:
    """Those of the queries and of the keys, or none. On a GPU they are not read, since the host would have to wait."""
    if offsets is None:
        if key_offsets is not None:
            raise ArgumentError("`key_offsets` needs `offsets`, which cuts the queries into as many sequences")
        return []
    if key_offsets is None and length != key_length:
        raise ArgumentError(f"there are {length} queries and {key_length} keys, so `offsets` needs `key_offsets`")
    found = [dense(offsets, "offsets"), dense(offsets if key_offsets is None else key_offsets, "key_offsets")]
    for name, array, tokens in zip(("offsets", "key_offsets"), found, (length, key_length)):
        if len(array.shape) != 1 or not array.size or array.dtype not in (dtypes.int32, dtypes.int64):
            raise ArgumentError(
                f"`{name}` must be a vector of int32 or int64, the start of each sequence and then the end of the "
                f"last; not {array.dtype} of shape {array.shape}"
            )
        if array.device is None:
            edges = np.concatenate([[0], array.as_numpy(), [tokens]])
            if (edges[1:] < edges[:-1]).any():
                raise ArgumentError(f"`{name}` must lie from 0 to {tokens} and never decrease, not {edges[1:-1]}")
    if found[0].shape != found[1].shape:
        raise ArgumentError(f"`key_offsets` must have the shape of `offsets`, {found[0].shape}, not {found[1].shape}")
    return found
