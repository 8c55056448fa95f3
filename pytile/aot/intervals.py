"""A variant's proof as data: the steps by which `ranges` gets from a call's scalars to the ranges that it assumes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.errors import ArgumentError, Loc
from pytile.irtools.arith import Range
from pytile.irtools.proofs import Proof
from pytile.lower.widening import ranges

_REMEMBERED_CALLS = 1024


class Step(NamedTuple):
    """A rule, the earlier steps that it takes, and its constants. "argument" and "range" take none."""

    rule: str
    operands: tuple[int, ...]
    constants: tuple[Any, ...]


class Limit(NamedTuple):
    """The range within which that of a step must lie."""

    step: int
    bounds: Range
    loc: Loc | None


class Intervals(NamedTuple):
    arguments: tuple[ir.Var, ...]
    steps: Sequence[Step]
    limits: Sequence[Limit]

    def refusal(self, limit: Limit | None, values: Sequence[object]) -> ArgumentError:
        return ranges.past_64_bits(self.arguments, values, limit.loc if limit else None)

    def proof(self) -> Proof:
        @functools.lru_cache(_REMEMBERED_CALLS)
        def broken(*values: int) -> Limit | None:
            found: list[Range] = []
            for rule, operands, constants in self.steps:
                if rule == "argument":
                    found.append((values[constants[0]],) * 2)
                else:
                    found.append(RULES[rule](*(found[at] for at in operands), *constants))
            return next((each for each in self.limits if not ranges.within(found[each.step], each.bounds)), None)

        return Proof(
            self.arguments, lambda *values: not broken(*values), lambda *values: self.refusal(broken(*values), values)
        )


def _operated(a: Range, b: Range, name: str, dtype: Any, *flags: bool) -> Range:
    return ranges.operated(a, b, name, dtypes.lookup(dtype) or dtypes.int64, *flags)


RULES: dict[str, Callable[..., Range]] = {
    "range": lambda low, high: (int(low), int(high)),
    "hull": ranges.hull,
    "counted": ranges.counted,
    "compared": ranges.compared,
    "operated": _operated,
}


def record(proof: Proof) -> Intervals:
    assumptions, readings, scalars = proof.grounds
    steps: dict[Step, _Later] = {}
    known: dict[ir.Var, Any] = {var: _add(steps, "argument", (), (at,)) for at, var in enumerate(scalars)}
    recorders = {each.data: _Recorder(steps, readings, known, each.data) for each in assumptions}
    limits = [
        Limit(_as_step(steps, recorders[each.data].of(each.reading)), each.limits, loc)
        for each, loc in assumptions.items()
    ]
    return Intervals(proof.arguments, list(steps), list(dict.fromkeys(limits)))


class _Later(int):
    """In place of a range that depends on the call: the number of the step that finds it."""


class _Recorder(ranges.Ranges):
    def __init__(self, steps: dict[Step, _Later], *rest: Any) -> None:
        super().__init__(*rest)
        self._steps = steps

    def _apply(self, rule: Callable[..., Range], *operands: object) -> Any:
        given = [each for each in operands if isinstance(each, (tuple, _Later))]
        if not any(isinstance(each, _Later) for each in given):
            return rule(*operands)
        earlier = [_as_step(self._steps, each) for each in given]
        if rule is ranges.hull:  # of two at a time
            return functools.reduce(lambda *pair: _add(self._steps, "hull", pair, ()), earlier)
        return _add(self._steps, rule.__name__, tuple(earlier), operands[len(given) :])


def _add(steps: dict[Step, _Later], rule: str, operands: tuple[int, ...], constants: tuple[Any, ...]) -> _Later:
    return steps.setdefault(Step(rule, operands, constants), _Later(len(steps)))


def _as_step(steps: dict[Step, _Later], bounds: Any) -> _Later:
    return bounds if isinstance(bounds, _Later) else _add(steps, "range", (), bounds)
