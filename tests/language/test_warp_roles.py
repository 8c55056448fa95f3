"""Warp roles, mbarriers, TMA copies, clusters and persistent loops give the same values on every back end."""

import itertools
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import POISON, ROOT, call, ints, poison, run
from tracing import run_cell

import pytile
import pytile.language as T


@pytest.mark.parametrize("k", [328, 131], ids=["aligned rows", "rows that TMA cannot load"])
def test_the_example_of_the_manual(hopper, k):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/hopper.md").read_text(), re.DOTALL)
    a, b = ints(300, k, dtype="float16", low=-2, high=3), ints(k, 264, dtype="float16", low=-2, high=3)
    assert_array_equal(run_cell(example)["matmul"](a, b, blocks=4), a.astype("float32") @ b.astype("float32"))


@pytest.mark.parametrize(("producer", "consumers"), [((0,), (1,)), ((2,), (0, 1))])
@pytest.mark.parametrize("stages", [1, 3])
def test_a_pipeline_of_tma_loads(hopper, producer, consumers, stages):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(x: T.Tensor((rows, 64), "float32"), y: T.Tensor((16, 64), "float32")):
        with T.Kernel(1, threads=128 + 128 * len(consumers)):
            tiles, total = T.alloc_shared((stages, 16, 64), "float32"), T.alloc_fragment((16, 64), "float32")
            full, empty = T.alloc_barrier([128] * stages), T.alloc_barrier([128 * len(consumers)] * stages)
            with T.ws(*consumers):
                T.clear(total)
            for k in range(T.ceildiv(rows, 16)):
                stage, parity = k % stages, k // stages % 2
                with T.ws(*producer):
                    T.barrier_wait(empty[stage], parity ^ 1)
                    T.tma_copy(x[k * 16, 0], tiles[stage], barrier=full[stage])
                    T.barrier_arrive(full[stage])
                with T.ws(*consumers):
                    T.barrier_wait(full[stage], parity)
                    for i, j in T.Parallel(16, 64):
                        total[i, j] += tiles[stage, i, j] * (k + 1)
                    T.barrier_arrive(empty[stage])
            T.copy(total, y)

    x = ints(121, 64)
    tiles = np.pad(x, ((0, 7), (0, 0))).reshape(8, 16, 64)
    assert_array_equal(run(main, x, poison(16, 64)), np.einsum("k,kij->ij", np.arange(1, 9), tiles))


def test_mbarriers_and_tma_copies_need_no_role(hopper):
    @T.prim_func
    def main(x: T.Tensor((40, 64), "float16"), y: T.Tensor((40, 64), "float16")):
        with T.Kernel(2) as b:
            tile, landed = T.alloc_shared((32, 64), "float16"), T.alloc_barrier(1)
            T.tma_copy(x[b * 32, 0], tile, barrier=landed)
            if T.get_thread_binding() == 0:
                T.barrier_arrive(landed)
            T.barrier_wait(landed, 0)
            for i, j in T.Parallel(32, 64):
                tile[i, j] += 1
            T.fence_proxy_async()
            T.tma_copy(tile, y[b * 32, 0])

    x = ints(40, 64, dtype="float16")
    assert_array_equal(run(main, x, poison(40, 64, dtype="float16")), x + 1)


def test_a_role_keeps_the_blocks_thread_ids_and_its_own_scalars(hopper):
    @T.prim_func
    def main(y: T.Tensor((3, 384), "int32")):
        with T.Kernel(1, threads=384):
            t, count = T.get_thread_binding(), T.alloc_var("int32", 5)
            with T.ws(2):
                count += T.shfl_xor(t, 1)
            doubled, mirrored = T.alloc_var("int32", count * 2), 383 - t
            with T.ws(1):
                for i in T.Parallel(256):
                    count += 1
                    if i < 128:
                        y[2, i] = t
            y[0, mirrored], y[1, t] = doubled, count

    t = np.arange(384)
    shuffled, y = 5 + (t >= 256) * (t ^ 1), run(main, poison(3, 384, dtype="int32"))
    assert_array_equal(y[:2], [shuffled[::-1] * 2, shuffled + 2 * (t // 128 == 1)])
    assert_array_equal(y[2], np.where(t < 128, t + 128, POISON))


def test_the_block_meets_before_and_after_its_roles(hopper):
    @T.prim_func
    def main(x: T.Tensor((256,), "int32"), y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            given, made = T.alloc_shared(256, "int32"), T.alloc_shared(256, "int32")
            T.copy(x, given)
            with T.ws(0):
                T.copy(given[128:], made[:128])
            with T.ws(1):
                T.cumsum(given[:128], made[128:])
            T.copy(made[::-1], y)

    x = ints(256, dtype="int32")
    assert_array_equal(run(main, x, poison(256, dtype="int32")), np.concatenate([x[128:], x[:128].cumsum()])[::-1])


def test_a_barrier_between_roles_is_for_the_whole_block(hopper):
    @T.prim_func
    def main(y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=384):
            t, ids = T.get_thread_binding(), T.alloc_shared(128, "int32")
            with T.ws(0):
                y[t] = 0
            with T.ws(2):
                ids[t - 256] = t
            T.sync_threads()
            with T.ws(0):
                y[t] += ids[127 - t]

    assert_array_equal(run(main, poison(128, dtype="int32")), 383 - np.arange(128))


def test_a_tile_operation_between_roles_belongs_to_its_fragments_role(hopper):
    @T.prim_func
    def main(x: T.Tensor((4, 128), "int32"), y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256):
            total, spare = T.alloc_fragment(128, "int32"), T.alloc_fragment(128, "int32")
            T.clear(total)
            for k in range(4):
                with T.ws(1):
                    for i in T.Parallel(128):
                        total[i] += x[k, i]
                T.copy(total, spare)
                for i in T.Parallel(128):
                    spare[i] *= 2
                T.copy(spare, total)
            T.copy(total, y)

    x = ints(4, 128, dtype="int32")
    assert_array_equal(run(main, x, poison(128, dtype="int32")), [16, 8, 4, 2] @ x)


@pytest.mark.parametrize("size", [2, 4])
def test_a_cluster_shares_its_loads(hopper, size):
    @T.prim_func
    def main(x: T.Tensor((160, 64), "float32"), y: T.Tensor((2 * size, 32, 64), "float32")):
        with T.Kernel(2 * size, threads=256, cluster_dims=size) as b:
            tile, total = T.alloc_shared((32, 64), "float32"), T.alloc_fragment((32, 64), "float32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128 * size)
            with T.ws(0):
                for k in range(5):
                    T.barrier_wait(empty, k + 1)
                    T.tma_copy(x[k * 32, 0], tile, barrier=full, multicast=True)
                    T.barrier_arrive(full)
            with T.ws(1):
                T.fill(total, T.block_rank_in_cluster())
                for k in range(5):
                    T.barrier_wait(full, k)
                    for i, j in T.Parallel(32, 64):
                        total[i, j] += tile[i, j]
                    for peer in range(size):
                        T.barrier_arrive(empty, cta_id=peer)
                T.copy(total, y[b])

    x, ranks = ints(160, 64), np.arange(2 * size) % size
    assert_array_equal(run(main, x, poison(2 * size, 32, 64)), x.reshape(5, 32, 64).sum(0) + ranks[:, None, None])


@pytest.mark.parametrize("rows_at_run_time", [False, True])
def test_a_grid_that_clusters_do_not_divide_is_refused_before_any_launch(hopper, rows_at_run_time):
    @T.prim_func
    def main(columns: T.int32, rows: T.int32, y: T.Tensor((2, 5), "int32")):
        with T.Kernel(1, threads=1):
            y[0, 4] = -1
        with T.Kernel(columns, rows if rows_at_run_time else 2, threads=1, cluster_dims=2) as (bx, by):
            y[by, bx] = T.block_rank_in_cluster()

    kernel, y = pytile.compile(main), poison(2, 5, dtype="int32")
    with pytest.raises(pytile.ArgumentError, match="3 blocks along x") as caught:
        kernel(3, 2, y)
    assert "cluster_dims" in caught.value.loc.text and (y == POISON).all()
    assert call(kernel, 4, 2, y).tolist() == [[0, 1, 0, 1, -1], [0, 1, 0, 1, POISON]]
    assert call(kernel, -1, 2, y)[0].tolist() == [POISON] * 4 + [-1]


def grouped(domain, group):
    """Every point, in the order in which T.Persistent numbers them."""
    return sorted(itertools.product(*map(range, domain)), key=lambda point: (point[-1] // group, point))


@pytest.mark.parametrize(("domain", "group"), [((13,), 8), ((3, 5), 8), ((3, 8), 4), ((5, 11), 4), ((2, 3, 7), 3)])
def test_persistent_numbers_every_tile_once_in_groups(backend, domain, group):
    @T.prim_func
    def main(y: T.Tensor(domain, "int32")):
        with T.Kernel(4, threads=1) as b:
            number = T.alloc_var("int32", b)
            for point in T.Persistent(domain, 4, b, group):
                y[point] += number
                number += 4

    y = run(main, poison(*domain, dtype="int32")) - POISON
    assert [y[point] for point in grouped(domain, group)] == list(range(y.size))


def test_persistent_over_a_run_time_domain(backend):
    @T.prim_func
    def main(m: T.int32, n: T.int32, blocks: T.int32, y: T.Tensor((6, 11), "int32")):
        with T.Kernel(blocks, threads=1) as b:
            number = T.alloc_var("int32", b)
            for i, j in T.Persistent([m, n], blocks, b, group_size=4):
                y[i, j] += number + 1
                number += blocks

    kernel = pytile.compile(main)
    for m, n, blocks in [(6, 11, 4), (5, 8, 3), (2, 3, 9), (1, 1, 1), (0, 5, 2), (5, 0, 2), (-2, -3, 2)]:
        expected = np.zeros((6, 11), "int32")
        for number, point in enumerate(grouped((m, n), 4)):
            expected[point] = number + 1
        assert_array_equal(call(kernel, m, n, blocks, np.zeros_like(expected)), expected)
