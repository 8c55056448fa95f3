"""Compare-and-swap, exchanges and fences, and what programs build of them."""

import numpy as np
import pytest
from support import ints, poison, run

import pytile
import pytile.language as T


@pytest.mark.parametrize("dtype", ["int16", "bfloat16", "uint32", "float32", "int64", "float64"])
@pytest.mark.parametrize("scope", ["global", "shared"])
def test_one_thread_wins_each_swap(backend, dtype, scope):
    @T.prim_func
    def main(cells: T.Tensor((3,), dtype), y: T.Tensor((2, 41), dtype)):
        with T.Kernel(1, threads=40):
            t, tile = T.get_thread_binding(), T.alloc_shared(3, dtype)
            T.copy(cells, tile)
            target = tile if scope == "shared" else cells
            y[0, t] = T.atomic_cas(target[0], 100, t)
            y[1, t] = T.atomic_exch(target[2], t)
            if t == 0:
                y[0, 40], y[1, 40] = target[0], target[2]

    swapped, exchanged = run(main, np.full(3, 100).astype(dtype), poison(2, 41, dtype=dtype)).astype(int).tolist()
    winner = swapped.index(100)
    assert swapped == [100 if t == winner else winner for t in range(41)]
    assert sorted(exchanged) == [*range(40), 100]


def test_a_swap_compares_bits_and_keeps_to_the_tensor(backend):
    @T.prim_func
    def main(expected: T.Tensor((4,), "float32"), x: T.Tensor((3,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                T.atomic_cas(x[i], expected[i], 5)

    result = run(main, np.float32([np.nan, -0.0, 2, 0]), np.float32([np.nan, 0.0, 2]))
    assert result.tolist() == [5, 0, 5]


def test_bitwise_atomics(backend):
    @T.prim_func
    def main(x: T.Tensor((33,), "int32"), y: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=33):
            T.atomic_and(y[0], x[T.get_thread_binding()] | 5)
            T.atomic_xor(y[1], x[T.get_thread_binding()])

    x = ints(33, dtype="int32")
    assert run(main, x, np.int32([-1, 9])).tolist() == [np.bitwise_and.reduce(x | 5), np.bitwise_xor.reduce(x) ^ 9]


@pytest.mark.parametrize("fenced", [False, True])
def test_blocks_take_a_lock_in_turn(backend, fenced):
    @T.prim_func
    def main(x: T.Tensor((5, 50), "int32"), lock: T.Tensor((1,), "int32"), total: T.Tensor((50,), "int32")):
        with T.Kernel(5, threads=48) as row:
            if T.get_thread_binding() == 0:
                while T.atomic_cas(lock[0], 0, 1, None if fenced else "acquire") != 0:
                    pass
                if fenced:
                    T.threadfence()
            for i in T.Parallel(50):
                total[i] += x[row, i]
            if T.get_thread_binding() == 0:
                if fenced:
                    T.threadfence()
                T.atomic_exch(lock[0], 0, None if fenced else "release")

    x = ints(5, 50, dtype="int32")
    assert np.array_equal(run(main, x, np.zeros(1, "int32"), np.zeros(50, "int32")), x.sum(0))


def last_block_sums(fence):
    @T.prim_func
    def main(parts: T.Tensor((4, 40), "int32"), done: T.Tensor((1,), "int32"), y: T.Tensor((40,), "int32")):
        with T.Kernel(4, threads=40) as row:
            t, ticket = T.get_thread_binding(), T.alloc_shared(1, "int32")
            parts[row, t] = row * t
            fence()
            if t == 0:
                ticket[0] = T.atomic_add(done[0], 1, return_prev=True)
            if ticket[0] == 3:
                fence()
                y[t] = sum(parts[other, t] for other in range(4))

    return run(main, poison(4, 40, dtype="int32"), np.zeros(1, "int32"), poison(40, dtype="int32"))


@pytest.mark.parametrize("fence", [T.threadfence, T.threadfence_system])
def test_fences_let_the_last_block_read_the_others_work(backend, fence):
    assert np.array_equal(last_block_sums(fence), 6 * np.arange(40))


@pytest.mark.parametrize("fence", [T.threadfence_block, T.sync_threads])
def test_the_emulator_sees_that_a_weaker_fence_does_not(cxx, monkeypatch, fence):
    monkeypatch.setenv("PYTILE_BACKEND", "emulate")
    with pytest.raises(pytile.KernelFault, match="data race"):
        last_block_sums(fence)
