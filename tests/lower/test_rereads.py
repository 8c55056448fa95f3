"""A loop that reads a long row again goes backwards where no trip needs another, and gives the caches hints."""

import numpy as np
import pytest
from inspection import remark_ids, remarks
from numpy.testing import assert_array_equal
from support import call, ints

import pytile
import pytile.language as T
from benchmarks import value_kernels
from pytile.lower.tileops import rereads

TILE = 256


def twice(second, rows, length):
    matrix = T.Tensor((rows, length), "float32")

    @T.prim_func
    def main(x: matrix, weight: T.Tensor((length,), "float32"), y: matrix):
        with T.Kernel(rows, threads=32) as row:
            tile, total = T.alloc_fragment(TILE, "float32"), T.alloc_var("float32")
            for at in range(T.ceildiv(length, TILE)):
                total += x[row, at * TILE : at * TILE + TILE].sum()
            T.clear(tile)
            for k in range(T.ceildiv(length, TILE)):
                second(x[row, :], weight, y[row, :], tile, total, k * TILE)

    return main


@T.macro
def scaled(x, weight, y, tile, total, at):
    T.copy(x[at : at + TILE], tile)
    for j in T.Parallel(TILE):
        y[at + j] = (tile[j] - total) * weight[at + j]


@T.macro
def running(x, weight, y, tile, total, at):
    for j in T.Parallel(TILE):
        tile[j] += x[at + j]
        y[at + j] = tile[j]


@T.macro
def partly_refilled(x, weight, y, tile, total, at):
    for j in T.Parallel(TILE):
        if x[at + j] > 0:
            tile[j] = x[at + j]
    T.copy(tile, y[at : at + TILE])


@T.macro
def overlapping(x, weight, y, tile, total, at):
    for j in T.Parallel(TILE + 1):
        y[at + j] = x[at + j] + j


@T.macro
def from_the_last_trip(x, weight, y, tile, total, at):
    for j in T.Parallel(TILE):
        y[at + j] = x[at + j] + y[at + j - TILE]


@pytest.mark.parametrize(
    "second, obstacle",
    [
        (scaled, None),
        (running, "`tile` outlives"),
        (partly_refilled, "`tile` outlives"),
        (overlapping, "meet in `y`"),
        (from_the_last_trip, "meet in `y`"),
    ],
)
def test_only_independent_trips_are_reversed(second, obstacle):
    kernel = pytile.compile(twice(second, 1024, 32768), arch="sm_90a")
    assert ("reread-reversed" in remark_ids(kernel)) == (obstacle is None)
    assert obstacle is None or obstacle in remarks(kernel, "reread-declined")


@pytest.mark.parametrize("length", [1000, 1001])
def test_a_reversed_loop_gives_the_same(backend, monkeypatch, length):
    monkeypatch.setattr(rereads, "_LEAST_BLOCK_BYTES", 0)
    monkeypatch.setattr(rereads, "_LEAST_GRID_BYTES", 0)
    x, weight, kernel = ints(3, length), ints(length), pytile.compile(twice(scaled, 3, length))
    assert_array_equal(call(kernel, x, weight, np.zeros_like(x)), (x - x.sum(1, keepdims=True)) * weight)
    assert "reread-reversed" in remark_ids(kernel)


def test_a_walk_that_is_not_the_last_evicts_nothing():
    kernel = pytile.compile(value_kernels.softmax(256, 1 << 20), arch="sm_90a")
    assert ".cs" not in kernel.get_ptx()


def test_what_all_blocks_read_is_not_evicted():
    ptx = pytile.compile(twice(scaled, 1024, 32768), arch="sm_90a").get_ptx()
    assert ptx.count("ld.global.cs") == ptx.count("st.global.cs") > 0
    for program, configs in (
        (twice(scaled, 8, 32768), {}),
        (twice(scaled, 1024, 32768), {"pytile.disable_cached_rereads": True}),
    ):
        assert ".cs" not in pytile.compile(program, arch="sm_90a", pass_configs=configs).get_ptx()
