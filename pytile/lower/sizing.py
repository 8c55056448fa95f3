"""The start of lowering alone: the choices and the refusals that follow from a program's sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytile import ir
from pytile.core.options import Options, Variant
from pytile.irtools import visit
from pytile.irtools.arith import Facts
from pytile.lower.analysis.shapes import blocks_on_an_sm
from pytile.lower.driver import Budget, Lowering, run_passes
from pytile.lower.passes import Step
from pytile.target import Target

_USUAL, _ANY_STAGES = Variant(), 16


class Sized(NamedTuple):
    """A launch."""

    threads: int
    blocks_on_an_sm: int


class Survey(Lowering):
    def __init__(
        self, steps: Sequence[Step], program: ir.Program, target: Target, options: Options, variant: Variant = _USUAL
    ) -> None:
        super().__init__(steps, program, target, variant, options)
        self.launches: list[Sized] = []
        self.layouts: list[object] = []  # of the fragments, and of the loops that reduce

    def launched(self, stmt: ir.Kernel, facts: Facts) -> ir.Body:
        _, kernel = self.with_threads(stmt, facts)
        kernel = self.spread(kernel)
        self.launches.append(Sized(math.prod(kernel.threads), blocks_on_an_sm(kernel, facts, self.target.sm_count)))
        if self.steps:
            body, ctx = run_passes(self.steps, *self.configure(kernel, facts, Budget(_ANY_STAGES, 0), self.options))
            self.layouts += (remark.text for remark in ctx.remarks if remark.id == "fragment-layout")
            self.layouts += (s.layout for s in visit.walk(body) if isinstance(s, ir.Parallel) and s.reductions)
        return ()


def layouts_of(
    steps: Sequence[Step], program: ir.Program, target: Target, options: Options, variant: Variant
) -> list[object]:
    """What decides the order of a program's sums. `steps` are all the passes."""
    end = [step.contract.name for step in steps].index("repair_conflicts") + 1
    survey = Survey(steps[:end], program, target, options, variant)
    survey.result()
    return survey.layouts
