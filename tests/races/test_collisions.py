"""Iterations of T.Parallel that meet at an element are refused or found; those that only seem to, work."""

import numpy as np
import pytest
from support import call

import pytile
import pytile.language as T

N = 256
X = np.arange(1, N + 1, dtype="int32")


def looped(body, scope="global"):
    """A kernel that runs `body(x, out, i)` for each i, on an `out` of zeros in that scope."""

    @T.prim_func
    def main(x: T.Tensor((N,), "int32"), y: T.Tensor((N,), "int32")):
        with T.Kernel(1, threads=64):
            out = y if scope == "global" else T.alloc_buffer((N,), "int32", scope=scope)
            T.clear(out)
            for i in T.Parallel(N):
                body(x, out, i)
            if scope != "global":
                T.copy(out, y)

    return main


@T.macro
def by_quotient(x, out, i):
    out[i // 4] += x[i]


@T.macro
def by_remainder(x, out, i):
    k = i % 100
    out[k] = T.max(out[k], x[i])


@T.macro
def under_a_condition(x, out, i):
    if i >= 200:
        out[0] += x[i]


@T.macro
def in_an_inner_loop(x, out, i):
    for k in range(4):
        out[k] += x[i]


@T.macro
def with_other_values(x, out, i):
    out[i // 2] = i


@T.macro
def from_a_neighbour(x, out, i):
    out[i] = out[(i + 1) % N] + x[i]


@pytest.mark.parametrize("scope", ["global", "shared", "local.fragment"])
@pytest.mark.parametrize(
    "body", [by_quotient, by_remainder, under_a_condition, in_an_inner_loop, with_other_values, from_a_neighbour]
)
def test_a_certain_collision_does_not_compile(body, scope):
    with pytest.raises(pytile.CompileError, match="iteration with i = .* serial loop") as error:
        pytile.compile(looped(body, scope), arch="sm_80")
    assert "out[" in error.value.loc.text


def summed(use):
    """A kernel whose threads each sum a share of x, and then run `use(total, y, t)`."""

    @T.prim_func
    def main(x: T.Tensor((N,), "int32"), y: T.Tensor((N,), "int32")):
        with T.Kernel(1, threads=32):
            total = T.alloc_var("int32")
            for i in T.Parallel(N):
                total += x[i]
            use(total, y, T.get_thread_binding())

    return main


@T.macro
def stored(total, y, t):
    y[0] = total * 2


@T.macro
def stored_by_one_thread(total, y, t):
    if t == 0:
        y[0] = total


@T.macro
def added_by_one_thread(total, y, t):
    if t == 0:
        T.atomic_add(y[0], total)


@T.macro
def used_in_another_loop(total, y, t):
    for i in T.Parallel(N):
        y[i] = y[i] // total


@pytest.mark.parametrize("use", [stored, stored_by_one_thread, added_by_one_thread, used_in_another_loop])
def test_a_threads_share_is_not_the_blocks_total(use):
    with pytest.raises(pytile.CompileError, match="its own `total`.*T.alloc_reducer") as error:
        pytile.compile(summed(use), arch="sm_80")
    assert "total" in error.value.loc.text


@T.macro
def added(total, y, t):
    T.atomic_add(y[0], total)


@T.macro
def added_to_a_region(total, y, t):
    T.atomic_add(y[0:1], total)


@T.macro
def shuffled(total, y, t):
    y[0] = T.warp_reduce_sum(total)


@T.macro
def kept_apart(total, y, t):
    y[t] = total


@T.macro
def gathered(total, y, t):
    parts = T.alloc_fragment((32,), "int32")
    for i in T.Parallel(32):
        parts[i] = total
    T.reduce_sum(parts, y[0:1])


@pytest.mark.parametrize("use", [added, added_to_a_region, shuffled, kept_apart, gathered])
def test_threads_may_combine_their_shares(backend, use):
    assert call(pytile.compile(summed(use)), X, 0 * X).sum() == X.sum()
