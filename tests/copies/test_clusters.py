"""Clusters of any shape: their barrier, copies into a peer's shared memory, and loads for the blocks of a mask."""

import numpy as np
import pytest
from inspection import remarks
from numpy.testing import assert_array_equal
from support import ints, poison, run

import pytile
import pytile.language as T


@pytest.fixture
def emulate(cxx, monkeypatch):
    monkeypatch.setenv("PYTILE_BACKEND", "emulate")
    monkeypatch.setenv("PYTILE_ARCH", "sm_90a")


def passing_on(dims):
    """Each block tells the next of its cluster where it is."""
    n, size = T.dynamic("n"), int(np.prod(dims))

    @T.prim_func
    def main(y: T.Tensor((2, n, 4, 3), "int32")):
        with T.Kernel(4, n, 2, threads=33, cluster_dims=dims) as (bx, by, bz):
            own, heard = T.alloc_shared((3,), "int32"), T.alloc_shared((3,), "int32")
            own[0], own[1], own[2] = bx, by, bz
            T.copy_cluster(own, heard, dst_block=(T.block_rank_in_cluster() + 1) % size)
            T.cluster_sync()
            T.copy(heard, y[bz, by, bx, :])

    return main


@pytest.mark.parametrize("dims", [(1, 1, 1), (2, 1, 1), (1, 3, 1), (2, 2, 2), (4, 2, 2)])
def test_ranks_count_along_x_first(hopper, dims):
    place = np.stack(np.indices((2, 6, 4))[::-1], axis=-1)
    within = place % dims
    rank = np.ravel_multi_index(tuple(np.moveaxis(within, -1, 0)), dims, order="F")
    sender = np.stack(np.unravel_index((rank - 1) % np.prod(dims), dims, order="F"), axis=-1)
    assert_array_equal(run(passing_on(dims), poison(2, 6, 4, 3, dtype="int32")), place - within + sender)


def test_clusters_must_divide_the_grid_along_y(hopper):
    with pytest.raises(pytile.ArgumentError, match="5 blocks along y, which is not a multiple of cluster_dims=2"):
        run(passing_on((1, 2, 1)), poison(2, 5, 4, 3, dtype="int32"))


def exchanging(shape, box, dtype="float32", threads=64, order="mbarrier"):
    """Two blocks swap part of a tile, twice."""
    part = tuple(slice(*span) for span in box)

    @T.prim_func
    def main(x: T.Tensor((2, *shape), dtype), y: T.Tensor((2, 2, *shape), dtype)):
        with T.Kernel(2, threads=threads, cluster_dims=2) as block:
            own, heard, full = T.alloc_shared(shape, dtype), T.alloc_shared(shape, dtype), T.alloc_barrier(1)
            T.copy(x[block], own)
            for turn in range(2):
                T.fill(heard, turn)
                T.cluster_sync()
                barrier = full if order == "mbarrier" else None
                T.copy_cluster(own[part], heard[part], dst_block=1 - block, remote_barrier=barrier)
                if order == "mbarrier":
                    T.barrier_wait(full, turn)
                elif order:
                    T.cluster_arrive(relaxed=order == "relaxed")
                    T.cluster_wait()
                T.copy(heard, y[turn, block], disable_tma=True)

    return main, part


@pytest.mark.parametrize("order", ["mbarrier", "halves"])
@pytest.mark.parametrize(
    ("shape", "box", "dtype", "threads", "size"),
    [((8, 64), ((0, 8), (0, 64)), "float16", 64, 16), ((5, 14), ((1, 4), (2, 8)), "int8", 7, 2)],
)
def test_blocks_swap_tiles(hopper, shape, box, dtype, threads, size, order):
    (program, part), x = exchanging(shape, box, dtype, threads, order), ints(2, *shape, dtype=dtype, low=2, high=60)
    expected = np.stack([np.full_like(x, turn) for turn in range(2)])
    expected[(..., *part)] = x[(slice(None, None, -1), *part)]
    assert_array_equal(run(program, x, poison(2, 2, *shape, dtype=dtype)), expected)
    assert f"{size} bytes at a time" in remarks(pytile.compile(program, arch="sm_90a"), "remote-copy")


@pytest.mark.parametrize("order", [None, "relaxed"])
def test_a_peers_write_needs_a_barrier(emulate, order):
    program, _ = exchanging((64,), ((0, 64),), order=order)
    with pytest.raises(pytile.KernelFault, match="data race"):
        run(program, ints(2, 64), poison(2, 2, 64))


def test_an_arrival_after_a_copy_orders_the_cluster():
    text = pytile.compile(exchanging((64,), ((0, 64),))[0], arch="sm_90a").get_ptx()
    assert "mbarrier.arrive.release.cluster" in text
    assert "try_wait.parity.acquire.cluster" in text


def test_wgmma_reads_what_a_peer_wrote(hopper):
    @T.prim_func
    def main(x: T.Tensor((2, 64, 64), "float16"), y: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(2, threads=128, cluster_dims=2) as block:
            own, heard = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(x[block], own)
            T.copy_cluster(own, heard, dst_block=1 - block)
            T.cluster_sync()
            T.gemm(own, heard, total, clear_accum=True)
            T.copy(total, y[block])

    x = ints(2, 64, 64, dtype="float16")
    assert_array_equal(run(main, x, poison(2, 64, 64)), x.astype("float32") @ x[::-1])


@pytest.mark.parametrize("backend_name", ["interpret", "emulate"])
def test_a_wait_needs_its_arrival(emulate, monkeypatch, backend_name):
    @T.prim_func
    def main(y: T.Tensor((2,), "int32")):
        with T.Kernel(2, threads=32, cluster_dims=2) as block:
            T.cluster_wait()
            y[block] = 1

    monkeypatch.setenv("PYTILE_BACKEND", backend_name)
    with pytest.raises(pytile.KernelFault, match="where it has not arrived"):
        run(main, poison(2, dtype="int32"))


def masked(mask, by_hand=False, columns=32, dims=(2, 2)):
    @T.prim_func
    def main(x: T.Tensor((3, 4, 8, columns), "float32"), y: T.Tensor((3, 4, 8, columns), "float32")):
        with T.Kernel(*dims, threads=40, cluster_dims=dims):
            tile, rank = T.alloc_shared((8, columns), "float32"), T.block_rank_in_cluster()
            for turn in range(3):
                if by_hand:
                    full = T.alloc_barrier(40)
                    T.cluster_sync()
                    T.tma_copy(x[turn, rank], tile, barrier=full, cluster_mask=mask)
                    T.barrier_arrive(full)
                    T.barrier_wait(full, turn)
                else:
                    T.copy_cluster(x[turn, rank], tile, cluster_mask=mask)
                T.copy(tile, y[turn, rank])

    return main


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(("mask", "sources"), [(0b1010, [0, 1, 2, 1]), (0b1111, [0] * 4), (0b0100, [0, 1, 2, 3])])
def test_the_first_of_a_mask_fetches_for_all(hopper, mask, sources, by_hand):
    x = ints(3, 4, 8, 32)
    assert_array_equal(run(masked(mask, by_hand), x, poison(*x.shape)), x[:, sources])


def test_a_multicast_along_y(hopper):
    @T.prim_func
    def main(x: T.Tensor((16, 64), "float32"), y: T.Tensor((2, 16, 64), "float32")):
        with T.Kernel(1, 2, threads=32, cluster_dims=(1, 2)) as (_, block):
            tile, full = T.alloc_shared((16, 64), "float32"), T.alloc_barrier(1)
            T.tma_copy(x, tile, barrier=full, multicast=True, arrive=True)
            T.barrier_wait(full, 0)
            T.copy(tile, y[block])

    x = ints(16, 64)
    assert_array_equal(run(main, x, poison(2, 16, 64)), [x, x])


def test_refusals():
    with pytest.raises(pytile.CompileError, match="only TMA can load a tile for the blocks of a cluster_mask"):
        pytile.compile(masked(0b11, columns=7), arch="sm_90a")
    with pytest.raises(pytile.CompileError, match="0b10001 names blocks outside the cluster, which has 4"):
        pytile.compile(masked(0b10001), arch="sm_90a")
    with pytest.raises(pytile.CompileError, match="clusters need sm_90"):
        pytile.compile(passing_on((1, 1, 1)), arch="sm_80")


def test_threads_that_have_returned_are_left_out_of_the_barrier(hopper):
    @T.prim_func
    def main(x: T.Tensor((2, 64), "int32"), y: T.Tensor((2, 64), "int32")):
        with T.Kernel(2, threads=64, cluster_dims=2) as block:
            t = T.get_thread_binding()
            if x[block, t] < 0:
                T.thread_return()
            x[block, t] += 10
            T.cluster_sync()
            y[block, t] = x[1 - block, 63 - t]

    x = ints(2, 64, dtype="int32")
    expected = np.where(x < 0, 77, np.where(x < 0, x, x + 10)[::-1, ::-1])
    assert_array_equal(run(main, x, poison(2, 64, dtype="int32")), expected)
