"""Lowering: each `Kernel` of tile IR becomes a `Launch` of thread IR, through the passes listed here."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from pytile import dtypes, ir, visit
from pytile.arith import Facts
from pytile.ir import Body, Stmt, Var
from pytile.lower.address import flatten
from pytile.lower.banks import choose_swizzles
from pytile.lower.barriers import insert_barriers
from pytile.lower.bulk import check_bulk_loads, use_copy_engine
from pytile.lower.check import check_loops
from pytile.lower.context import Context
from pytile.lower.copies import split_loads, start_copies_early
from pytile.lower.distribute import distribute_loops
from pytile.lower.divergence import assign_threads, find_divergence
from pytile.lower.engine import expand_transfers
from pytile.lower.fences import await_stores, insert_fences
from pytile.lower.gemm import select_gemms
from pytile.lower.infer import infer_layouts
from pytile.lower.inline import inline_indices
from pytile.lower.launch import make_launch, snapshot_host_scalars
from pytile.lower.matrices import store_matrices
from pytile.lower.mma import expand_mmas
from pytile.lower.pipeline import pipeline_loops
from pytile.lower.place import OutOfSharedMemory, place_buffers
from pytile.lower.placements import Placement, placements
from pytile.lower.reduce import finish_reductions
from pytile.lower.reducers import fold_reducers
from pytile.lower.registers import share_registers
from pytile.lower.repair import repair_conflicts
from pytile.lower.roles import Pass, in_each_role, open_roles, separate_roles
from pytile.lower.runs import join_rows
from pytile.lower.scan import expand_scans, separate_scans
from pytile.lower.signals import expand_signals, gather_signals
from pytile.lower.simplify import simplify_body
from pytile.lower.specialize import specialize_warps
from pytile.lower.speculate import speculate_loads
from pytile.lower.tiles import expand_tiles
from pytile.lower.vectorize import check_vector_loops, vectorize_loops
from pytile.lower.verify import verify
from pytile.lower.wgmma import expand_wgmmas
from pytile.lower.widen import widen
from pytile.options import Options, Variant
from pytile.target import WARP, WIDE_ELEMENTS, Target

__all__ = ["Lowered", "lower", "widen"]

PASSES: tuple[Pass, ...] = (
    # Understand the program.
    separate_roles,
    inline_indices,
    find_divergence,
    check_loops,
    check_vector_loops,
    in_each_role(speculate_loads),
    in_each_role(fold_reducers),
    # Choose instructions; what needs no special one becomes a parallel loop.
    *map(in_each_role, (select_gemms, check_bulk_loads, separate_scans, split_loads, join_rows, expand_tiles)),
    specialize_warps,
    *map(in_each_role, (pipeline_loops, use_copy_engine, start_copies_early)),
    # Decide which thread holds what.
    *map(in_each_role, (infer_layouts, repair_conflicts, finish_reductions, expand_scans)),
    *map(in_each_role, (expand_mmas, expand_wgmmas, assign_threads)),
    # Order the accesses to memory.
    gather_signals,
    place_buffers,
    *map(in_each_role, (await_stores, insert_barriers, insert_fences)),
    # Write each thread's code.
    *map(in_each_role, (store_matrices, distribute_loops)),
    choose_swizzles,
    in_each_role(expand_transfers),
    share_registers,
    expand_signals,
    open_roles,
    vectorize_loops,
    flatten,
    simplify_body,
)


class Lowered(NamedTuple):
    program: ir.Program
    remarks: tuple[ir.Remark, ...]
    placements: tuple[tuple[Placement, ...], ...]  # for each launch


def lower(program: ir.Program, target: Target, variant: Variant, options: Options) -> Lowered:
    """For a wide variant, `program` has been through `widen`."""
    facts = Facts()
    strides_only = set(program.sizes) - {extent for tensor in program.tensors for extent in tensor.shape}
    for size in set(program.sizes) - set(program.params):
        most = 2**48 if variant.wide else WIDE_ELEMENTS
        facts.declare(size, -most if size in strides_only else 0, most)
    unaligned = frozenset(program.tensors[position] for position in variant.unaligned)
    index_dtype = dtypes.int64 if variant.wide else dtypes.int32
    host_names = [var for var in (*program.params, *program.sizes) if isinstance(var, Var)]
    remarks: list[ir.Remark] = []
    launches: list[ir.Launch] = []
    placed: list[tuple[Placement, ...]] = []

    def lower_kernel(kernel: ir.Kernel) -> ir.Launch:
        threads = asked = math.prod(kernel.threads)
        if any(map(_needs_whole_warps, visit.walk(kernel.body))):
            threads += -threads % WARP
        facts.declare_defined(kernel)
        below_grid = [ir.less(block, extent) for block, extent in zip(kernel.blocks, kernel.grid, strict=True)]
        stage_limit = max([1, *(stmt.stages for stmt in visit.walk(kernel.body) if isinstance(stmt, ir.For))])
        while True:
            known, thread = facts.assuming(ir.all_of(*below_grid)), facts.counter("tid", threads)
            ctx = Context(
                kernel,
                target,
                options,
                known,
                unaligned,
                variant.aliased,
                index_dtype,
                threads,
                asked,
                thread,
                stage_limit,
            )
            try:
                body = _run_passes(ctx, host_names)
            except OutOfSharedMemory:
                if stage_limit == 1:
                    raise
                stage_limit = min(stage_limit - 1, 16)
                continue
            launch = make_launch(body, _function_name(kernel.name, len(launches)), program, ctx)
            remarks.extend(dict.fromkeys(ctx.remarks))
            placed.append(placements(body, ctx))
            return launch

    def on_host(stmt: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(stmt, ir.Kernel):
            facts.declare_defined(stmt)
            host_names.extend(visit.defined(stmt))
            return None
        snapshots, kernel = snapshot_host_scalars(stmt)
        host_names.extend(var for let in snapshots for var in visit.defined(let))
        launches.append(lower_kernel(kernel))
        return (*snapshots, launches[-1])

    body = visit.rewrite(program.body, on_host)
    return Lowered(replace(program, body=body), tuple(remarks), tuple(placed))


def _needs_whole_warps(stmt: Stmt) -> bool:
    return isinstance(stmt, ir.BLOCK_WIDE) or (isinstance(stmt, ir.Allocate) and stmt.buffer.scope == "fragment")


def _run_passes(ctx: Context, host_names: list[Var]) -> Body:
    body = ctx.kernel.body
    verifying = os.environ.get("PYTILE_VERIFY") == "1"
    if verifying:
        verify((ctx.kernel,), host_names, "the front end")
    for run in PASSES:
        body = run(body, ctx)
        if verifying:
            threads = [team.thread for team in (ctx, *ctx.teams.values())]
            threads += ctx.kernel.thread_ids if run is PASSES[0] else ()  # the second pass replaces them
            verify(body, [*host_names, *ctx.kernel.blocks, *threads], run.__name__)
    return body


def _function_name(name: str, number: int) -> str:
    stem = "".join(char if char.isascii() and char.isalnum() else "_" for char in name).strip("_0123456789")
    return f"{stem or 'main'}_kernel" + (f"_{number + 1}" if number else "")
