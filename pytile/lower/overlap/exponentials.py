"""Take a shorter way to the exponentials whose last bits a wgmma's narrow operand has no room for.

    p[i, j] = exp2(s[i, j] * c - m[i] * c)     ->     p[i, j] = squared_exp2(s[i, j] * (c / 2) - m[i] * (c / 2))

The hardware's exponential flushes subnormal results. So exp2f compares, halves the exponent if it is low, and squares
the result then: four instructions. To halve and square always takes two, keeps the subnormals, and is right to 5 units
of float32's last place where exp2f is to 2. Only exponents that come from a GEMM's sums are taken, for those have been
rounded often already. A power of two that a program makes from an integer stays exact.

The instruction alone will do where no result can show that subnormals became zero. That is so if they are only rounded
to float16. It is so for a softmax's weights too, which are also summed: their exponents are taken from a row's maximum,
so the sum has a term that is 2^126 times theirs. A maximum that starts from a value of the program's own gives no such
term, nor does one that is taken before the scores are masked, nor another row's.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Body, Buffer, Expr, Stmt
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.overlap.tasks import cycles, starts_afresh, users_of
from pytile.lower.passes import lowering_pass

_Rows = tuple[int | None, ...]  # the axes of a tile that a reduction keeps
_FACTORS = {"exp2": 1.0, "exp": math.log2(math.e)}
_TO_WHOLE_NUMBERS = "floor", "ceil", "trunc", "rint"
_LEAST_CYCLES = 128  # of a loop that is worth it
_LOW = -1e4  # or less, as the start of a maximum, stands for minus infinity
_MAXIMA = "max", "max_nan"
_FLUSHES = "flushed_exp2"
_FLUSHED = "the exponential makes zeros of subnormals, which neither float16 nor a softmax's sum could show"
_SQUARED = "the exponential is right to a few units of float32's last place, since a GEMM rounds it further"


@lowering_pass(requires="fission", provides="exponentials", on=ir.Gemm, switches="short_exponentials", per_role=True)
def shorten_exponentials(body: Body, ctx: Context) -> Body:
    def shorten(loop: Stmt) -> Body | None:
        if not isinstance(loop, ir.For) or not any(isinstance(stmt, ir.Gemm) for stmt in loop.body):
            return None
        outside = visit.accesses(visit.rewrite(body, lambda stmt: () if stmt is loop else None))
        read = {ctx.origins.get(access.buffer, access.buffer) for access in outside if access.reads}
        return (visit.map_bodies(loop, lambda stmts: _shortened(visit.rewrite(stmts, shorten), read, given, ctx)),)

    given = _given_maxima(body)
    return body if ctx.options.fast_math else visit.rewrite(body, shorten)


def _given_maxima(body: Body) -> set[Stmt]:
    """The stores of a maximum that may be a constant or a tensor's element, and so lie far above every sum."""
    holders, found = set[Buffer](), set[Stmt]()

    def is_given(value: Expr) -> bool:
        value = _without_factor(value)[0]
        if isinstance(value, ir.Op):
            return value.name in (*_MAXIMA, "cast") and any(map(is_given, value.args))
        if isinstance(value, ir.Load):
            return value.buffer.scope == "global" or value.buffer in holders
        return isinstance(value, ir.Const) and value.value > _LOW

    for stmt in visit.walk(body):
        if isinstance(stmt, ir.Store) and is_given(stmt.value):
            holders.add(stmt.buffer)
            found.add(stmt)
        elif isinstance(stmt, (ir.Store, ir.Gemm)):
            holders -= visit.written([stmt])
    return found


def _shortened(body: Body, read_outside: set[Buffer], given: set[Stmt], ctx: Context) -> Iterator[Stmt]:
    """`summed` follow from a GEMM's sums, and `peaks` are maxima of such, each times some factor.

    The `compared` have gone into a maximum as they now stand, one for each of their rows.
    """
    narrowed, summed, compared, peaks = _narrowed(body), set[Buffer](), dict[Buffer, _Rows](), dict[Buffer, float]()
    for at, stmt in enumerate(body):
        store = build.as_one_store(stmt.body) if isinstance(stmt, ir.Parallel) else None
        is_large = isinstance(stmt, ir.Parallel) and cycles([stmt], ctx) >= _LEAST_CYCLES
        if store and isinstance(stmt, ir.Parallel) and stmt in narrowed and is_large:
            power = store.value.args[0] if _is_rounding(store.value) and isinstance(store.value, ir.Op) else store.value
            flushes = power is not store.value or (
                store.buffer not in read_outside
                and (rows := _relative_rows(power, store, compared, peaks)) is not None
                and _are_weights(body, at, store.buffer, rows, ctx)
            )
            value = visit.transform(store.value, partial(_short, summed=summed, flushed=power if flushes else None))
            if value != store.value:
                ctx.remark("short-exponential", stmt.loc, _FLUSHED if _flushes(value) else _SQUARED)
                stmt = replace(stmt, body=(replace(store, value=value),))
        written = visit.written([stmt])
        if isinstance(stmt, ir.Gemm) or any(_follows(value, summed) for value in visit.expressions([stmt])):
            summed |= {buffer for buffer in written if buffer.dtype.is_float}
        compared = {each: rows for each, rows in (compared | _compared(store)).items() if each not in written}
        is_peak = store and given.isdisjoint(visit.walk([stmt])) and _keeps_rows(store, peaks)
        factor = _peak_factor(store.value, summed, peaks) if store and is_peak else None
        peaks = {each: old for each, old in peaks.items() if each not in written}
        peaks |= dict.fromkeys(written, factor) if factor else {}
        yield stmt


def _follows(value: Expr, summed: set[Buffer]) -> bool:
    """Whether a value comes from a GEMM's sums, other than by way of a whole number."""
    if isinstance(value, ir.Load):
        return value.buffer in summed
    if not isinstance(value, ir.Op) or not value.dtype.is_float or value.name in _TO_WHOLE_NUMBERS:
        return False
    return any(_follows(arg, summed) for arg in value.args)


def _rows(some: tuple[Expr, ...], every: tuple[Expr, ...]) -> _Rows:
    """The places of some indices among those of a tile."""
    return tuple(every.index(index) if index in every else None for index in some if index.variables)


def _compared(store: ir.Store | None) -> dict[Buffer, _Rows]:
    if not store:
        return {}
    maxima = (node for node in visit.nodes(store.value) if isinstance(node, ir.Op) and node.name in _MAXIMA)
    loads = (arg for node in maxima for arg in node.args if isinstance(arg, ir.Load))
    return {load.buffer: _rows(store.indices, load.indices) for load in loads}


def _keeps_rows(store: ir.Store, peaks: Mapping[Buffer, float]) -> bool:
    own = _rows(store.indices, store.indices)
    return all(
        _rows(each.indices, store.indices) == own for each in visit.elements(store.value) if each.buffer in peaks
    )


def _flushes(value: Expr) -> bool:
    return any(isinstance(node, ir.Op) and node.name == _FLUSHES for node in visit.nodes(value))


def _peak_factor(value: Expr, summed: set[Buffer], peaks: Mapping[Buffer, float]) -> float | None:
    """If a value is a maximum of sums times a constant, that constant. A choice may put a number in its place."""
    value, factor = _without_factor(value)
    if isinstance(value, ir.Load):
        return factor * peaks[value.buffer] if value.buffer in peaks else None
    if not isinstance(value, ir.Op):
        return None
    if value.name == "select" and len(sides := [arg for arg in value.args[1:] if not isinstance(arg, ir.Const)]) == 1:
        return (inner := _peak_factor(sides[0], summed, peaks)) and factor * inner
    is_maximum = value.name in _MAXIMA and all(isinstance(arg, ir.Load) for arg in value.args)
    return factor if is_maximum and not summed.isdisjoint(value.loaded) else None


def _is_rounding(value: Expr) -> bool:
    return isinstance(value, ir.Op) and value.name == "cast" and value.dtype is dtypes.float16


def _relative_rows(
    power: Expr, store: ir.Store, compared: Mapping[Buffer, _Rows], peaks: Mapping[Buffer, float]
) -> _Rows | None:
    """If an exponent is `s - peak`, or both times the same positive constant: the rows that have a peak each."""
    exponent = power.args[0] if isinstance(power, ir.Op) and power.name in _FACTORS else power
    exponent, outer = _without_factor(exponent)
    if not isinstance(exponent, ir.Op) or exponent.name != "sub":
        return None
    score, factor = _without_factor(exponent.args[0])
    if not isinstance(score, ir.Load) or score.indices != store.indices or factor * outer <= 0:
        return None
    rows, subtracted = compared.get(score.buffer, (None,)), visit.elements(exponent.args[1])
    is_own = all(_rows(each.indices, score.indices) == rows for each in subtracted if each.buffer in peaks)
    return rows if is_own and None not in rows and _peak_factor(exponent.args[1], set(), peaks) == factor else None


def _without_factor(value: Expr) -> tuple[Expr, float]:
    if isinstance(value, ir.Op) and value.name == "mul":
        for term, factor in (value.args, value.args[::-1]):
            if isinstance(factor, ir.Const):
                return term, factor.value
    return value, 1


def _are_weights(body: Body, at: int, fragment: Buffer, rows: _Rows, ctx: Context) -> bool:
    """Whether what a loop's statement leaves in a fragment is only rounded to float16, and summed along its rows."""

    def is_blind(stmt: Stmt) -> bool:
        store = build.as_one_store(stmt.body) if isinstance(stmt, ir.Parallel) else None
        if not store or not isinstance(value := store.value, ir.Op) or not isinstance(value.args[-1], ir.Load):
            return False
        is_sum = value.name == "add" and value.args[0] == ir.Load(store.buffer, store.indices)
        return _is_rounding(value) or (
            is_sum and len(rows) < len(fragment.shape) and _rows(store.indices, value.args[-1].indices) == rows
        )

    is_own = fragment.scope == "fragment" and starts_afresh(body, fragment, ctx)
    return is_own and all(is_blind(body[user]) for user in users_of(fragment, body, ctx) if user > at)


def _narrowed(body: Body) -> set[Stmt]:
    """The statements whose results flow into a later GEMM's operand of 16 bits or fewer."""
    operands: set[Buffer] = set()
    found: set[Stmt] = set()
    for stmt in reversed(body):
        if isinstance(stmt, ir.Gemm):
            operands |= {region.buffer for region in (stmt.a, stmt.b) if region.buffer.dtype.bytes <= 2}
        elif not operands.isdisjoint(visit.written([stmt])):
            operands |= visit.loaded(*visit.expressions([stmt]))
            found.add(stmt)
    return found


def _short(node: Expr, summed: set[Buffer], flushed: Expr | None) -> Expr:
    if not isinstance(node, ir.Op) or node.name not in _FACTORS or node.dtype is not dtypes.float32:
        return node
    if not _follows(node, summed):
        return node
    exponent, factor = node.args[0], _FACTORS[node.name] / (1 if node == flushed else 2)
    if factor != 1:
        scaled = _scaled(exponent, factor) if factor == 0.5 else None
        exponent = scaled or ir.op("mul", exponent, ir.const(factor, node.dtype))
    return ir.op(_FLUSHES if node == flushed else "squared_exp2", exponent)


def _scaled(value: Expr, factor: float) -> Expr | None:
    """A value times a power of two, if its own constants can take the factor."""
    if isinstance(value, ir.Const):
        return ir.const(value.value * factor, value.dtype)
    if not isinstance(value, ir.Op):
        return None
    if value.name == "mul":
        a, b = value.args
        if scaled := _scaled(b, factor):
            return ir.op("mul", a, scaled)
        return (scaled := _scaled(a, factor)) and ir.op("mul", scaled, b)
    if value.name in ("add", "sub", "select"):
        *tests, a, b = value.args
        sides = _scaled(a, factor), _scaled(b, factor)
        if any(sides):  # the other is most often a row's own, and is scaled once
            plain = (ir.op("mul", side, ir.const(factor, value.dtype)) for side in (a, b))
            return ir.op(value.name, *tests, *(side or other for side, other in zip(sides, plain, strict=True)))
    return None
