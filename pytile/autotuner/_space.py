"""The values that each marked argument may take: those that the user lists, or a ladder around its default.

A ladder suits what the argument does, and never its name: the function is traced with another value, to see whether
that sets the threads of a block or the stages of a pipeline.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pytile import ir
from pytile.irtools import visit
from pytile.target import MAX_THREADS, WARP, WARPGROUP, Target

Config = dict[str, Any]
Point = tuple[int, ...]  # a position on each axis

_REACH = 16  # a ladder goes from the default divided by this, to the default times this
_STAGES = 1, 2, 3, 4, 5, 6, 8
_MOST_WARPGROUPS = 4  # with more, a thread has too few registers for a GEMM


class Marks(NamedTuple):
    """What the user says. `start` has the first value of each argument, and `listed` all the values of some."""

    start: Config
    listed: dict[str, tuple[Any, ...]]
    budget: float

    @staticmethod
    def of(vary: Mapping[str, tuple[Any, ...] | None], defaults: Mapping[str, Any], budget: float) -> Marks:
        listed = {name: values for name, values in vary.items() if values is not None}
        start = {name: defaults.get(name) for name in vary}
        for name, values in listed.items():
            if name in defaults and (at := position(values, defaults[name])) is not None:
                start[name] = values[at]
            else:
                start[name] = sorted(values)[(len(values) - 1) // 2] if _are_sizes(values) else values[0]
        return Marks(start, listed, budget)


class Axis(NamedTuple):
    name: str
    values: tuple[Any, ...]
    is_minor: bool = False  # it matters little until the others are right, as with stages

    @property
    def scale(self) -> list[float] | None:
        """Where the values lie, such that like distances make like differences. None if they have no order."""
        return [math.log2(max(value, 0.5)) for value in self.values] if _are_sizes(self.values) else None


class Space(NamedTuple):
    axes: tuple[Axis, ...]
    start: Point

    @staticmethod
    def of(marks: Marks, trace: Callable[[Config], ir.Program | None], target: Target) -> Space:
        """`trace` gives None for a configuration that the function refuses."""
        axes = []
        for name, first in marks.start.items():
            listed = marks.listed.get(name, ())
            use = _use_of(name, marks.start, trace) if _are_sizes([first, *listed]) and len(listed) != 1 else _Use()
            values = listed or _ladder(first, use, target)
            axes.append(Axis(name, tuple(sorted(set(values)) if _are_sizes(values) else values), use.sets_stages))
        return Space(tuple(axes), tuple(position(axis.values, marks.start[axis.name]) or 0 for axis in axes))

    def config(self, point: Point) -> Config:
        return {axis.name: axis.values[at] for axis, at in zip(self.axes, point)}


def samples(choices: Sequence[Config] | Marks) -> Sequence[Config]:
    """Configurations that between them set every tunable argument."""
    return [choices.start] if isinstance(choices, Marks) else choices


def position(values: Sequence[Any], value: object) -> int | None:
    """As for static arguments, 1 and True differ."""
    same = (at for at, each in enumerate(values) if each is value)
    equal = (at for at, each in enumerate(values) if type(each) is type(value) and (each == value) is True)
    return next(itertools.chain(same, equal), None)


def has_ladder(default: object) -> bool:
    return type(default) in (int, bool) and default >= 0  # type: ignore[operator]


def _are_sizes(values: Sequence[Any]) -> bool:
    return all(type(value) is int and value >= 0 for value in values)


class _Use(NamedTuple):
    threads: int = 0  # of a block, for each unit of the argument; 0 if it does not set them
    has_gemm: bool = False  # of that block
    sets_stages: bool = False


def _use_of(name: str, start: Config, trace: Callable[[Config], ir.Program | None]) -> _Use:
    values = dict.fromkeys((start[name], 2 * start[name] or 2, start[name] // 2))
    traced = ((value, visit.walk(program.body)) for value in values if (program := trace({**start, name: value})))
    (first, ours), (second, theirs) = next(traced, (0, [])), next(traced, (0, []))
    for a, b in zip(_of_kind(ours, ir.Kernel), _of_kind(theirs, ir.Kernel)):
        threads = math.prod(a.threads)
        if first and threads % first == 0 and threads * second == math.prod(b.threads) * first:
            return _Use(threads // first, visit.contains(a.body, ir.Gemm))
    loops = zip(_of_kind(ours, ir.For), _of_kind(theirs, ir.For))
    return _Use(sets_stages=any((a.stages, b.stages) == (first, second) for a, b in loops))


def _ladder(default: int, use: _Use, target: Target) -> Sequence[int]:
    if type(default) is bool:
        return False, True
    if use.threads:
        counts = [WARPGROUP * (groups + 1) for groups in range(_MOST_WARPGROUPS)]
        counts = counts if use.has_gemm and target.has_wgmma else list(_sizes(WARP, MAX_THREADS))
        return [default, *(count // use.threads for count in counts if count % use.threads == 0)]
    if use.sets_stages:
        return [default, *_STAGES]
    least, most = max(default // _REACH, 1), max(default, 1) * _REACH
    sizes = [size for size in _sizes(least, most) if size & (size - 1) == 0 or size % WARP == 0 or default < WARP]
    if default and default not in sizes:  # its halves and doubles may be all that divide some extent
        powers = [1 << step for step in range(_REACH.bit_length())]
        sizes += [default * power for power in powers] + [default // power for power in powers if default % power == 0]
    return [default, *sizes]


def _sizes(least: int, most: int) -> Iterator[int]:
    """The powers of two, and the numbers halfway between them."""
    return (size for step in range(most.bit_length()) for size in (1 << step, 3 << step) if least <= size <= most)


def _of_kind(stmts: Sequence[ir.Stmt], kind: type[Any]) -> list[Any]:
    return [stmt for stmt in stmts if isinstance(stmt, kind)]
