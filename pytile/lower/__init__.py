"""Lowering: each `Kernel` of tile IR becomes a `Launch` of thread IR, through the passes listed here."""

from __future__ import annotations

from pytile import ir
from pytile.lower.address import flatten
from pytile.lower.banks import choose_swizzles
from pytile.lower.barriers import insert_barriers
from pytile.lower.bulk import check_bulk_loads, use_copy_engine
from pytile.lower.check import check_loops
from pytile.lower.copies import split_loads, start_copies_early
from pytile.lower.distribute import distribute_loops
from pytile.lower.divergence import assign_threads, find_divergence
from pytile.lower.engine import expand_transfers
from pytile.lower.fences import insert_fences
from pytile.lower.gemm import select_gemms
from pytile.lower.infer import infer_layouts
from pytile.lower.inline import inline_indices
from pytile.lower.kernels import Lowered, Lowering
from pytile.lower.lockstep import keep_threads_together
from pytile.lower.matrices import store_matrices
from pytile.lower.mma import expand_mmas
from pytile.lower.pipeline import pipeline_loops
from pytile.lower.place import place_buffers
from pytile.lower.reduce import finish_reductions
from pytile.lower.reducers import fold_reducers
from pytile.lower.registers import share_registers
from pytile.lower.repair import repair_conflicts
from pytile.lower.roles import Pass, in_each_role, open_roles, separate_roles
from pytile.lower.runs import join_rows
from pytile.lower.scan import expand_scans, separate_scans
from pytile.lower.shares import find_shares
from pytile.lower.signals import expand_signals, gather_signals
from pytile.lower.simplify import simplify_body
from pytile.lower.specialize import specialize_warps
from pytile.lower.speculate import speculate_loads
from pytile.lower.stores import await_stores
from pytile.lower.tiles import expand_tiles
from pytile.lower.vectorize import check_vector_loops, vectorize_loops
from pytile.lower.wgmma import expand_wgmmas
from pytile.lower.widen import widen
from pytile.options import Options, Variant
from pytile.target import Target

__all__ = ["Lowered", "lower", "widen"]

PASSES: tuple[Pass, ...] = (
    # Understand the program.
    separate_roles,
    inline_indices,
    find_shares,
    find_divergence,
    check_loops,
    check_vector_loops,
    *in_each_role(speculate_loads, fold_reducers),
    # Choose instructions; what needs no special one becomes a parallel loop.
    *in_each_role(select_gemms, check_bulk_loads, separate_scans, split_loads, join_rows, expand_tiles),
    specialize_warps,
    *in_each_role(pipeline_loops, use_copy_engine, start_copies_early),
    # Decide which thread holds what.
    *in_each_role(infer_layouts, repair_conflicts, finish_reductions, expand_scans),
    *in_each_role(expand_mmas, expand_wgmmas, assign_threads, keep_threads_together),
    # Order the accesses to memory.
    gather_signals,
    place_buffers,
    *in_each_role(await_stores, insert_barriers),
    insert_fences,
    # Write each thread's code.
    *in_each_role(store_matrices, distribute_loops),
    choose_swizzles,
    *in_each_role(expand_transfers),
    share_registers,
    expand_signals,
    open_roles,
    vectorize_loops,
    flatten,
    simplify_body,
)


def lower(program: ir.Program, target: Target, variant: Variant, options: Options) -> Lowered:
    """For a wide variant, `program` has been through `widen`."""
    return Lowering(PASSES, program, target, variant, options).result()
