"""Control flow, scopes and thread indices as TVM's builder spells them."""

import numpy as np
import pytest
from support import call, ints, poison

import pytile


def test_branches_and_loops_in_a_plain_helper(backend, tilelang, T):
    def collatz(n, steps, counts):
        with T.While(n[0] != 1):
            with T.If(n[0] % 2 == 0):
                with T.Then():
                    n[0] = n[0] // 2
                with T.Else():
                    n[0] = 3 * n[0] + 1
            with T.If(counts):
                with T.Then():
                    steps[0] += 1
                with T.Else():
                    T.loop_break()

    @tilelang.jit
    def kernel(counts: bool, y):
        with T.Kernel(threads=9):
            t, n, steps = T.launch_thread("threadIdx.x", 9), T.alloc_local(1, "int32"), T.alloc_local(1, "int32")
            n[0], steps[0] = t + 1, 0
            collatz(n, steps, counts)
            y[t] = steps[0]

    assert call(kernel, True, poison(9, dtype="int32")).tolist() == [0, 1, 7, 2, 5, 8, 16, 3, 19]
    assert not call(kernel, False, poison(9, dtype="int32")).any()


def test_a_while_evaluates_its_atomics_and_loads_anew(backend, tilelang, T):
    @tilelang.jit
    def kernel(y):
        with T.Kernel(threads=1):
            with T.While(y[0] > T.atomic_add(y[1], 1, return_prev=True)):
                y[0] -= 1

    assert call(kernel, np.int32([10, 0])).tolist() == [5, 6]


def test_jumps(backend, tilelang, T):
    @tilelang.jit
    def kernel(x, y):
        with T.Kernel(1, threads=1):
            with T.launch_thread(T.env_thread("blockIdx.x"), 1) as block, T.attr(0, "pragma_unroll_explicit", 1):
                for k in range(block, 8):
                    with T.If(T.tvm_thread_invariant(x[k] < 0)):
                        with T.Then():
                            continue
                        with T.Else():
                            y[k] = 1
                    if x[k] == 1:
                        T.continue_loop()
                    if x[k] == 2:
                        T.evaluate(T.break_loop())
                    y[k] = T.__ffs(x[k]) + 10

    assert call(kernel, np.int32([8, -1, 1, 0, 2, 4, 4, 4]), poison(8)).tolist() == [14, 77, 1, 10, 1, 77, 77, 77]


@pytest.mark.parametrize("threads", [8, 40])
def test_a_reduction_of_two_values_across_threads(backend, tilelang, T, threads):
    def first_greatest(a, at_a, b, at_b):
        keeps = (a > b) | ((a == b) & (at_a < at_b))
        return T.Select(keeps, a, b), T.Select(keeps, at_a, at_b)

    @tilelang.jit
    def kernel(x, y):
        with T.Kernel(threads=threads):
            t, best, place = T.get_thread_binding(), T.alloc_local(1, "float32"), T.alloc_local(1, "int32")
            with T.attr(T.comm_reducer(first_greatest, [-99.0, 0]), "reduce_scope", 0):
                T.tvm_thread_allreduce(T.uint32(2), x[t], t, True, best[0], place[0], t)
            y[t] = place[0] * 100 + best[0]

    x = ints(threads)
    assert (call(kernel, x, poison(threads)) == x.argmax() * 100 + x.max()).all()


@pytest.mark.parametrize(
    ("case", "message"),
    [("else", "T.Else is misplaced"), ("if", "needs a `with T.Then"), ("attr", "no meaning"), ("while", "again")],
)
def test_what_is_refused(tilelang, T, case, message):
    @tilelang.jit
    def kernel(x):
        with T.Kernel():
            if case == "while":
                with T.While(x[0] > 0 and T.atomic_load(x[1]) > 0):
                    x[0] = 0
            with T.If(x[0] > 0):
                if case == "else":
                    T.Else().__enter__()
                if case == "attr":
                    T.attr(x, "volatile_scope", 1)

    with pytest.raises(pytile.CompileError, match=message):
        kernel(ints(2))


@pytest.mark.parametrize("scope", ["cluster", "global", None])
def test_barriers_by_their_scope(hopper, tilelang, T, scope):
    @tilelang.jit
    def kernel(x, y):
        with T.ClusterKernel(2, threads=32, cluster_dims=2) as block:
            t = T.get_thread_binding()
            x[block, t] += 1
            if t < 3:
                T.tvm_storage_sync("warp")
            T.tvm_storage_sync(scope) if scope else T.sync_global()
            y[block, t] = x[1 - block, 31 - t]

    x = ints(2, 32)
    assert (call(kernel, x, poison(2, 32)) == x[::-1, ::-1] + 1).all()
