"""Tile schedulers: every tile once, in the promised order."""

import itertools

import numpy as np
import pytest
from support import ints
from tracing import assert_refused, device

import pytile
import pytile.language as T


def order(rows, columns, swizzle, column_major):
    tiles = itertools.product(range(rows), range(columns))
    return sorted(tiles, key=lambda t: (t[1] // swizzle, *t) if column_major else (t[0] // swizzle, *t[::-1]))


@pytest.mark.parametrize(
    ("swizzle", "column_major", "cluster"), [(1, True, 1), (3, True, 2), (2, False, 1), (9, False, 1)]
)
def test_workers_take_the_tiles_in_turn(backend, swizzle, column_major, cluster):
    @pytile.kernel
    def visit(seen, rows: T.int32):
        with T.Kernel(3 * cluster, threads=5) as block:
            tiles = T.PersistentTileScheduler(rows, 7, None, swizzle, column_major, cluster)
            tiles.init(block // cluster)
            while tiles.valid():
                if block % cluster == 0:
                    seen[tiles.current_iter, block // cluster, 0] = tiles.m_idx
                    seen[tiles.current_iter, block // cluster, 1] = tiles.n_idx
                tiles.next_tile()

    visit(seen := np.full((12, 3, 2), -1, "int32"), 5)
    expected = order(T.ceildiv(5, cluster), 7, swizzle, column_major)
    assert list(map(tuple, seen.reshape(-1, 2).tolist())) == expected + [(-1, -1)] * (36 - len(expected))


@pytest.mark.parametrize(("swizzle", "column_major"), [(1, True), (3, True), (3, False), (2, False)])
def test_a_number_past_the_last_tile_is_outside_the_grid(interpret, swizzle, column_major):
    @pytile.kernel
    def places(y):
        with T.Kernel(1):
            tiles = T.PersistentTileScheduler(4, 5, 1, swizzle, column_major, stateful=False)
            for i in T.Parallel(60):
                y[i, 0], y[i, 1] = tiles.coord(i)

    places(y := np.zeros((60, 2), "int32"))
    assert list(map(tuple, y[:20].tolist())) == order(4, 5, swizzle, column_major)
    assert (y[20:] >= (4, 5)).any(1).all()


def test_a_persistent_gemm(hopper):
    @pytile.kernel
    def matmul(a, b):
        c = T.empty((192, 128), "float32")
        with T.Kernel(2) as block:
            left, right = T.alloc_shared((64, 32), a.dtype), T.alloc_shared((32, 64), a.dtype)
            total = T.alloc_fragment((64, 64), "float32")
            tiles = T.PersistentTileScheduler(3, 2, swizzle_size=2, name="tiles")
            tiles.init(block)
            while tiles.valid():
                T.clear(total)
                for k in T.Pipelined(3, num_stages=2):
                    T.copy(a[tiles.m_idx * 64, k * 32], left)
                    T.copy(b[k * 32, tiles.n_idx * 64], right)
                    T.gemm(left, right, total)
                T.copy(total, c[tiles.m_idx * 64, tiles.n_idx * 64])
                tiles.next_tile()
        return c

    a, b = ints(192, 96, dtype="float16"), ints(96, 128, dtype="float16")
    assert np.array_equal(matmul(a, b), a.astype("float32") @ b)
    assert "tiles_m_idx" in matmul.compile(a, b).get_kernel_source()


def test_a_subclass_gives_its_own_order(backend):
    class Diagonal(T.BaseTileScheduler):
        def __init__(self, size):
            super().__init__()
            self._total_tiles = size

        def update_current_idx(self, linear_idx):
            self._m_idx[0], self._n_idx[0] = linear_idx, self._total_tiles - 1 - linear_idx

    @pytile.kernel
    def mark(y):
        with T.Kernel(2) as block:
            tiles = Diagonal(5)
            tiles.init(block)
            while tiles.valid():
                y[tiles.m_idx, tiles.n_idx] = 1
                tiles.next_tile(2)

    mark(y := np.zeros((5, 5), "int32"))
    assert np.array_equal(y, np.eye(5)[::-1])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("T.PersistentTileScheduler(2, 2, stateful=False).init(0)", "has no cursor"),
        ("T.PersistentTileScheduler(2, 2, 0)", "num_workers must be at least 1"),
        ("T.PersistentTileScheduler(2, 2, swizzle_size=n)", "swizzle_size must be a constant integer"),
        ("T.BaseTileScheduler().init(0)", "must define update_current_idx"),
    ],
)
def test_misuse_is_refused(body, words):
    assert_refused(device, body, words)
