"""Iterations of T.Parallel that meet at an element are refused or found; those that only seem to, work."""

import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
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


def test_a_plain_sum_into_a_fragment_counts_every_point(backend):
    x, y = np.arange(N, dtype="int32"), np.ones(N, "int32")
    pytile.compile(looped(by_quotient, "local.fragment"))(x, y)
    assert_array_equal(y, np.bincount(x // 4, x, N))


COLLIDING = [by_quotient, by_remainder, under_a_condition, in_an_inner_loop, with_other_values, from_a_neighbour]


@pytest.mark.parametrize(
    ("body", "scope"),
    [*itertools.product(COLLIDING, ["global", "shared"]), *((body, "local.fragment") for body in COLLIDING[1:])],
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


@T.macro
def compared(total, y, t):
    if total > 5000:
        y[0] = 1


@T.macro
def as_an_index(total, y, t):
    y[total % N] = 1


@pytest.mark.parametrize(
    "use", [stored, stored_by_one_thread, added_by_one_thread, used_in_another_loop, compared, as_an_index]
)
def test_a_threads_share_is_not_the_blocks_total(use):
    with pytest.raises(pytile.CompileError, match="its own `total`.*T.alloc_reducer") as error:
        pytile.compile(summed(use), arch="sm_80")
    assert "total" in error.value.loc.text


def flagged(use):
    @T.prim_func
    def main(x: T.Tensor((N,), "int32"), y: T.Tensor((N,), "int32")):
        with T.Kernel(1, threads=32):
            found = T.alloc_var("int32")
            for i in T.Parallel(N):
                if x[i] == 77:
                    found = 1
            use(found, y, T.get_thread_binding())

    return main


def test_a_flag_in_a_variable_is_each_threads_own(backend):
    @T.macro
    def by_any(found, y, t):
        if found:
            y[0] = 1

    assert call(pytile.compile(flagged(by_any)), X, 0 * X)[0] == 1
    with pytest.raises(pytile.CompileError, match="its own `found`"):
        pytile.compile(flagged(stored_by_one_thread))


def test_a_variable_that_is_assigned_anew_holds_no_share(backend):
    @T.macro
    def reassigned(found: T.Ref, y, t):
        found = 5
        y[0] = found

    @T.macro
    def reassigned_at_times(found: T.Ref, y, t):
        if y[1] > 0:
            found = 5
        y[0] = found

    assert call(pytile.compile(flagged(reassigned)), X, 0 * X)[0] == 5
    with pytest.raises(pytile.CompileError, match="its own `found`"):
        pytile.compile(flagged(reassigned_at_times))


def test_a_threads_array_is_not_the_blocks_row_sums():
    @T.prim_func
    def main(x: T.Tensor((2, 8), "int32"), y: T.Tensor((2,), "int32")):
        with T.Kernel(1):
            sums = T.alloc_local((2,), "int32")
            T.clear(sums)
            for i, j in T.Parallel(2, 8):
                sums[i] += x[i, j]
            for i in T.Parallel(2):
                y[i] = sums[i]

    with pytest.raises(pytile.CompileError, match="its own `sums`"):
        pytile.compile(main)


@pytest.mark.parametrize("threads", [4, 128])
def test_a_variable_is_no_prefix_sum(threads):
    @T.prim_func
    def main(x: T.Tensor((8,), "int32"), y: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=threads):
            total = T.alloc_var("int32")
            for i in T.Parallel(8):
                total += x[i]
                y[i] = total

    with pytest.raises(pytile.CompileError, match="its own `total`.*T.cumsum"):
        pytile.compile(main)


def split_sum(blocks, rows):
    @T.prim_func
    def main(x: T.Tensor((2, 4), "int32"), y: T.Tensor((2, 4), "int32")):
        with T.Kernel(blocks, threads=32) as b:
            for i in T.Parallel(4):
                y[b % rows, i] += x[b, i]

    return main


def test_blocks_cannot_share_a_sum_without_atomics(backend):
    with pytest.raises(pytile.CompileError, match="every value of `b` adds to the same element of `y`.*T.atomic_add"):
        pytile.compile(split_sum(2, 1))
    x = X[:8].reshape(2, 4)
    assert_array_equal(call(pytile.compile(split_sum(2, 2)), x, x), 2 * x)
    assert_array_equal(call(pytile.compile(split_sum(1, 1)), x, x), x * [[2], [1]])


def test_iterations_may_read_back_what_they_all_store(backend):
    @T.prim_func
    def main(x: T.Tensor((8,), "int32"), y: T.Tensor((8, 4), "int32")):
        with T.Kernel(1):
            scale = T.alloc_fragment((8,), "int32")
            for i, j in T.Parallel(8, 4):
                scale[i] = x[i] * 2
                y[i, j] = scale[i] + j

    y = call(pytile.compile(main), X[:8], np.zeros((8, 4), "int32"))
    assert_array_equal(y, 2 * X[:8, None] + np.arange(4))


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


@T.macro
def histogram(x, out, i):
    out[x[i] % 7] += 1


@T.macro
def scattered(x, out, i):
    out[x[i] // 2] = x[i]


@T.macro
def gathered_in_place(x, out, i):
    other = out[x[i] % N]
    y = other + 1
    out[i] = y


@T.macro
def read_after_anothers_write(x, out, i):
    out[i] = x[i]
    out[i] += out[x[i] % N] * 0


@T.macro
def greatest_so_far(x, out, i):
    if x[i] > out[0]:
        out[0] = x[i]


@T.macro
def counted_and_read(x, out, i):
    if out[0] < 1000:
        T.atomic_add(out[0], 1)


@T.macro
def in_different_trips(x, out, i):
    for k in range(2):
        if x[i] == k + 1:
            out[0] += 1


@pytest.mark.parametrize("scope", ["global", "shared"])
@pytest.mark.parametrize(
    "body",
    [histogram, scattered, gathered_in_place, read_after_anothers_write, greatest_so_far, counted_and_read]
    + [in_different_trips],
)
def test_the_interpreter_finds_a_collision_that_depends_on_data(interpret, body, scope):
    with pytest.raises(pytile.KernelFault, match=r"data race: the iteration with i = \d+ .* serial loop") as fault:
        call(pytile.compile(looped(body, scope)), X, 0 * X)
    assert "out[" in fault.value.loc.text


def test_a_collision_shows_both_lines(interpret):
    with pytest.raises(pytile.KernelFault) as fault:
        call(pytile.compile(looped(gathered_in_place, "local.fragment")), X, 0 * X)
    assert "other = out[x[i] % N]" in str(fault.value) and "out[i] = y" in str(fault.value)


def test_arguments_that_overlap_collide(interpret):
    @T.macro
    def reverse(x, out, i):
        out[i] = x[N - 1 - i] + i

    kernel, both = pytile.compile(looped(reverse)), X.copy()
    with pytest.raises(pytile.KernelFault, match="data race"):
        kernel(both, both)


@T.macro
def equal_values(x, out, i):
    out[i // 2] = (x[i] - 1) // 2


@T.macro
def a_flag(x, out, i):
    if x[i] % 3 == 0:
        out[0] = 1


@T.macro
def a_permutation(x, out, i):
    out[N - x[i]] += x[i]


@T.macro
def reads_only_where_it_is_safe(x, out, i):
    if i < N // 2:
        out[i] = out[x[i] - 1] + 1 if x[i] > 0 else out[0]


@pytest.mark.parametrize("scope", ["global", "shared"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (equal_values, (X - 1) * (X <= N // 2)),
        (a_flag, X == 1),
        (a_permutation, X[::-1]),
        (reads_only_where_it_is_safe, X <= N // 2),
    ],
)
def test_iterations_that_agree_or_keep_apart_work(backend, body, expected, scope):
    assert_array_equal(call(pytile.compile(looped(body, scope)), X, 0 * X), expected)


def test_the_iterations_of_one_thread_are_in_order(backend):
    @T.macro
    def by_thread(x, out, i):
        out[T.get_thread_binding()] += x[i]

    assert_array_equal(call(pytile.compile(looped(by_thread)), X, 0 * X)[:64], X.reshape(-1, 64).sum(0))


@T.macro
def stored_by_some(total, y, t):
    if t % 2 == 0:
        y[0] = total


@T.macro
def counted_by_some(total, y, t):
    if total > 0:
        y[0] += 1


@pytest.mark.parametrize("use", [stored_by_some, counted_by_some])
def test_the_interpreter_finds_threads_that_collide(interpret, use):
    with pytest.raises(pytile.KernelFault, match=r"data race: threads 0 and \d .* y\[0\]"):
        call(pytile.compile(summed(use)), X, 0 * X)


def test_the_interpreters_memory_does_not_grow_with_the_extent(interpret):
    @T.prim_func
    def main(n: T.int32, y: T.Tensor((8,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(n):
                y[i % 8] = i % 8 + 1

    def peak(n):
        tracemalloc.start()
        try:
            assert_array_equal(call(kernel, n, 0 * X[:8]), X[:8])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    kernel = pytile.compile(main)
    assert peak(2**22) < 1.2 * peak(2**19)
