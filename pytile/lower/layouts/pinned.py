"""Run each loop that the program has pinned on the threads that it names.

    for i, j in Parallel(8, 24), by a table:   ->   for i, j in Parallel(8, 24), in the digits that fit it:

Where no digits fit the loop's own axes, each thread works out its points from its index:

                                               ->   for slot, t in Parallel(3, 64): i, j = ...
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from pytile import ir
from pytile.core.layout import Sweep, split
from pytile.core.thread_map import ThreadMap
from pytile.errors import CompileError, Loc
from pytile.ir import Expr, Stmt
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass

# From a thread and a turn: the point, and whether there is one.
Inverse = Callable[[Expr, Expr], tuple[list[Expr], Expr]]


def check_threads(pin: ThreadMap, loc: Loc | None, ctx: Context) -> None:
    if pin.thread_count > ctx.user_threads:
        raise CompileError(
            f"this layout uses {pin.thread_count} threads, and the {'warp role' if ctx.role else 'block'} has "
            f"{ctx.user_threads}; take its thread modulo that, or give the kernel more",
            loc,
        )


@lowering_pass(requires="async_tiles", provides="pinned_loops", on=ir.Parallel, per_role=True)
def fit_pinned_loops(body: ir.Body, ctx: Context) -> ir.Body:
    def fit(loop: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(loop, ir.Parallel):
            return None
        if not isinstance(pin := loop.layout, ThreadMap):
            return (loop,)
        check_threads(pin, loop.loc, ctx)
        digits = pin.layout(ctx.threads)
        return (replace(loop, layout=digits) if digits else _by_thread(loop, pin, ctx),)

    return visit.rewrite(body, fit)


def _by_thread(loop: ir.Parallel, pin: ThreadMap, ctx: Context) -> ir.Parallel:
    """One replica is enough here, since the loop reaches its fragments through shared memory."""
    pin = ThreadMap.of(pin.threads[..., :1], pin.slots)
    if not (found := _from_digits(pin, ctx) or _from_bits(pin)):
        raise CompileError(
            "no formula finds each thread's points under this layout; make its thread of the indices' digits, by "
            "+, *, // and % with constants, or of their bits, by ^",
            loop.loc,
        )
    turns, inverse = found

    def at(place: tuple[Expr, ...]) -> ir.Body:
        point, exists = inverse(place[1], place[0])
        values = {var: ir.cast(ctx.facts.simplify(each), var.dtype) for var, each in zip(loop.vars, point, strict=True)}
        inside = ir.all_of(exists, *map(ir.less, point, loop.extents))
        return build.when(ctx.facts.simplify(inside), visit.substitute_in(loop.body, values))

    swept = build.parallel(ctx, (turns, ctx.user_threads), at, loop.loc)
    return replace(
        loop, vars=swept.vars, extents=swept.extents, body=swept.body, layout=Sweep((1, 0), 0, 1, ctx.user_threads)
    )


def _from_digits(pin: ThreadMap, ctx: Context) -> tuple[int, Inverse] | None:
    """Digits of the axes, or of the point's number in some order of them."""
    rank = len(pin.shape)
    ways = itertools.chain([(range(rank), False)], ((order, True) for order in itertools.permutations(range(rank))))
    for order, is_flat in itertools.islice(ways, 25):
        turned = pin.transposed(order)
        if digits := (turned.reshaped([math.prod(pin.shape)]) if is_flat else turned).digits(ctx.user_threads):
            break
    else:
        return None

    def inverse(thread: Expr, turn: Expr) -> tuple[list[Expr], Expr]:
        place = [*map(ir.as_index, digits.coordinates(thread, split(turn, [each.extent for each in digits.slots])))]
        exists = ir.all_of(*map(ir.less, place, digits.shape))
        place = split(place[0], turned.shape[::-1])[::-1] if is_flat else place
        return [place[order.index(axis)] for axis in range(rank)], exists

    return digits.slot_count, inverse


def _from_bits(pin: ThreadMap) -> tuple[int, Inverse] | None:
    """Each bit of a thread and a turn flips some bits of the point's number, as in a swizzle."""
    numbers, count = pin.turns.reshape(-1), pin.thread_count
    flips = {bit: int(numbers[1 << bit] ^ numbers[0]) for bit in range((len(numbers) - 1).bit_length())}
    rebuilt = np.full_like(numbers, numbers[0])
    for bit, flip in flips.items():
        rebuilt ^= (np.arange(len(numbers)) >> bit & 1) * flip
    if len(numbers) != math.prod(pin.shape) or (rebuilt != numbers).any():
        return None

    def inverse(thread: Expr, turn: Expr) -> tuple[list[Expr], Expr]:
        number: Expr = ir.const(int(numbers[0]))
        for bit, flip in flips.items():
            number = ir.op("bitxor", number, (turn * count + thread) // (1 << bit) % 2 * flip)
        return split(number, pin.shape[::-1])[::-1], ir.less(thread, count)

    return len(pin.turns), inverse
