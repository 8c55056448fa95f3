"""Work beside wgmma: rotated loops, turns of the warpgroups, masks and exponentials."""

import re

import numpy as np
import pytest
from inspection import AS_ASKED, remark_ids, remarks
from numpy.testing import assert_allclose, assert_array_equal
from support import call, ints, normal, poison

import pytile
import pytile.language as T
from benchmarks import workloads
from pytile.lower.overlap import plans

TRIPS = 6


@pytest.fixture
def on_hopper(interpret, monkeypatch):
    """Kernels are lowered for sm_90a, and compiled only when a test asks."""
    monkeypatch.setenv("PYTILE_ARCH", "sm_90a")


def scaled_sums(threads=128, stages=2, shares=False, order=None, stage=None, **switches):
    """The data flow of attention, in small integers, for any number of trips."""
    rows = threads // 2

    @T.prim_func
    def main(
        trips: T.int32,
        q: T.Tensor((rows, 64), "float16"),
        kv: T.Tensor((2, TRIPS, 64, 64), "float16"),
        y: T.Tensor((rows, 64), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            q_tile = T.alloc_shared((rows, 64), "float16")
            k_tile, v_tile = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            score, weight = T.alloc_fragment((rows, 64), "float32"), T.alloc_fragment((rows, 64), "float16")
            sums, peak = T.alloc_fragment((rows, 64), "float32"), T.alloc_fragment((rows,), "float32")
            T.copy(q, q_tile)
            T.clear(sums)
            for step in T.Pipelined(trips, num_stages=stages, order=order, stage=stage):
                T.copy(kv[0, step, :, :], k_tile)
                T.gemm(q_tile, k_tile, score, transpose_B=True, clear_accum=True)
                T.reduce_max(score, peak, dim=1)
                for i, j in T.Parallel(rows, 64):
                    sums[i, j] = sums[i, j] * 2 + peak[i]
                for i, j in T.Parallel(rows, 64):
                    score[i, j] = score[i, j] - peak[i] + step
                T.copy(score, weight)
                if not shares:
                    T.copy(kv[1, step, :, :], v_tile)
                T.gemm(weight, k_tile if shares else v_tile, sums)
            T.copy(sums, y)

    return pytile.compile(main, pass_configs=switches)


def check_scaled_sums(kernel, rows, trip_counts):
    q, kv = ints(rows, 64, low=-1, high=2), ints(2, TRIPS, 64, 64, low=-2, high=3)
    for trips in trip_counts:
        want = np.zeros((rows, 64))
        for step in range(trips):
            score = q @ kv[0, step].T
            peak = score.max(1, keepdims=True)
            want = want * 2 + peak + (score - peak + step) @ kv[1, step]
        assert_array_equal(call(kernel, trips, q.astype("float16"), kv.astype("float16"), poison(rows, 64)), want)


def test_a_rotated_loop_makes_any_number_of_trips(hopper):
    kernel = scaled_sums(256, **AS_ASKED)
    check_scaled_sums(kernel, 128, (-1, 0, 1, 2, TRIPS))
    assert "rotated" in remarks(kernel, "overlap")


def test_the_next_operand_is_made_while_a_gemm_reads_the_last(hopper):
    @T.prim_func
    def main(trips: T.int32, x: T.Tensor((5, 2, 64, 64), "float16"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            codes, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            left, sums = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(sums)
            for step in T.Pipelined(trips, num_stages=4):
                T.copy(x[step, 0, :, :], codes)
                T.copy(x[step, 1, :, :], right)
                for i, j in T.Parallel(64, 64):
                    left[i, j] = T.abs(codes[i, j] - 1) + step
                T.gemm(left, right, sums)
            T.copy(sums, y)

    kernel, x = pytile.compile(main), ints(5, 2, 64, 64)
    for trips in (1, 5):
        want = sum((abs(x[step, 0] - 1) + step) @ x[step, 1] for step in range(trips))
        assert_array_equal(call(kernel, trips, x.astype("float16"), poison(64, 64)), want)
    assert "pt::copy_word" in kernel.get_kernel_source()


# The statements: copy, GEMM, max, rescale, subtract, convert, copy, GEMM.
@pytest.mark.parametrize("stages", [1, 2])
def test_a_given_schedule_is_followed(hopper, stages):
    kernel = scaled_sums(stages=stages, order=[-1, 0, 3, 1, 4, 5, -1, 2], stage=[-1, 0, 0, 1, 0, 0, -1, 1], **AS_ASKED)
    check_scaled_sums(kernel, 64, (0, 1, TRIPS))
    assert "as its order and stage say" in remarks(kernel, "overlap")
    assert "sums[" in kernel.get_kernel_source().split("wgmma_commit")[2] or stages == 1  # between the steady GEMMs


@pytest.mark.parametrize(
    ("order", "stage", "reason"),
    [
        ([-1, 0, 1, 2, 3, 4, -1, 5], [-1, 0, 1, 1, 1, 1, -1, 1], "second copy"),
        ([-1, 0, 1, 2, 3, 4, -1, 5], [-1, 0, 0, 0, 0, 1, -1, 2], "more than one trip apart"),
        ([-1, 0, 1, 2, 3, 4, -1, 5], [-1, 1, 0, 0, 0, 0, -1, 0], "cannot be cut"),
        ([0, 1], [0, 1], "another number of statements"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_declined(on_hopper, order, stage, reason):
    assert reason in remarks(scaled_sums(order=order, stage=stage), "schedule-declined")


def test_so_is_one_without_wgmma(monkeypatch, interpret):
    monkeypatch.setenv("PYTILE_ARCH", "sm_80")
    kernel = scaled_sums(order=[-1, 0, 3, 1, 4, 5, -1, 2], stage=[-1, 0, 0, 1, 0, 0, -1, 1])
    assert "as they are written" in remarks(kernel, "schedule-declined")


def test_a_schedule_has_a_stage_for_each_order():
    with pytest.raises(pytile.CompileError, match="one length"):
        scaled_sums(order=[0, 1], stage=[0])


@pytest.mark.parametrize(
    ("switch", "remark"),
    [
        ("overlap_gemms", "overlap"),
        ("ping_pong", "ping-pong"),
        ("short_exponentials", "short-exponential"),
        ("longest_first", "longest-first"),
    ],
)
def test_each_switch_takes_its_own_remark_away(on_hopper, switch, remark):
    program = workloads.attention(1, 48, 512, 64, True, bm=192, threads=384)
    assert remark in remark_ids(pytile.compile(program))
    assert remark not in remark_ids(pytile.compile(program, pass_configs={f"pytile.disable_{switch}": True}))


def test_a_loop_whose_fragments_would_not_fit_stays_as_it_is(on_hopper):
    kernel = pytile.compile(workloads.attention(1, 1, 1024, 64, False, bn=256))
    assert "more registers" in remarks(kernel, "overlap-declined") and "overlap" not in remark_ids(kernel)


def test_the_loop_as_written_is_taken_if_ptxas_objects(on_hopper, monkeypatch):
    monkeypatch.setattr(plans, "_SMALL_ONES", 200)  # as if the estimate were far out
    kernel = pytile.compile(workloads.attention(1, 1, 1024, 128, False, bm=192, bn=96, threads=384))
    assert "overlap" in remark_ids(kernel)
    assert not any(launch.warnings for launch in kernel.resources().values())
    assert "ptxas" in remarks(kernel, "overlap-declined") and "wgmma_wait<1>" not in kernel.get_kernel_source()


def powers(exponent):
    @T.prim_func
    def main(x: T.Tensor((64, 64), "float32"), y: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(1, threads=128):
            zeros, narrow = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
            power, sums = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.clear(zeros)
            for k in range(2):
                T.copy(x, power)
                T.gemm(zeros, zeros, power)
                for i, j in T.Parallel(64, 64):
                    power[i, j] = T.exp2(exponent(power[i, j] * 2 - k))
                T.copy(power, narrow)
                T.copy(power, y[k, :, :])
                T.gemm(narrow, zeros, sums, clear_accum=True)

    return pytile.compile(main)


def test_a_power_of_two_from_a_whole_number_stays_exact(on_hopper):
    assert "short-exponential" not in remark_ids(powers(T.ceil))


def test_a_short_exponential_keeps_subnormals_and_infinities(hopper):
    kernel, x = powers(lambda x: x), (np.arange(-2560, 1536, dtype="float32") / 32).reshape(64, 64)
    x[0, :3] = -np.inf, np.inf, np.nan
    want = np.exp2(np.float64([x * 2, x * 2 - 1]))
    assert_allclose(call(kernel, x, poison(2, 64, 64)), want, rtol=5 * 2.0**-23, atol=2.0**-149)
    assert "last place" in remarks(kernel, "short-exponential")


def test_a_tile_that_both_gemms_use_is_held_across_trips_only_with_three_stages(on_hopper):
    def compiled(stages):
        return scaled_sums(384, stages, shares=True, **AS_ASKED)

    assert "rotated" in remarks(compiled(3), "overlap") and "rotated" not in remarks(compiled(2), "overlap")


def test_the_maximum_is_taken_between_the_waits_for_two_gemms():
    kernel = pytile.compile(workloads.attention(1, 1, 1024, 128, True), arch="sm_90a")
    assert "`acc` one trip late" in remarks(kernel, "overlap")
    trip = re.search(
        r"pt::wait_named(.*?)wgmma_wait<1>(.*?)wgmma_wait<0>",
        kernel.get_kernel_source().split("wgmma_commit", 1)[1],
        re.S,
    )
    assert trip[1].count("wgmma_commit") == 2 and "arrive_named" in trip[1]
    assert "pt::max<float>(peak_part" in trip[2]
    assert not any(launch.warnings or launch.spill_store_bytes for launch in kernel.resources().values())


def attended(q, k, v, causal):
    seen = np.tri(q.shape[2], dtype=bool) | (not causal)
    weight = np.exp(np.where(seen, q.astype("float64") @ k.swapaxes(2, 3) / q.shape[3] ** 0.5, -np.inf))
    return weight / weight.sum(3, keepdims=True) @ v


def test_attention(hopper):
    q, k, v = (normal(1, 1, 328, 64, dtype="float16") for _ in range(3))
    kernel = pytile.compile(workloads.attention(1, 1, 328, 64, False, bn=64))
    assert_allclose(call(kernel, q, k, v, poison(1, 1, 328, 64, dtype="float16")), attended(q, k, v, False), atol=2e-3)
    assert {"overlap", "ping-pong", "short-exponential"} <= set(remark_ids(kernel))


@pytest.mark.parametrize(("size", "keys", "is_early"), [(64, 128, True), (128, 128, True), (256, 64, False)])
def test_a_short_gemm_is_awaited_before_the_exponentials(on_hopper, size, keys, is_early):
    source = pytile.compile(workloads.attention(1, 1, 512, size, False, bn=keys)).get_kernel_source()
    trip = source[source.index("wgmma_wait<1>") :]
    assert (trip.index("wgmma_wait<0>") < trip.index("flushed_exp2")) == is_early


def added_products(**switches):
    @T.prim_func
    def main(start: T.int32, a: T.Tensor((3, 64, 16), "float16"), y: T.Tensor((150, 72), "float32")):
        with T.Kernel(2, threads=128) as block:
            tile, part = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            for step in T.Pipelined(3, num_stages=2):
                T.copy(a[step, :, :], tile)
                T.gemm(tile, tile, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    T.atomic_add(y[start + step * 48 + i, block * 16 + j], part[i, j] * 2)

    return pytile.compile(main, pass_configs=switches)


def test_tma_adds_tiles_that_overlap_and_overhang(hopper):
    kernel, a, y = added_products(), ints(3, 64, 16), ints(150, 72)
    for start in (0, 7, -20):
        want = np.pad(y, ((64, 64), (0, 64)))
        for block, step in np.ndindex(2, 3):
            want[64 + start + step * 48 :, block * 16 :][:64, :64] += 2 * a[step] @ a[step].T
        assert_array_equal(call(kernel, start, a.astype("float16"), y), want[64:-64, :72])
    assert "tma-reduce" in remark_ids(kernel)
    assert "tma-reduce" not in remark_ids(added_products(**{"pytile.disable_tma_reduce": True}))


@pytest.mark.parametrize("rises", [True, False])
def test_the_longest_blocks_start_first_and_each_runs_once(backend, rises):
    @T.prim_func
    def main(rows: T.int32, a: T.Tensor((16, 16), "float16"), y: T.Tensor((11, 3, 16, 16), "float32")):
        with T.Kernel(3, rows, threads=32) as (bx, by):
            tile, total = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
            T.copy(a, tile)
            T.fill(total, by)
            for _ in range(bx if rises else 2 - bx):
                T.gemm(tile, tile, total)
            T.atomic_add(y[by, bx, :, :], total)

    kernel, a = pytile.compile(main), ints(16, 16)
    row, column = np.indices((11, 3, 1, 1))[:2]
    want = row + (column if rises else 2 - column) * (a @ a)
    assert_array_equal(call(kernel, 11, a.astype("float16"), np.zeros((11, 3, 16, 16), "float32")), want)
    assert "longest-first" in remark_ids(kernel)


def test_the_queries_are_freed_before_the_last_values_are_used(hopper):
    """In a persistent grid, so that the next tile's are on their way."""
    heads = T.dynamic("heads")
    q, k, v = (normal(1, 2, 320, 128, dtype="float16") for _ in range(3))
    kernel = pytile.compile(workloads.attention(1, heads, 320, 128, True))
    assert_allclose(call(kernel, q, k, v, poison(1, 2, 320, 128, dtype="float16")), attended(q, k, v, True), atol=2e-3)
    assert "zeros of subnormals" in remarks(kernel, "short-exponential")
    after_loop = kernel.get_kernel_source().split("pt::arrive_named")[-1]
    assert re.search(r"mbarrier_arrive\(q_tile_empty.*wgmma_commit", after_loop, re.S)


def test_the_backward_example_has_its_fast_paths_at_full_size(on_hopper, torch):
    from benchmarks import attention

    half, single = np.empty((32, 4096, 128), "float16"), np.empty((32, 4096), "float32")
    kernel = attention.backward_example().attention_backward.compile(*[half] * 5, single)
    assert {"tma-reduce", "overlap", "longest-first", "mask-skipped"} <= set(remark_ids(kernel))
    assert "fewer-stages" not in remark_ids(kernel)


@pytest.mark.parametrize("is_own", [True, False])
def test_weights_are_flushed_only_under_their_own_rows_maximum(hopper, is_own):
    @T.prim_func
    def main(a: T.Tensor((64, 16), "float16"), b: T.Tensor((64, 16), "float16"), y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((64, 16), "float16"), T.alloc_shared((64, 16), "float16")
            s, p = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float16")
            top, total = T.alloc_fragment((64,), "float32"), T.alloc_fragment((64,), "float32")
            out = T.alloc_fragment((64, 16), "float32")
            T.copy(a, left)
            T.copy(b, right)
            for _ in range(2):
                T.gemm(left, right, s, transpose_B=True, clear_accum=True)
                T.reduce_max(s, top, dim=1 if is_own else 0)
                for i, j in T.Parallel(64, 64):
                    s[i, j] = T.exp2(s[i, j] - top[i if is_own else j])
                T.reduce_sum(s, total, dim=1)
                T.copy(s, p)
                T.gemm(p, right, out, clear_accum=True)
            T.copy(total, y)

    kernel, a, b = pytile.compile(main), np.zeros((64, 16), "float16"), np.ones((64, 16), "float16")
    a[0, 0] = 130
    assert_array_equal(call(kernel, a, b, poison(64)), [64] + [64 if is_own else 2.0**-124] * 63)
    assert ("zeros of subnormals" in remarks(kernel, "short-exponential")) == is_own
