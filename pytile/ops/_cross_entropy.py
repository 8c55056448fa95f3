"""Cross-entropy and its gradient. The forward pass reads the logits once; the backward pass reads and writes them once.

Each class has a *share* of a line's loss: its weight, times its smoothed probability in the target. The loss is the sum
of share * -log(softmax), and its gradient is softmax * sum(shares) - share.
"""

from __future__ import annotations

import math
import numbers
from functools import cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.ops._arrays import Lines, dense, empty_like, require_float, require_number, rounded_up
from pytile.ops._compile import compile_lazily
from pytile.ops._exponentials import exp_for, shift, summand
from pytile.runtime.library import Array
from pytile.target import VECTOR_BYTES

_THREADS, _TILE, _WIDEST = 128, 4096, 128  # elements, and columns
_WITHIN = 2, 4  # the axes of a tile along which one summary runs
_LONG_ROW, _LONG_ROW_THREADS = 1 << 15, 256


class Options(NamedTuple):
    ignore_index: int
    reduction: str
    smoothing: float

    @staticmethod
    def checked(ignore_index: Any, reduction: Any, label_smoothing: Any) -> Options:
        if not isinstance(ignore_index, numbers.Integral) or not -(2**63) <= int(ignore_index) < 2**63:
            raise ArgumentError(f"`ignore_index` must be an integer of 64 bits, not {ignore_index!r}")
        if reduction not in ("none", "mean", "sum"):
            raise ArgumentError(f'`reduction` must be "none", "mean" or "sum", not {reduction!r}')
        if not 0 <= require_number(label_smoothing, "label_smoothing") <= 1:
            raise ArgumentError(f"`label_smoothing` must be from 0 to 1, not {label_smoothing!r}")
        return Options(int(ignore_index), reduction, float(label_smoothing))


class Plan(NamedTuple):
    """All that the kernels are compiled for."""

    kind: Lines
    tile: Lines
    logits: DType
    target: DType
    weight: DType | None
    result: DType
    reduction: str
    smooths: bool
    threads: int  # of the forward pass

    @property
    def has_labels(self) -> bool:
        """Whether the target holds the classes' numbers, and not their probabilities."""
        return not self.target.is_float

    @property
    def shape(self) -> tuple[Any, ...]:
        """That of the logits as the kernels see them: with the classes last."""
        outer, classes, inner = self.kind.symbolic()
        return outer, inner, classes

    def per_line(self, dtype: DType, *more: int) -> Any:
        return T.Tensor((*self.shape[:2], *more), dtype)

    def per_class(self, dtype: DType) -> Any:
        _, inner, classes = self.shape
        return T.StridedTensor(self.shape, (classes * inner, classes if self.kind.inner else 1, inner), dtype)

    def inputs(self) -> tuple[Any, Any, Any]:
        """The annotations of the logits, the target and the weights."""
        target = self.per_line(self.target) if self.has_labels else self.per_class(self.target)
        weights = T.Tensor(self.shape[2:], self.weight) if self.weight else T.Tensor((1,), T.float32)
        return self.per_class(self.logits), target, weights

    def losses(self) -> Any:
        return self.per_line(self.result) if self.reduction == "none" else T.Tensor((1, 1), self.result)


class _Call:
    """The checked arguments."""

    def __init__(self, x: Any, target: Any, weight: Any, options: Options) -> None:
        self.x, self.target = dense(x, "input"), dense(target, "target")
        self.weight, self.options, shape = None if weight is None else dense(weight, "weight"), options, self.x.shape
        require_float(self.x, "input")
        if not shape:
            raise ArgumentError("`input` must have shape (classes,) or (batch, classes, ...), not ()")
        self.lines = outer, classes, inner = Lines.along(self.x, min(len(shape) - 1, 1))
        self.batch = shape[:1] + shape[2:] if shape[1:] else ()
        is_soft = self.target.dtype.is_float
        if self.target.shape != (shape if is_soft else self.batch) or self.target.dtype is dtypes.bool_:
            raise ArgumentError(
                f"`target` must hold integers in shape {self.batch}, or probabilities in shape {shape}; "
                f"not {self.target.dtype} in shape {self.target.shape}"
            )
        if is_soft and options.ignore_index >= 0:
            raise ArgumentError("`ignore_index` names a class's number, so `target` cannot hold probabilities")
        if self.weight and self.weight.shape != (classes,):
            raise ArgumentError(f"`weight` must have shape {(classes,)}, one for each class, not {self.weight.shape}")
        self.losses = (outer, inner) if options.reduction == "none" else (1, 1)

    def plan(self, result: DType) -> Plan:
        outer, classes, inner = self.lines
        columns = min(1 << (inner - 1).bit_length(), _WIDEST)
        length = min(rounded_up(max(classes, 1)), _TILE // columns)
        tile = Lines(1 if outer == 1 else 1 << (_TILE // (length * columns)).bit_length() - 1, length, columns)
        kinds = self.x.dtype, self.target.dtype, self.weight and self.weight.dtype, result
        threads = _LONG_ROW_THREADS if inner == 1 and classes >= _LONG_ROW else _THREADS
        return Plan(self.lines.kind(1), tile, *kinds, self.options.reduction, self.options.smoothing > 0, threads)

    def per_class(self, array: Array, is_flat: bool = False) -> Any:
        outer, classes, inner = self.lines
        if inner == 1:
            return array.argument((array.size,) if is_flat else (outer, 1, classes))
        return array._replace(shape=(outer, inner, classes), strides=(classes * inner, 1, inner))

    def inputs(self, is_flat: bool = False) -> tuple[Any, ...]:
        is_soft, scalars = self.target.dtype.is_float, (self.options.ignore_index, self.options.smoothing)
        target = self.per_class(self.target, is_flat) if is_soft else self.target.argument(self.lines[::2])
        return self.per_class(self.x, is_flat), target, self.weight and self.weight.argument(), *scalars

    def empty(self, *shape: int) -> Array:
        return empty_like(self.x, shape, dtypes.accumulator(self.x.dtype))


def run_cross_entropy(x: Any, target: Any, weight: Any, options: Options, widens: bool = False) -> tuple[Any, Any, Any]:
    """The loss, and what the backward pass needs. If it `widens`, the loss has at least 32 bits."""
    call = _Call(x, target, weight, options)
    dtype = dtypes.accumulator(call.x.dtype) if widens else call.x.dtype
    loss = empty_like(call.x, call.batch if options.reduction == "none" else (), dtype)
    summaries, divisor = call.empty(*call.lines[::2], 2), call.empty(1)
    outputs = loss.argument(call.losses), summaries.argument(), divisor.argument()
    forward_kernel(call.plan(dtype))(*call.inputs(), *outputs)
    return loss.value, summaries.value, divisor.value


def cross_entropy_backward(
    options: Options, x: Any, target: Any, weight: Any, seed: Any, summaries: Any, divisor: Any
) -> Any:
    call, gradient = _Call(x, target, weight, options), dense(seed, "seed")
    dx = empty_like(call.x)
    if dx.size:
        saved, (_, classes, inner) = (gradient.argument(call.losses), summaries, divisor), call.lines
        is_flat = inner == 1 and classes >= _TILE and classes * dx.dtype.bytes % VECTOR_BYTES != 0
        kernel = backward_kernel(call.plan(gradient.dtype), is_flat)
        kernel(*call.inputs(is_flat), *saved, call.per_class(dx, is_flat))
    return dx.value


def _pull_up(spread: Any, peak: Any, top: Any) -> Any:
    """What some shares gain as their peak rises."""
    return T.where((spread == 0) | (top == peak), 0, spread * (top - peak))


@cache
def forward_kernel(plan: Plan) -> Any:
    (outer, inner, classes), (rows, length, columns) = plan.shape, plan.tile
    (logits, targets, weights), losses, wide = plan.inputs(), plan.losses(), dtypes.accumulator(plan.logits)
    pairs, scalar, is_spread = plan.per_line(wide, 2), T.Tensor((1,), wide), plan.smooths or not plan.has_labels

    @T.prim_func
    def cross_entropy(
        x: logits,
        target: targets,
        weight: weights,
        ignored: T.int64,
        smoothing: wide,
        loss: losses,
        summaries: pairs,
        divisor: scalar,
    ) -> None:
        strips, vector = T.ceildiv(inner, columns), VECTOR_BYTES // plan.logits.bytes
        blocks = T.ceildiv(outer, rows) * strips
        parts = T.alloc_global((blocks, 2), wide)
        is_long = rows == columns == 1 and length == _TILE
        ways, most = (plan.threads, length * plan.threads // _THREADS) if is_long else (1, length)
        with T.Kernel(blocks, threads=plan.threads) as block:
            first, left = block // strips * rows, block % strips * columns

            def taking(state: Any, at: Any, size: int, stop: Any = None) -> Any:
                """The lines' summaries with `size` more classes, or with those of them that are before `stop`.

                A long row is summarised in as many `ways` as there are threads, so that they need not meet.
                """
                tile = slice(first, first + rows), slice(left, left + columns), slice(at, at + size)
                along, (peak, total, spread, pull) = (-1, ways, vector) if is_long else (1, 1, size), state
                exists = stop is None or (at + T.arange(size) < stop).reshape(along)
                values = x[tile].astype(wide).reshape(rows, columns, *along)
                masked = values if stop is None else T.where(exists, values, -math.inf)
                top = T.max(peak, masked.max(_WITHIN, keepdim=True), nan_propagate=True)
                total = total * summand(peak - shift(top)) + summand(masked - shift(top)).sum(_WITHIN, keepdim=True)
                if is_spread:  # the sums of the shares that every class has, and of those times the way up to the peak
                    shares = T.full((rows, columns, size), smoothing / classes, wide)
                    shares = shares if plan.has_labels else shares + (1 - smoothing) * target[tile]
                    shares = (shares * weight[tile[2]] if plan.weight else shares).reshape(values.shape)
                    pull += _pull_up(spread, peak, top)
                    pull += T.where(exists, shares * (shift(top) - values), 0).sum(_WITHIN, keepdim=True)
                    spread += T.where(exists, shares, 0).sum(_WITHIN, keepdim=True)
                return top, total, spread, pull

            kept = rows, columns, 1, ways, 1
            state, head = (T.full(kept, -math.inf, wide), *[T.zeros(kept, wide)] * 3), 0
            if is_long:  # it is read from its first aligned element on
                head = -first * classes % vector
                if head > 0:
                    state = taking(state, 0, ways * vector, T.min(head, classes))
            whole = T.max(classes - head, 0) // most
            for chunk in range(whole):
                state = taking(state, head + chunk * most, most)
            if head + whole * most < classes:
                state = taking(state, head + whole * most, most, classes)
            peaks, totals, spreads, pulls = (each.reshape(rows, columns, ways) for each in state)
            peak = peaks.max(2)
            total = (totals * summand(peaks - shift(peak)[..., None])).sum(2)
            if is_spread:
                spread, pull = spreads.sum(2), (pulls + _pull_up(spreads, peaks, peak[..., None])).sum(2)

            sum_of_losses = count = wide(0)
            for i, j in T.Parallel(rows, columns):
                row, column = first + i, left + j
                mass, lost = (spread[i, j], pull[i, j]) if is_spread else (0, 0)
                counts, size = row < outer and column < inner, 1.0
                if plan.has_labels:
                    label = target[row, column]
                    size = (weight[label] if plan.weight else 1) if 0 <= label < classes else math.nan
                    counts, own = counts and label != ignored, (1 - smoothing) * size
                    mass, lost = mass + own, lost + own * (peak[i, j] - x[row, column, label])
                lost = lost + mass * T.log(total[i, j]) if counts else 0
                summaries[row, column, 0], summaries[row, column, 1] = peak[i, j], mass / total[i, j]
                if plan.reduction == "none":
                    loss[row, column] = lost
                else:
                    sum_of_losses += lost
                    count += size if counts else 0
            if plan.reduction != "none":
                parts[block, 0], parts[block, 1] = sum_of_losses, count

        with T.Kernel(1, threads=1024):
            T.pdl_sync()
            sum_of_losses = count = wide(0)
            for block in T.Parallel(0 if plan.reduction == "none" else blocks):
                sum_of_losses += parts[block, 0]
                count += parts[block, 1]
            divisor[0] = count = count if plan.reduction == "mean" else 1
            if plan.reduction != "none":
                loss[0, 0] = sum_of_losses / count

    return compile_lazily(cross_entropy, fast_math=plan.logits.is_narrow_float)


@cache
def backward_kernel(plan: Plan, is_flat: bool) -> Any:
    """If it `is_flat`, blocks take aligned chunks of the whole array, wherever its long rows begin."""
    (outer, inner, classes), (rows, length, columns) = plan.shape, plan.tile
    (logits, targets, weights), losses, wide = plan.inputs(), plan.losses(), dtypes.accumulator(plan.logits)
    pairs, scalar, size = plan.per_line(wide, 2), T.Tensor((1,), wide), T.dynamic("size")
    if is_flat:
        logits, targets = T.Tensor((size,), plan.logits), targets if plan.has_labels else T.Tensor((size,), plan.target)

    @T.prim_func
    def cross_entropy_backward(
        x: logits,
        target: targets,
        weight: weights,
        ignored: T.int64,
        smoothing: wide,
        seed: losses,
        summaries: pairs,
        divisor: scalar,
        dx: logits,
    ) -> None:
        count = T.max(size // T.max(outer, 1), 1) if is_flat else classes

        def line(row: Any, column: Any) -> tuple[Any, ...]:
            """What all its classes need. A number that is no class's has made its `ratio` NaN."""
            peak, ratio = summaries[row, column, 0], summaries[row, column, 1]
            scale = wide(seed[row, column] if plan.reduction == "none" else seed[0, 0]) / divisor[0]
            label = target[row, column] if plan.has_labels else 0
            return peak, ratio, scale, label, plan.has_labels and label == ignored

        def differentiate(at: Any, own: Any, peak: Any, ratio: Any, scale: Any, label: Any, is_ignored: Any) -> None:
            if plan.has_labels:
                share = 1 - smoothing if own.dtype(label) == own else 0
            else:
                share = (1 - smoothing) * target[at]
            share = share + smoothing / count if plan.smooths else share
            share = share * weight[own] if plan.weight else share
            gradient = (exp_for(plan.logits, x[at] - peak) * ratio - share) * scale
            dx[at] = 0 if is_ignored else gradient

        if is_flat:
            with T.Kernel(T.ceildiv(size, length), threads=_THREADS) as chunk:
                start, (row, lead) = chunk * length, divmod(chunk * length, count)
                if lead + length <= count and start + length <= size:
                    first = line(row, 0)
                    for k in T.Parallel(length):
                        differentiate(start + k, lead + k, *first)
                else:  # it lies across the end of a row
                    first, second = line(row, 0), line(row + 1, 0)
                    for k in T.Parallel(length):
                        is_second = lead + k >= count
                        its = [T.Select(is_second, *pair) for pair in zip(second, first)]
                        differentiate(start + k, lead + k - count * is_second, *its)
            return

        grid = T.ceildiv(classes, length), T.ceildiv(inner, columns), T.ceildiv(outer, rows)
        with T.Kernel(*grid, threads=_THREADS) as (chunk, strip, group):
            for i, j, k in T.Parallel(rows, columns, length):
                at = group * rows + i, strip * columns + j, chunk * length + k
                differentiate(at, at[2], *line(*at[:2]))

    return compile_lazily(cross_entropy_backward, fast_math=plan.logits.is_narrow_float)
