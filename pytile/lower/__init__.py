"""Lowering: each `Kernel` of tile IR becomes a `Launch` of thread IR, through the passes listed here."""

from __future__ import annotations

from pytile import ir
from pytile.lower.banks import choose_swizzles
from pytile.lower.barriers import insert_barriers
from pytile.lower.bulk import check_bulk_loads, use_copy_engine
from pytile.lower.check import check_convergence, check_loops
from pytile.lower.copies import split_loads, start_copies_early
from pytile.lower.distribute import distribute_loops
from pytile.lower.divergence import assign_threads
from pytile.lower.driver import Lowered, Lowering
from pytile.lower.engine import expand_transfers, settle_async_tiles
from pytile.lower.fences import insert_fences
from pytile.lower.flatten import flatten
from pytile.lower.gemm import select_gemms
from pytile.lower.grid import map_grid
from pytile.lower.hoist import hoist_divisions, hoist_loads
from pytile.lower.infer import infer_layouts
from pytile.lower.inline import inline_indices
from pytile.lower.integers import choose_operators
from pytile.lower.journal import locate_assertions
from pytile.lower.launch import pass_host_values
from pytile.lower.lockstep import keep_threads_together
from pytile.lower.matrices import store_matrices
from pytile.lower.mma import expand_mmas
from pytile.lower.passes import LAID_OUT_IR, LOOP_IR, PIPELINED_IR, THREAD_IR, TILE_IR, Stage, schedule
from pytile.lower.pipeline import pipeline_loops
from pytile.lower.place import place_buffers
from pytile.lower.placements import record_placements
from pytile.lower.reduce import finish_reductions
from pytile.lower.reducers import fold_reducers
from pytile.lower.registers import share_registers
from pytile.lower.repair import repair_conflicts
from pytile.lower.role_branches import open_roles
from pytile.lower.roles import separate_roles
from pytile.lower.runs import join_rows
from pytile.lower.scan import expand_scans
from pytile.lower.shares import find_shares
from pytile.lower.signals import expand_signals, gather_signals
from pytile.lower.simplify import simplify_body
from pytile.lower.specialize import specialize_warps
from pytile.lower.speculate import speculate_loads
from pytile.lower.stores import await_stores
from pytile.lower.tiles import expand_tiles, separate_scans
from pytile.lower.vector_loops import check_vector_loops
from pytile.lower.vectorize import vectorize_loops
from pytile.lower.wgmma import expand_wgmmas
from pytile.lower.widen import widen
from pytile.options import Options, Variant
from pytile.target import Target

__all__ = ["Lowered", "lower", "widen"]

STAGES = (
    Stage(
        "prepare",
        TILE_IR,
        (
            separate_roles,
            inline_indices,
            find_shares,
            check_convergence,
            check_loops,
            check_vector_loops,
            speculate_loads,
        ),
    ),
    Stage(
        "tileops",
        LOOP_IR,
        (fold_reducers, select_gemms, check_bulk_loads, separate_scans, split_loads, join_rows, expand_tiles),
    ),
    Stage(
        "pipelining",
        PIPELINED_IR,
        (specialize_warps, pipeline_loops, use_copy_engine, start_copies_early, settle_async_tiles),
    ),
    Stage(
        "layouts",
        LAID_OUT_IR,
        (infer_layouts, repair_conflicts, finish_reductions, expand_scans, expand_mmas, expand_wgmmas),
    ),
    Stage(
        "sync",
        LAID_OUT_IR,
        (
            assign_threads,
            keep_threads_together,
            gather_signals,
            place_buffers,
            await_stores,
            insert_barriers,
            insert_fences,
        ),
    ),
    Stage(
        "threads",
        THREAD_IR,
        (
            store_matrices,
            distribute_loops,
            choose_swizzles,
            record_placements,
            expand_transfers,
            share_registers,
            expand_signals,
            open_roles,
            vectorize_loops,
            flatten,
            simplify_body,
        ),
    ),
    Stage(
        "host",
        THREAD_IR,
        (locate_assertions, map_grid, pass_host_values, hoist_divisions, hoist_loads, choose_operators),
    ),
)
STEPS = schedule(*STAGES)


def lower(program: ir.Program, target: Target, variant: Variant, options: Options) -> Lowered:
    """For a wide variant, `program` has been through `widen`."""
    return Lowering(STEPS, program, target, variant, options).result()
