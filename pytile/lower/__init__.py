"""Lowering: each `Kernel` of tile IR becomes a `Launch` of thread IR, through the passes listed here."""

from __future__ import annotations

from pytile import ir
from pytile.core.options import Options, Variant
from pytile.lower.driver import Lowered, Lowering
from pytile.lower.host import defined, grid, hoist, integers, inverses, launch, print_buffer
from pytile.lower.instructions import (
    clusters,
    copy_groups,
    cp_async,
    dependent_launch,
    mbarriers,
    mma,
    named_barriers,
    registers,
    tma,
    tma_select,
    wgmma,
)
from pytile.lower.layouts import collapse, infer, pinned, reduce, repair, scan, sort
from pytile.lower.overlap import exponentials, fission, masks, rotate
from pytile.lower.passes import LAID_OUT_IR, LOOP_IR, PIPELINED_IR, THREAD_IR, TILE_IR, Stage, schedule
from pytile.lower.pipelining import (
    epilogues,
    gathers,
    persistent,
    pipeline,
    prefetch,
    tables,
    tma_reduce,
    warp_specialize,
)
from pytile.lower.prepare import (
    agree,
    check,
    hand_overs,
    inline,
    longest_first,
    shares,
    speculate,
    variables,
    vector_loops,
    warp_roles,
)
from pytile.lower.sizing import Sized, Survey
from pytile.lower.sync import (
    barriers,
    fences,
    lane_masks,
    lockstep,
    rendezvous,
    shared_alloc,
    thread_guards,
    tma_stores,
    turns,
    whole_warps,
)
from pytile.lower.threads import (
    distribute,
    early_loads,
    flatten,
    matrix_accesses,
    neighbours,
    picks,
    placements,
    role_branches,
    simplify,
    swizzle,
    unpack,
    vectorize,
    whole_words,
)
from pytile.lower.tileops import (
    gemm,
    held_operands,
    narrow_tiles,
    packing,
    peel,
    reducers,
    rereads,
    runs,
    scans,
    swap,
    tiles,
)
from pytile.lower.widening.widen import widen
from pytile.support.collector import collections_paused
from pytile.target import Target

__all__ = ["Lowered", "Sized", "lower", "survey", "widen"]

STAGES = (
    Stage("prepare", TILE_IR, (
        variables.name_variables, hand_overs.stage_hand_overs, warp_roles.separate_roles,
        inline.inline_indices, shares.find_shares,
        agree.agree_on_values, check.check_convergence, check.check_loops, vector_loops.check_vector_loops,
        speculate.speculate_loads, named_barriers.number_barriers, longest_first.start_longest_first,
    )),
    Stage("tileops", LOOP_IR, (
        packing.pack_nibbles, reducers.privatize_reducers,
        held_operands.hold_operands, swap.swap_operands, gemm.select_gemms, tma_select.check_tma_loads,
        clusters.split_remote_copies, dependent_launch.settle_dependent_launch,
        scans.separate_scans, cp_async.split_loads, runs.join_rows, tiles.expand_tiles,
        narrow_tiles.narrow_tiles, rereads.cache_rereads, peel.peel_rows, copy_groups.track_copy_groups,
    )),
    Stage("pipelining", PIPELINED_IR, (
        gathers.join_copies, tables.read_through_tables, tma_reduce.select_tma_reductions,
        persistent.make_persistent, epilogues.stage_stores,
        warp_specialize.specialize_warps, prefetch.prefetch_tiles, pipeline.pipeline_loops,
        tma_select.select_tma, cp_async.select_cp_async, tma.settle_async_tiles,
    )),
    Stage("layouts", LAID_OUT_IR | {ir.Gemm}, (
        pinned.fit_pinned_loops, collapse.collapse_loops, infer.infer_layouts, repair.repair_conflicts,
        reduce.finish_reductions, scan.expand_scans, sort.expand_sorts, mma.expand_mmas,
    )),
    Stage("overlap", LAID_OUT_IR, (
        fission.split_at_sums, exponentials.shorten_exponentials, masks.skip_idle_masks, rotate.overlap_gemms,
        wgmma.expand_wgmmas,
    )),
    Stage("sync", LAID_OUT_IR, (
        thread_guards.assign_threads, whole_warps.gather_lanes,
        lockstep.keep_threads_together, mbarriers.gather_mbarriers,
        shared_alloc.allocate_shared, tma_stores.await_tma_stores, rendezvous.find_rendezvous,
        barriers.insert_barriers, fences.insert_fences,
        turns.take_turns, lane_masks.narrow_lane_masks,
    )),
    Stage("threads", THREAD_IR, (
        matrix_accesses.select_matrix_accesses, distribute.distribute_loops,
        unpack.unpack_pairs, early_loads.load_ahead, neighbours.join_neighbours,
        swizzle.choose_swizzles, placements.record_placements,
        tma.expand_tma, registers.share_registers, clusters.expand_remote_copies, mbarriers.expand_mbarriers,
        role_branches.open_roles, named_barriers.expand_named_barriers, vectorize.vectorize_loops, flatten.flatten,
        whole_words.keep_words_whole, simplify.simplify_body, picks.pick_registers,
    )),
    Stage("host", THREAD_IR, (
        print_buffer.locate_assertions, grid.map_grid, launch.pass_host_values,
        hoist.hoist_divisions, hoist.hoist_loads, defined.define_registers,
        integers.choose_operators, inverses.multiply_by_inverses,
    )),
)  # fmt: skip
STEPS = schedule(*STAGES)


def lower(program: ir.Program, target: Target, variant: Variant, options: Options) -> Lowered:
    """`program` has been through `widen`, for this variant."""
    with collections_paused():
        return Lowering(STEPS, program, target, variant, options).result()


def survey(program: ir.Program, target: Target, options: Options, checks: bool) -> tuple[Sized, ...]:
    """The launches that `lower` would make. With `checks`, it raises the errors of the first stage."""
    surveyor = Survey(STEPS[: len(STAGES[0].passes)] if checks else (), program, target, options)
    surveyor.result()
    return tuple(surveyor.launches)
