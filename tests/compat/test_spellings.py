"""TileLang's spellings within a kernel: scalar functions, indices, reductions and helper classes."""

import numpy as np
import pytest
from support import call, ints

import pytile


def mapped(tilelang, T, function, *arrays):
    @tilelang.jit
    def each(a, b):
        y = T.empty(a.shape, a.dtype)
        with T.Kernel(1):
            for i in T.Parallel(len(a)):
                y[i] = function(a[i], b[i])
        return y

    return each(*arrays)


def specials(dtype):
    info = np.finfo(dtype)
    sizes = np.array(
        [0, info.smallest_subnormal, info.tiny * 1.3, 1, 3, 4.1, info.max / 2, info.max, np.inf, np.nan], dtype
    )
    return np.concatenate([sizes, -sizes])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_rarer_functions_of_floats(tilelang, T, backend, dtype):
    a, b = (each.ravel() for each in np.meshgrid(specials(dtype), specials(dtype)))
    exponents = np.resize(
        np.int32([0, 1, -1, -3, 20, -140, 200, -1070, 1100, 2090, -2090, 2**31 - 1, -(2**31)]), len(a)
    )
    with np.errstate(all="ignore"):
        assert np.array_equal(mapped(tilelang, T, T.nextafter, a, b), np.nextafter(a, b), equal_nan=True)
        assert np.array_equal(mapped(tilelang, T, T.ldexp, a, exponents), np.ldexp(a, exponents), equal_nan=True)
        info = np.finfo(dtype)
        np.testing.assert_allclose(
            mapped(tilelang, T, T.hypot, a, b), np.hypot(a, b), rtol=2 * info.eps, atol=info.smallest_subnormal
        )


def test_tvms_nodes_and_keywords(tilelang, T, interpret):
    a, b = np.int32([7, -7, 7, -7]), np.int32([2, 2, -2, -2])
    for function, expected in [
        (T.Div, [3, -3, -3, 3]),
        (T.Mod, [1, -1, 1, -1]),
        (lambda a, b: T.Add(T.Mul(a, b, span=None), T.GE(a, b)), [15, -14, -13, 14]),
        (lambda a, b: T.ceildiv(rhs=b, lhs=T.abs(a, dtype="int32")), [4, 4, -3, -3]),
    ]:
        assert mapped(tilelang, T, function, a, b).tolist() == expected


def test_an_assertion_as_tvm_spells_it(tilelang, T, interpret):
    @T.prim_func
    def main(x: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1), T.Assert(x[0] > 0, "not positive"):
            x[0] = 5

    assert call(tilelang.compile(main), np.int32([1])) == 5
    with pytest.raises(pytile.KernelFault, match="not positive"):
        tilelang.compile(main)(np.int32([0]))


def test_a_provably_negative_index_counts_from_the_end(tilelang, T, backend):
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((n,), "int32"), m: T.Tensor((4, 8), "int32"), y: T.Tensor((7, 8), "int32")):
        with T.Kernel(1, threads=8):
            t, tile = T.get_thread_binding(), T.alloc_shared((8,), "int32")
            T.copy(x[:8], tile)
            for i in T.Parallel(8):
                back = -i - 1
                y[0, i], y[1, back], y[2, i] = x[back], x[i], x[i - 4]
            y[3, t] = tile[t - 8]
            if t < 4:
                y[4, t] = x[t - 4]
            for k in range(2):
                T.copy(m[k - 2, :], y[5 + k, :])

    x, m = np.arange(1, 13, dtype="int32"), ints(4, 8, dtype="int32")
    y = call(tilelang.compile(main), x, m, np.zeros((7, 8), "int32"))
    assert np.array_equal(y, [x[:3:-1], x[7::-1], [0] * 4 + [1, 2, 3, 4], x[:8], [9, 10, 11, 12] + [0] * 4, *m[2:]])


def test_reductions_take_nan_propagate_in_each_of_its_places(tilelang, T, backend):
    @T.prim_func
    def main(x: T.Tensor((2, 8), "float16"), y: T.Tensor((5, 2), "float16")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2, 8), "float16")
            T.copy(x, tile)
            T.reduce_max(tile, y[0, :], 1, True, 2)
            T.reduce_max(tile, y[1, :], 1, True, 1, True)
            T.reduce_min(tile, y[2, :], annotations={"nan_propagate": True})
            T.reduce(tile, y[3, :], "absmax", 1, True, 1, {"nan_propagate": True})
            T.reduce_abssum(tile, y[4, :], 1, 0)

    x = np.float16([[1, -5, np.nan, 2, 0, 0, 0, 0], [1, -5, 3, 2, 0, 0, 0, 0]])
    y = call(tilelang.compile(main), x, np.ones((5, 2), "float16"))
    assert np.array_equal(y, [[2, 3], [np.nan, 3], [np.nan, -5], [np.nan, 5], [np.nan, 11]], equal_nan=True)


def test_a_meta_class_keeps_state_and_branches_in_its_methods(tilelang, T, backend):
    @T.meta_class
    class Ring:
        def __init__(self, size):
            self.size, self.slot, self.laps = size, T.alloc_var("int32"), T.alloc_var("int32")

        def advance(self):
            self.slot[0] += 1
            if self.slot[0] == self.size:
                self.slot[0] = 0
                self.laps[0] = self.laps[0] + 1

        @T.inline
        def skip(self, count):
            for _ in range(count):
                self.advance()

        def code(self):
            total = 0
            for part in range(2):  # plain Python, so a name may carry
                total = total * 10 + (self.laps, self.slot)[part][0]
            return total

    @T.prim_func
    def main(y: T.Tensor((5,), "int32")):
        with T.Kernel(1, threads=5):
            ring = Ring(3)
            ring.skip(T.get_thread_binding() * 2)
            y[T.get_thread_binding()] = ring.code()

    assert call(tilelang.compile(main), np.zeros(5, "int32")).tolist() == [0, 2, 11, 20, 22]


def test_a_scheduler_has_a_worker_for_each_sm(tilelang, T):
    sms = tilelang.carver.arch.driver.get_num_sms()
    assert T.PersistentTileScheduler(9, 9, cluster_size=2, stateful=False).num_workers == sms // 2
