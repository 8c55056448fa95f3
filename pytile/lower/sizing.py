"""The start of lowering alone: the choices and the refusals that follow from a program's sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytile import ir
from pytile.core.options import Options, Variant
from pytile.irtools.arith import Facts
from pytile.lower.analysis.shapes import blocks_on_an_sm
from pytile.lower.driver import Budget, Lowering, run_passes
from pytile.lower.passes import Step
from pytile.target import Target


class Sized(NamedTuple):
    """A launch."""

    threads: int
    blocks_on_an_sm: int


class Survey(Lowering):
    def __init__(self, steps: Sequence[Step], program: ir.Program, target: Target, options: Options) -> None:
        super().__init__(steps, program, target, Variant(), options)
        self.launches: list[Sized] = []

    def launched(self, stmt: ir.Kernel, facts: Facts) -> ir.Body:
        _, kernel = self.with_threads(stmt, facts)
        kernel = self.spread(kernel)
        self.launches.append(Sized(math.prod(kernel.threads), blocks_on_an_sm(kernel, facts, self.target.sm_count)))
        if self.steps:
            run_passes(self.steps, *self.configure(kernel, facts, Budget(1, 0), self.options))
        return ()
