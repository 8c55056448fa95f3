"""`T.sync_grid`."""

import numpy as np
import pytest
from support import ints, poison, run

import pytile
import pytile.language as T


def test_blocks_see_what_others_wrote_before_it(backend):
    @pytile.kernel
    def kernel(x):
        (rows, n), stages = x.shape, T.empty((3, *x.shape), x.dtype)
        with T.Kernel(rows, threads=40) as row:
            other, step = (row + 1) % rows, T.alloc_var("float32", 10)
            first, second = T.alloc_shared(n, x.dtype), T.alloc_fragment(n, x.dtype)
            T.copy(x[row, :], first)
            T.cumsum(first, stages[0, row, :])
            T.sync_grid()
            T.copy(stages[0, other, :], second)
            T.copy(second, stages[1, row, :])
            T.sync_grid()
            for i in T.Parallel(n):
                stages[2, row, i] = stages[1, other, i] + step
        return stages

    x = ints(5, 50)
    np.testing.assert_array_equal(kernel(x)[2], np.roll(x.cumsum(1), -2, 0) + 10)


def carrying(threads):
    @T.prim_func
    def main(x: T.Tensor((6, 50), "int32"), posts: T.Tensor((6, 50), "int32"), y: T.Tensor((6, 50), "int32")):
        with T.Kernel(3, 2, threads=threads) as (bx, by):
            row, seen = by * 3 + bx, x[0, 0]
            tile, held = T.alloc_shared(50, "int32"), T.alloc_fragment(50, "int32")
            T.copy(x[row, :], tile)
            T.cumsum(tile, held)
            T.copy(tile, posts[row, :])
            T.sync_grid()
            for i in T.Parallel(50):
                y[row, i] = posts[5 - row, i] * tile[49 - i] + held[i] + seen

    return main


@pytest.mark.parametrize("threads", [1, 40, 128])
def test_data_on_the_chip_outlasts_it(backend, threads):
    x, outputs = ints(6, 50, dtype="int32"), poison(2, 6, 50, dtype="int32")
    assert np.array_equal(run(carrying(threads), x, *outputs), x[::-1] * x[:, ::-1] + x.cumsum(1) + x[0, 0])


def test_such_a_launch_is_cooperative(fake_gpu):
    x, outputs = ints(6, 50, dtype="int32"), poison(2, 6, 50, dtype="int32")
    run(carrying(32), x, *outputs)
    assert [launch.attributes for launch in fake_gpu.launches] == [{2: 1}]


def test_it_stands_in_a_loop_that_ends_on_data_and_in_a_loop_of_the_host(backend):
    blocks = T.dynamic("blocks")

    @T.prim_func
    def main(x: T.Tensor((blocks, 4), "int32")):
        for limit in range(10, 30, 10):
            with T.Kernel(blocks, threads=33) as row:
                tile = T.alloc_shared(4, "int32")
                while x[0, 0] < limit:
                    T.copy(x[(row + 1) % blocks, :], tile)
                    T.sync_grid()
                    for i in T.Parallel(4):
                        x[row, i] = tile[i] + row + 1
                    T.sync_grid()

    x = expected = ints(5, 4, dtype="int32")
    while expected[0, 0] < 20:
        expected = np.roll(expected, -1, 0) + np.arange(1, 6)[:, None]
    assert np.array_equal(run(main, x), expected)


def test_it_cuts_a_parallel_loop_in_two(backend):
    @T.prim_func
    def main(x: T.Tensor((200,), "int32")):
        with T.Kernel(4, threads=32) as block:
            held = T.alloc_fragment(50, "int32")
            for i in T.Parallel(50):
                at = block * 50 + i
                held[i] = x[199 - at]
                T.sync_grid()
                x[at] = held[i]

    x = ints(200, dtype="int32")
    assert np.array_equal(run(main, x), x[::-1])


@pytest.mark.parametrize("name", ["interpret", "emulate"])
def test_a_block_that_skips_it_is_a_deadlock(cxx, monkeypatch, name):
    monkeypatch.setenv("PYTILE_BACKEND", name)

    @pytile.kernel
    def kernel(x):
        with T.Kernel(3) as block:
            if block != 1:
                T.sync_grid()

    with pytest.raises(pytile.KernelFault, match="deadlock") as caught:
        kernel(ints(4))
    assert "T.sync_grid()" in caught.value.loc.text


def test_the_emulator_finds_a_race_after_it(cxx, monkeypatch):
    monkeypatch.setenv("PYTILE_BACKEND", "emulate")

    @pytile.kernel
    def kernel(x):
        with T.Kernel(2, threads=1) as block:
            first = x[1 - block]
            T.sync_grid()
            x[block] = first + x[1 - block]

    with pytest.raises(
        pytile.KernelFault, match="data race.* of block 1 .* of block 0|data race.* of block 0 .* of block 1"
    ):
        kernel(ints(2))


@pytest.mark.parametrize(
    ("case", "message"), [("threads", "whole block must"), ("role", "out of the warp role"), ("parallel", "in two")]
)
def test_every_thread_must_come_to_it(case, message):
    @pytile.kernel
    def kernel(x):
        with T.Kernel(2, threads=256):
            if case == "role":
                with T.ws(0):
                    T.sync_grid()
            for i in T.Parallel(4) if case == "parallel" else [T.get_thread_binding()]:
                if x[i] > 0:
                    T.sync_grid()

    with pytest.raises(pytile.CompileError, match=message) as caught:
        kernel(ints(4))
    assert "T.sync_grid()" in caught.value.loc.text
