"""Walk a program's host code, and take each kernel that it holds through the passes."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytile import dtypes, ir, visit
from pytile.arith import Facts
from pytile.ir import Body, Stmt, Var
from pytile.lower.context import Context
from pytile.lower.launch import make_launch, snapshot_host_scalars
from pytile.lower.place import OutOfSharedMemory
from pytile.lower.placements import Placement, placements
from pytile.lower.roles import Pass
from pytile.lower.verify import verify
from pytile.lower.widen import size_ranges
from pytile.lower.workers import clamp_threads
from pytile.options import Options, Variant
from pytile.target import WARP, Target

_MAX_RETRIED_STAGES = 16  # each retry lowers the kernel again, with one stage less


class Lowered(NamedTuple):
    program: ir.Program
    remarks: tuple[ir.Remark, ...]
    placements: tuple[tuple[Placement, ...], ...]  # for each launch


class Lowering:
    """One program on its way. `facts` and `host_names` are what the host code so far has defined."""

    def __init__(
        self, passes: Sequence[Pass], program: ir.Program, target: Target, variant: Variant, options: Options
    ) -> None:
        self.passes, self.program = passes, program
        self.target, self.variant, self.options = target, variant, options
        self.facts = _facts_of_sizes(program, variant)
        self.host_names = [var for var in (*program.params, *program.sizes) if isinstance(var, Var)]
        self.remarks: list[ir.Remark] = []
        self.placements: list[tuple[Placement, ...]] = []

    def result(self) -> Lowered:
        body = visit.rewrite(self.program.body, self.on_host)
        return Lowered(replace(self.program, body=body), tuple(self.remarks), tuple(self.placements))

    def on_host(self, stmt: Stmt) -> Iterable[Stmt] | None:
        self.facts.declare_defined(stmt)
        if not isinstance(stmt, ir.Kernel):
            self.host_names += visit.defined(stmt)
            return None
        snapshots, kernel = snapshot_host_scalars(stmt)
        self.host_names += visit.definitions(snapshots)
        if self.options.vectorize and (smaller := clamp_threads(kernel, self.facts, self.target)) is not kernel:
            text = f"runs on {smaller.threads[0]} of the {math.prod(kernel.threads)} threads: its tiles need no more"
            self.remarks.append(ir.Remark(kernel.loc, text, False))
            kernel = smaller
        body, ctx = self.with_stages_that_fit(kernel)
        launch = make_launch(body, _function_name(kernel.name, len(self.placements)), self.program, ctx)
        self.remarks += dict.fromkeys(ctx.remarks)
        self.placements.append(placements(body, ctx))
        return (*snapshots, launch)

    def with_stages_that_fit(self, kernel: ir.Kernel) -> tuple[Body, Context]:
        stages = max([1, *(stmt.stages for stmt in visit.walk(kernel.body) if isinstance(stmt, ir.For))])
        while True:
            ctx = self.context(kernel, stages)
            try:
                return self.run_passes(ctx), ctx
            except OutOfSharedMemory:
                if stages == 1:
                    raise
                stages = min(stages - 1, _MAX_RETRIED_STAGES)

    def context(self, kernel: ir.Kernel, stage_limit: int) -> Context:
        threads = asked = math.prod(kernel.threads)
        if any(map(_needs_whole_warps, visit.walk(kernel.body))):
            threads += -threads % WARP
        below_grid = [ir.less(block, extent) for block, extent in zip(kernel.blocks, kernel.grid, strict=True)]
        return Context(
            kernel,
            self.target,
            self.options,
            self.facts.assuming(ir.all_of(*below_grid)),
            unaligned=frozenset(self.program.tensors[position] for position in self.variant.unaligned),
            aliased=self.variant.aliased,
            index_dtype=dtypes.int64 if self.variant.wide else dtypes.int32,
            threads=threads,
            user_threads=asked,
            thread=self.facts.counter("tid", threads),
            stage_limit=stage_limit,
        )

    def run_passes(self, ctx: Context) -> Body:
        body = ctx.kernel.body
        verifying = os.environ.get("PYTILE_VERIFY") == "1"
        if verifying:
            verify((ctx.kernel,), self.host_names, "the front end")
        for run in self.passes:
            body = run(body, ctx)
            if verifying:
                threads = [team.thread for team in (ctx, *ctx.teams.values())]
                threads += ctx.kernel.thread_ids if run is self.passes[0] else ()  # the second pass replaces them
                verify(body, [*self.host_names, *ctx.kernel.blocks, *threads], run.__name__)
        return body


def _facts_of_sizes(program: ir.Program, variant: Variant) -> Facts:
    facts = Facts()
    for size, bounds in size_ranges(program, variant.wide).items():
        facts.declare(size, *bounds)
    return facts


def _needs_whole_warps(stmt: Stmt) -> bool:
    return isinstance(stmt, ir.BLOCK_WIDE) or (isinstance(stmt, ir.Allocate) and stmt.buffer.scope == "fragment")


def _function_name(name: str, number: int) -> str:
    stem = "".join(char if char.isascii() and char.isalnum() else "_" for char in name).strip("_0123456789")
    return f"{stem or 'main'}_kernel" + (f"_{number + 1}" if number else "")
