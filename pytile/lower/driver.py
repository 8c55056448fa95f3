"""Walk a program's host code, and take each kernel that it holds through the passes."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.core.options import Options, Variant
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import Facts, is_index, negate
from pytile.irtools.verify import verify
from pytile.lower import dump
from pytile.lower.analysis.coalesce import floor_power_of_two
from pytile.lower.context import Context, KernelConfig, Placement, Results, ThreadGroup
from pytile.lower.host.chain import chain_launches
from pytile.lower.host.facts import established, facts_in
from pytile.lower.host.launch import make_launch, snapshot_host_scalars
from pytile.lower.overlap.plans import unscheduled
from pytile.lower.passes import TILE_IR, Step
from pytile.lower.prepare.long_rows import MOST_BLOCKS, register_room, split_long_rows
from pytile.lower.prepare.thread_count import choose_threads
from pytile.lower.sync.shared_alloc import OutOfSharedMemory
from pytile.lower.values import fit_values, fuse_values
from pytile.lower.widening.widen import size_ranges
from pytile.target import WARP, Target

_MAX_RETRIED_STAGES = 16  # each retry lowers the kernel again, with one stage less
_LEAST_STAGING, _SMALL_STAGING = 128, 4096  # bytes. A pipeline stage is given up before the second is undercut
_TMA_BYTES = 2048  # about the most that mbarriers and alignment take
_READ_ONLY: dict[type, Callable[[Any], object]] = {dict: MappingProxyType, set: frozenset, list: tuple}


class Lowered(NamedTuple):
    program: ir.Program
    remarks: tuple[ir.Remark, ...]
    placements: tuple[tuple[Placement, ...], ...]  # for each launch


class Budget(NamedTuple):
    """The most stages of a pipeline, where 0 rules out a producer too, and the most bytes of a staging tile, or 0."""

    stages: int
    staging: int

    def reduced(self, error: OutOfSharedMemory) -> Budget | None:
        present = min(error.staging, self.staging or error.staging)
        room = present - error.excess
        if room >= _SMALL_STAGING or (not self.stages and present > _LEAST_STAGING):
            return self._replace(staging=floor_power_of_two(max(room if room > 0 else present // 4, _LEAST_STAGING)))
        return Budget(min(self.stages - 1, _MAX_RETRIED_STAGES), 0) if self.stages else None


class Lowering:
    """One program on its way. `facts`, `host_names` and `values` are what the host code so far has defined."""

    def __init__(self, steps: Sequence[Step], program: ir.Program, target: Target, variant: Variant, options: Options):
        self.steps, self.program = steps, program
        self.target, self.variant, self.options = target, variant, options
        self.facts = _facts_of_sizes(program, variant)
        self.host_names = [var for var in (*program.params, *program.sizes) if isinstance(var, Var)]
        self.values: dict[Var, Expr] = {}
        self.remarks: list[ir.Remark] = []
        self.placements: list[tuple[Placement, ...]] = []

    def result(self) -> Lowered:
        body = tuple(self.on_host(self.program.body, ()))
        if self.options.chained_launches and self.target.has_tma:
            body = tuple(chain_launches(body, self.remarks))
        return Lowered(replace(self.program, body=body), tuple(self.remarks), tuple(self.placements))

    def on_host(self, body: Body, conditions: tuple[Expr, ...]) -> Iterator[Stmt]:
        """`conditions` are what the branches and the assertions so far have established."""
        for stmt in body:
            self.facts.declare_defined(stmt)
            if isinstance(stmt, ir.Kernel):
                yield from self.launched(stmt, facts_in(stmt, conditions, self.values, self.facts))
                continue
            self.host_names += visit.defined(stmt)
            if isinstance(stmt, ir.Let) and is_index(stmt.var.dtype) and visit.is_pure(stmt.value):
                self.values[stmt.var] = stmt.value
            if isinstance(stmt, ir.If):
                then = tuple(self.on_host(stmt.then, (*conditions, stmt.condition)))
                otherwise = tuple(self.on_host(stmt.otherwise, (*conditions, negate(stmt.condition))))
                yield replace(stmt, then=then, otherwise=otherwise)
            else:
                is_rising = isinstance(stmt, ir.For) and (ir.static(stmt.step) or 0) > 0
                below = [ir.less(stmt.var, stmt.stop)] if isinstance(stmt, ir.For) and is_rising else []
                yield visit.map_bodies(stmt, self.on_host, (*conditions, *below))
            conditions += tuple(each for each in established(stmt) if each not in conditions)

    def launched(self, stmt: ir.Kernel, facts: Facts) -> Body:
        snapshots, kernel = self.with_threads(stmt, facts)
        kernel = self.spread(kernel)
        body, ctx = self.made_to_fit(kernel, facts)
        launch = make_launch(body, _function_name(kernel.name, len(self.placements)), self.program, ctx)
        self.remarks += (*dict.fromkeys(ctx.remarks), *unscheduled(kernel, ctx.remarks))
        self.placements.append(tuple(ctx.placements))
        return (*snapshots, *ctx.host_values, launch)

    def with_threads(self, stmt: ir.Kernel, facts: Facts) -> tuple[Body, ir.Kernel]:
        """The host's snapshots for a kernel, and the kernel with its values fused and its threads chosen."""
        for loc in stmt.hints.unchecked:
            text = "nothing relies on this, so accesses keep their guards: a call can check only sizes and scalars"
            self.remarks.append(ir.Remark("assumption-unused", loc, text))
        snapshots, kernel = snapshot_host_scalars(stmt)
        self.host_names += visit.definitions(snapshots)
        kernel = fuse_values(kernel, self.target, register_room(kernel), self.variant.aliased)
        kernel, remarks = choose_threads(kernel, facts, self.target, self.options)
        self.remarks += remarks
        return tuple(snapshots), kernel

    def spread(self, kernel: ir.Kernel) -> ir.Kernel:
        """Rows that crowd the registers are shared by a cluster; failing that, values are worked out at each use."""
        aliased, room, declined = self.variant.aliased, register_room(kernel), list[ir.Remark]()
        if self.options.row_clusters:
            kernel, streamed = fit_values(kernel, room * MOST_BLOCKS, aliased)
            self.remarks += streamed
            kernel, remarks = split_long_rows(kernel, self.target, aliased)
            self.remarks += (each for each in remarks if not each.fallback)
            declined += (each for each in remarks if each.fallback)
            self.facts.declare_defined(kernel)
        kernel, streamed = fit_values(kernel, room, aliased)
        self.remarks += streamed or declined
        return kernel

    def made_to_fit(self, kernel: ir.Kernel, facts: Facts) -> tuple[Body, Context]:
        """Give up the compiler's own uses of shared memory, the cheapest first, until the kernel fits."""
        budget, options = Budget(_most_stages(kernel.body), 0), self.options
        while True:
            try:
                return run_passes(self.steps, *self.configure(kernel, facts, budget, options))
            except OutOfSharedMemory as error:
                if error.luxury:
                    options = replace(options, **dict[str, Any]({error.luxury: False}))
                elif smaller := budget.reduced(error):
                    budget = smaller
                elif error.excess <= _TMA_BYTES and options.tma and self.target.has_tma:
                    options = replace(options, tma=False)
                else:
                    raise

    def configure(
        self, kernel: ir.Kernel, facts: Facts, budget: Budget, options: Options
    ) -> tuple[KernelConfig, ThreadGroup]:
        threads = asked = math.prod(kernel.threads)
        if any(map(_needs_whole_warps, visit.walk(kernel.body))):
            threads += -threads % WARP
        config = KernelConfig(
            kernel,
            self.target,
            options,
            unaligned=frozenset(self.program.tensors[position] for position in self.variant.unaligned),
            odd_rows=frozenset(self.program.tensors[position] for position in self.variant.odd_rows),
            aliased=self.variant.aliased,
            emulated=self.variant.emulated,
            index_dtype=dtypes.int64 if self.variant.wide else dtypes.int32,
            stage_limit=budget.stages,
            staging_limit=budget.staging,
            outer=frozenset((*self.host_names, *kernel.blocks)),
            facts=facts,
        )
        return config, ThreadGroup(self.facts.counter("tid", threads), threads, asked)


def run_passes(steps: Sequence[Step], config: KernelConfig, block: ThreadGroup) -> tuple[Body, Context]:
    """The kernel's body after the steps, and a context that has all their results."""
    kernel, body, results = config.kernel, config.kernel.body, vars(Results())
    dumped, verifying = dump.wanted(steps), os.environ.get("PYTILE_VERIFY") == "1"
    if dump.INPUT in dumped:
        dump.dump(config, dump.INPUT, (kernel,), {})
    if verifying:
        verify(body, (*config.outer, *kernel.thread_ids), "the front end", TILE_IR)
    surveyed: Body = ()
    kinds: set[type] = set()  # of the statements in it
    for step in steps:
        contract = step.contract
        is_on = not contract.switches or all(getattr(config.options, name) for name in contract.switches.split())
        if contract.on and body != surveyed:
            surveyed, kinds = body, {*map(type, visit.walk(body))}
        if is_on and (not contract.on or any(issubclass(kind, contract.on) for kind in kinds)):
            body = _run(step, body, config, block, results)
            block = results["block"] or block
            if results["persistent"] and results["persistent"] is not config.kernel:
                config = _regridded(config, results["persistent"], results["host_values"], body)
        if contract.name in dumped:
            dump.dump(config, contract.name, body, {name: results[name] for name in step.owns})
        if verifying:
            ids = () if "indices" in step.sees else kernel.thread_ids
            passed = results["scalars"] | results["inverses"]
            scope = (*config.outer, block.thread, *ids, *results["block_ids"], *passed.values())
            verify(body, scope, contract.name, step.legal)
    return body, Context(config, block, body, results, "")


def _regridded(config: KernelConfig, kernel: ir.Kernel, host_values: Body, body: Body) -> KernelConfig:
    """The body now defines the block indices that the program named. A loop of it may have been given a stage."""
    outer = config.outer.difference(config.kernel.blocks).union(kernel.blocks, visit.definitions(host_values))
    stages = config.stage_limit if config.stage_limit < _most_stages(kernel.body) else _most_stages(body)
    return replace(config, kernel=kernel, outer=outer, stage_limit=stages)


def _most_stages(body: Body) -> int:
    return max([1, *(stmt.stages for stmt in visit.walk(body) if isinstance(stmt, ir.For))])


def _run(step: Step, body: Body, config: KernelConfig, block: ThreadGroup, results: dict[str, Any]) -> Body:
    """Run one pass, and add what it owns to `results`, read-only."""
    contract, visible = step.contract, {name: results[name] for name in step.sees.intersection(results)}
    ctx = Context(config, block, body, visible, contract.analyses)
    if not (contract.per_role and ctx.roles):
        body = contract.run(body, ctx)
    else:
        roles = {}
        for role in ctx.roles:
            roles[role.first] = changed = visit.map_bodies(role, contract.run, ctx.in_role(role))
            if changed is not role:
                body = tuple(changed if stmt is role else stmt for stmt in body)
                ctx = Context(config, block, body, visible, contract.analyses)
        emptied = (visit.map_bodies(s, lambda _: ()) if isinstance(s, ir.WarpRole) else s for s in body)
        outside = contract.run(tuple(emptied), ctx)
        body = tuple(roles[stmt.first] if isinstance(stmt, ir.WarpRole) else stmt for stmt in outside)
    for name in step.owns:
        value = getattr(ctx, name)
        results[name] = _READ_ONLY[type(value)](value) if type(value) in _READ_ONLY else value
    return body


def _facts_of_sizes(program: ir.Program, variant: Variant) -> Facts:
    facts = Facts()
    for size, bounds in size_ranges(program, variant.wide).items():
        facts.declare(size, *bounds)
    return facts


def _needs_whole_warps(stmt: Stmt) -> bool:
    is_fragment = isinstance(stmt, ir.Allocate) and stmt.buffer.scope == "fragment"
    return is_fragment or isinstance(stmt, (*ir.BLOCK_WIDE, ir.WarpRole))


def _function_name(name: str, number: int) -> str:
    stem = "".join(char if char.isascii() and char.isalnum() else "_" for char in name).strip("_0123456789")
    return f"{stem or 'main'}_kernel" + (f"_{number + 1}" if number else "")
