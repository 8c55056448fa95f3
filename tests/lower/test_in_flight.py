"""What is still in flight keeps its memory and its registers, and the emulator tells when a program forgets that."""

import inspect
import re

import numpy as np
import pytest
from inspection import remarks
from numpy.testing import assert_array_equal
from support import ints, poison, run

import pytile
import pytile.language as T

TILE, HALVES = T.Tensor((64, 64), "float32"), T.Tensor((64, 64), "float16")


def offsets(program):
    text = remarks(pytile.compile(program, arch="sm_90a"), "shared-layout")
    return {name: int(at) for name, at in re.findall(r"`(\w+)` \[.*?\] at byte (\d+)", text)}


def test_a_store_after_the_roles_sees_what_they_wrote(hopper):
    @T.prim_func
    def main(x: TILE, y: TILE):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((64, 64), "float32")
            with T.ws(1):
                for i, j in T.Parallel(64, 64):
                    tile[i, j] = x[i, j] + 1
            T.tma_copy(tile, y)

    x = ints(64, 64)
    assert_array_equal(run(main, x, poison(64, 64)), x + 1)


def test_a_role_reuses_the_bytes_of_an_earlier_store(hopper):
    @T.prim_func
    def main(y: TILE, z: TILE):
        with T.Kernel(1, threads=256):
            early, late = T.alloc_shared((64, 64), "float32"), T.alloc_shared((64, 64), "float32")
            T.fill(early, 1)
            T.tma_copy(early, y)
            with T.ws(1):
                T.fill(late, 2)
                T.copy(late, z)

    y, z = poison(64, 64), poison(64, 64)
    pytile.compile(main)(y, z)
    assert (y == 1).all() and (z == 2).all()


def test_one_thread_refills_the_tile_of_a_store(hopper):
    @T.prim_func
    def main(x: TILE, y: TILE, z: TILE):
        with T.Kernel(1, threads=128):
            tile, loaded = T.alloc_shared((64, 64), "float32"), T.alloc_barrier(1)
            T.fill(tile, 1)
            T.tma_copy(tile, y)
            if T.get_thread_binding() == 0:
                T.tma_copy(x, tile, barrier=loaded)
                T.barrier_arrive(loaded)
            T.barrier_wait(loaded, 0)
            T.copy(tile, z)

    x, y, z = ints(64, 64), poison(64, 64), poison(64, 64)
    pytile.compile(main)(x, y, z)
    assert (y == 1).all() and (z == x).all()


def test_a_tile_that_is_loaded_and_never_read_lasts_until_its_wait(hopper):
    @T.prim_func
    def main(x: TILE, y: TILE):
        with T.Kernel(1, threads=128):
            unread, other = T.alloc_shared((64, 64), "float32"), T.alloc_shared((64, 64), "float32")
            loaded = T.alloc_barrier(128)
            T.tma_copy(x, unread, barrier=loaded)
            T.barrier_arrive(loaded)
            T.fill(other, 2)
            T.copy(other, y)
            T.barrier_wait(loaded, 0)

    assert (run(main, ints(64, 64), poison(64, 64)) == 2).all()


def test_a_multicast_may_land_before_a_block_gets_to_it(hopper):
    pair = T.Tensor((2, 64, 64), "float32")

    @T.prim_func
    def main(x: TILE, y: pair, z: pair):
        with T.Kernel(2, threads=128, cluster_dims=2) as block:
            early, common = T.alloc_shared((64, 64), "float32"), T.alloc_shared((64, 64), "float32")
            loaded = T.alloc_barrier(128)
            T.fill(early, 2)
            T.copy(early, y[block, :, :])
            T.tma_copy(x, common, barrier=loaded, multicast=True)
            T.barrier_arrive(loaded)
            T.barrier_wait(loaded, 0)
            T.copy(common, z[block, :, :])

    x, y, z = ints(64, 64), poison(2, 64, 64), poison(2, 64, 64)
    pytile.compile(main)(x, y, z)
    assert (y == 2).all() and (z == x).all()
    assert offsets(main)["early"] != offsets(main)["common"]


@pytest.mark.parametrize("second", ["wgmma_gemm", "gemm"])
def test_a_gemm_that_steps_down_waits_for_those_in_flight(hopper, second):
    @T.prim_func
    def main(a: HALVES, c: TILE):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(a, tile)
            T.wgmma_gemm(tile, tile, total, clear_accum=True)
            getattr(T, second)(tile[:, :8], tile[:8, :], total)
            T.wait_wgmma(0)
            T.copy(total, c)

    a = ints(64, 64)
    assert_array_equal(run(main, a.astype("float16"), poison(64, 64)), a @ a + a[:, :8] @ a[:8])


def test_an_operand_lasts_until_a_wait_in_the_next_iteration(hopper):
    @T.prim_func
    def main(x: T.Tensor((3, 64, 64), "float16"), z: HALVES, y: TILE):
        with T.Kernel(1, threads=128):
            total = T.alloc_fragment((64, 64), "float32")
            for k in range(3):
                tile, other = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
                T.fill(other, 1)
                T.copy(other, z)
                T.wait_wgmma(0)
                T.copy(x[k, :, :], tile)
                T.wgmma_gemm(tile, tile, total, clear_accum=k == 0)
            T.wait_wgmma(0)
            T.copy(total, y)

    x = ints(3, 64, 64)
    assert_array_equal(run(main, x.astype("float16"), poison(64, 64, dtype="float16"), poison(64, 64)), sum(x @ x))


@pytest.mark.parametrize("after_writing", [False, True])
def test_a_loop_that_ends_after_a_write_is_followed_by_a_fence(hopper, after_writing):
    @T.prim_func
    def main(y: TILE, z: TILE, last: T.int32):
        with T.Kernel(1, threads=128):
            tile, turn = T.alloc_shared((64, 64), "float32"), T.alloc_var("int32")
            while True:
                T.fill(tile, turn)
                if after_writing and turn == last:
                    break
                T.tma_copy(tile, y)
                if turn == last:
                    break
                turn += 1
            T.tma_copy(tile, z)

    y, z = poison(64, 64), poison(64, 64)
    pytile.compile(main)(y, z, 2)
    assert (y == 2 - after_writing).all() and (z == 2).all()
    assert (pytile.compile(main, arch="sm_90a").get_kernel_source().count("fence_proxy_async") > 1) == after_writing


def test_a_wait_stays_below_the_work_that_overlaps_its_wgmma():
    @T.prim_func
    def main(x: HALVES, y: TILE):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            early, late = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.copy(x, tile)
            T.wgmma_gemm(tile, tile, early, clear_accum=True)
            T.wgmma_gemm(tile, tile, late, transpose_B=True, clear_accum=True)
            T.wait_wgmma(1)
            for i, j in T.Parallel(64, 64):
                early[i, j] = T.exp2(early[i, j] * 2)
            T.wait_wgmma(0)
            for i, j in T.Parallel(64, 64):
                y[i, j] = early[i, j] + late[i, j]

    source = pytile.compile(main, arch="sm_90a").get_kernel_source()
    assert re.findall(r"wgmma_wait<\d>|exp2|end_block", source)[:4] == [
        "wgmma_wait<1>",
        "exp2",
        "end_block",
        "wgmma_wait<0>",
    ]


def test_registers_are_given_up_before_any_wait():
    """An increase blocks until the decrease is made, which must therefore not wait for the other role."""

    @T.prim_func
    def main(y: TILE):
        with T.Kernel(1, threads=384):
            done = T.alloc_barrier(256)
            with T.ws(0):
                T.barrier_wait(done, 0)
                T.set_max_nreg(40, 0)
            with T.ws(1, 2):
                T.set_max_nreg(232, 1)
                T.fill(y, 1)
                T.barrier_arrive(done)

    source = pytile.compile(main, arch="sm_90a").get_kernel_source()
    assert source.index("setmaxnreg<40") < source.index("mbarrier_wait")


def pipeline(early=False, arrivals=128):
    @T.prim_func
    def main(x: T.Tensor((256, 64), "float16"), y: TILE):
        with T.Kernel(1, threads=256):
            tiles, total = T.alloc_shared((2, 64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_barrier([arrivals] * 2), T.alloc_barrier([128] * 2)
            with T.ws(0):
                for k in range(4):
                    T.barrier_wait(empty[k % 2], k // 2 + 1)
                    T.tma_copy(x[k * 64, 0], tiles[k % 2], barrier=full[k % 2])
                    T.barrier_arrive(full[k % 2])
            with T.ws(1):
                for k in range(4):
                    T.barrier_wait(full[k % 2], k // 2)
                    T.wgmma_gemm(tiles[k % 2], tiles[k % 2], total, clear_accum=k == 0)
                    if not early:
                        T.wait_wgmma(0)
                    T.barrier_arrive(empty[k % 2])
                    T.wait_wgmma(0)
                T.copy(total, y)

    return main


def line_of(words):
    lines, first = inspect.getsourcelines(pipeline)
    return rf"line {first + next(n for n, line in enumerate(lines) if words in line)}\b"


def test_the_pipeline_is_right_as_it_stands(hopper):
    x = ints(4, 64, 64)
    assert_array_equal(run(pipeline(), x.reshape(256, 64).astype("float16"), poison(64, 64)), np.sum(x @ x, axis=0))


@pytest.mark.parametrize("backend", ["emulate"], indirect=True)
@pytest.mark.parametrize(
    ("mistake", "kind", "lines"),
    [
        ({"early": True}, "data race", ["T.tma_copy", "T.wgmma_gemm"]),
        ({"arrivals": 129}, "deadlock", ["T.barrier_wait(full", "T.barrier_wait(empty"]),
    ],
    ids=["a stage released too early", "a barrier that can never complete"],
)
def test_the_emulator_reports_mistakes_at_their_lines(backend, mistake, kind, lines):
    with pytest.raises(pytile.KernelFault, match=kind) as fault:
        run(pipeline(**mistake), ints(256, 64, dtype="float16"), poison(64, 64))
    assert all(re.search(line_of(words), str(fault.value)) for words in lines), fault.value
