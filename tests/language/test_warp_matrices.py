"""T.mma, T.mma_sp, T.ldmatrix and T.stmatrix. On a GPU these probes hold the CPU back ends to the hardware.

The references spell out the PTX manual's figures for themselves, and share nothing with `pytile.core.mma`.
"""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import call, ints, poison, rng, run

import pytile
import pytile.language as T
from pytile import backends

WARPS = 2


def by_lanes(matrices, each):
    """(warp, row, column) as (thread, slot): registers of `each` columns, down the groups of 8 rows and then along."""
    _, rows, columns = matrices.shape
    blocks = matrices.reshape(WARPS, rows // 8, 8, columns // (4 * each), 4, each)
    return np.ascontiguousarray(blocks.transpose(0, 2, 4, 3, 1, 5)).reshape(32 * WARPS, -1)


def each_warp(instruction, *arrays):
    """Run `instruction` on each thread's row of the arrays, and return the last one."""
    (x, y, z), (nx, ny, nz) = ([str(a.dtype) for a in arrays[1:]], [a.shape[1] for a in arrays[1:]])
    threads = len(arrays[0])

    @T.prim_func
    def main(
        e: T.Tensor((threads,), "uint32"),
        a: T.Tensor((threads, nx), x),
        b: T.Tensor((threads, ny), y),
        c: T.Tensor((threads, nz), z),
    ):
        with T.Kernel(1, threads=threads):
            t = T.get_thread_binding()
            left, right, sums = T.alloc_local(nx, x), T.alloc_local((2, ny), y), T.alloc_local(nz, z)
            T.copy(a[t, :], left)
            T.copy(b[t, :], right[1, :])
            T.copy(c[t, :], sums)
            instruction(left, e[t], right[1, :], sums)
            T.copy(sums, c[t, :])

    return main


def operands(x, y, z, m, stored, k):
    if x == "float64" and m == 16 and backends.choose().target.capability < 90:
        pytest.skip("this shape needs sm_90")
    if x.startswith("float8") and not backends.choose().target.has_fp8_mma:
        pytest.skip("8-bit floats need sm_89")
    a, b = (ints(WARPS, *shape, dtype=t, low=0 if t[0] == "u" else -4) for shape, t in (((m, stored), x), ((k, 8), y)))
    return a, b, ints(WARPS, m, 8, dtype=z), max(4 // a.itemsize, 1)


DENSE = [
    *[("float16", "float16", z, 16, k) for z in ("float16", "float32") for k in (8, 16)],
    *[("bfloat16", "bfloat16", "float32", 16, k) for k in (8, 16)],
    *[("float32", "float32", "float32", 16, k) for k in (4, 8)],
    *[("float64", "float64", "float64", m, k) for m, k in ((8, 4), (16, 4), (16, 8), (16, 16))],
    ("float8_e4m3fn", "float8_e5m2", "float32", 16, 32),
    ("float8_e5m2", "float8_e4m3fn", "float16", 16, 32),
    ("int8", "uint8", "int32", 8, 16),
    ("uint8", "int8", "int32", 16, 16),
    ("int8", "int8", "int32", 16, 32),
]


@pytest.mark.parametrize("x, y, z, m, k", DENSE)
def test_each_dense_instruction(backend, x, y, z, m, k):
    a, b, c, each = operands(x, y, z, m, k, k)
    arrays = np.zeros(32 * WARPS, "uint32"), by_lanes(a, each), by_lanes(b.swapaxes(1, 2), each), by_lanes(c, 2)
    got = run(each_warp(lambda a, _, b, c: T.mma(a, b, c), *arrays), *arrays)
    assert_array_equal(got, by_lanes(a.astype("float64") @ b.astype("float64") + c, 2))


SPARSE = [
    *[("float16", "float32", 16, selector) for selector in range(4)],
    *[("float16", "float32", 32, selector) for selector in range(2)],
    ("float16", "float16", 32, 1),
    ("bfloat16", "float32", 16, 3),
    ("bfloat16", "float32", 32, 0),
    ("float32", "float32", 8, 2),
    *[("float32", "float32", 16, selector) for selector in range(2)],
    *[("int8", "int32", 32, selector) for selector in range(2)],
    ("uint8", "int32", 64, 0),
    ("float8_e4m3fn", "float32", 64, 0),
]


@pytest.mark.parametrize("x, z, k, selector", SPARSE)
def test_each_sparse_instruction(backend, x, z, k, selector):
    kept, b, c, each = operands(x, x, z, 16, k // 2, k)
    group = 2 if x == "float32" else 4
    places = np.sort(rng().random((WARPS, 16, k // group, group)).argsort(-1)[..., : group // 2], -1)
    dense = np.zeros((WARPS, 16, k // group, group))
    np.put_along_axis(dense, places, kept.reshape(places.shape).astype("float64"), -1)
    nibbles = places[..., 0] + 4 * places[..., 1] if group == 4 else np.where(places[..., 0], 0b1110, 0b0100)
    if kept.itemsize == 1:  # by warp, half of the rows, row, stretch of K, nibble
        words = nibbles.reshape(WARPS, 2, 8, -1, 8).transpose(0, 2, 3, 1, 4).reshape(WARPS, 8, -1, 8)
    else:
        words = nibbles.reshape(WARPS, 2, 8, -1, 4).transpose(0, 2, 3, 1, 4).reshape(WARPS, 8, -1, 8)
    metadata, givers = np.full((WARPS, 8, 4), 0x44444444, "uint32"), words.shape[2]
    metadata[..., selector * givers : (selector + 1) * givers] = (words << 4 * np.arange(8)).sum(-1)
    arrays = metadata.reshape(-1), by_lanes(kept, each), by_lanes(b.swapaxes(1, 2), each), by_lanes(c, 2)
    got = run(each_warp(lambda a, e, b, c: T.mma_sp(a, e, b, c, selector=selector), *arrays), *arrays)
    assert_array_equal(got, by_lanes(dense.reshape(WARPS, 16, k) @ b.astype("float64") + c, 2))


@pytest.mark.parametrize("saturate, want", [(False, -(2**31) + 30), (True, 2**31 - 1)])
def test_integer_sums_wrap_or_saturate(backend, saturate, want):
    arrays = np.zeros(32, "uint32"), np.ones((32, 16), "int8"), np.ones((32, 8), "int8")
    arrays += (np.full((32, 4), 2**31 - 2, "int32"),)
    assert_array_equal(run(each_warp(lambda a, _, b, c: T.mma(a, b, c, saturate=saturate), *arrays), *arrays), want)


def test_constant_8_bit_floats(backend):
    """ptxas widens them itself where the GPU has no such instruction, and has got constant ones wrong."""
    if not backends.choose().target.has_fp8_mma:
        pytest.skip("8-bit floats need sm_89")

    @T.prim_func
    def main(out: T.Tensor((32, 4), "float32")):
        with T.Kernel(1, threads=32):
            a, b, c = T.alloc_local(16, "float8_e4m3fn"), T.alloc_local(16, "float8_e5m2"), T.alloc_local(4, "float32")
            T.fill(a, 1.5)
            T.fill(b, -3)
            T.clear(c)
            T.mma(a, b[:8], c)
            T.mma_sp(a, 0x44444444, b, c)
            T.copy(c, out[T.get_thread_binding(), :])

    assert_array_equal(run(main, poison(32, 4)), -4.5 * 64)


def moving(count, transpose, dtype="int16", threads=32, column=0, only=None):
    """Load rows in a scrambled order into `held`, and store them to the same rows of `back`."""
    size = T.dtype(dtype).bytes
    width, slots = 128 // size, 4 * count // size

    @T.prim_func
    def main(x: T.Tensor((32, width), dtype), held: T.Tensor((32, slots), dtype), back: T.Tensor((32, width), dtype)):
        with T.Kernel(1, threads=threads):
            t = T.get_thread_binding()
            tile, other, own = (
                T.alloc_shared(x.shape, dtype),
                T.alloc_shared(x.shape, dtype),
                T.alloc_local(slots, dtype),
            )
            T.copy(x, tile)
            T.copy(back, other)
            if only is None or t < only:
                T.ldmatrix(tile[(t * 5 + 3) % 32, width // 8 + column], own, transpose)
                T.copy(own, held[t, :])
                T.stmatrix(own, other[(t * 5 + 3) % 32, width // 4], transpose)
            T.copy(other, back)

    return main


@pytest.mark.parametrize("count, dtype", [(1, "int16"), (2, "int8"), (4, "int16"), (4, "int32")])
@pytest.mark.parametrize("transpose", [False, True])
def test_moving_matrices(backend, count, dtype, transpose):
    x = np.arange(32 * 64, dtype="int16").reshape(32, 64)
    rows = (np.arange(8 * count) * 5 + 3) % 32
    held, back, want = np.zeros((32, 2 * count), "int16"), np.zeros_like(x), np.zeros_like(x)
    pytile.compile(moving(count, transpose, dtype, threads=40, only=32))(*(a.view(dtype) for a in (x, held, back)))
    matrices = x[rows, 8:16].reshape(count, 8, 8)
    matrices = matrices.swapaxes(1, 2) if transpose else matrices
    assert_array_equal(held, matrices.reshape(count, 32, 2).swapaxes(0, 1).reshape(32, -1))
    want[rows, 16:24] = x[rows, 8:16]
    assert_array_equal(back, want)


@pytest.mark.parametrize("arch, has_stmatrix", [("sm_80", False), ("sm_90a", True)])
@pytest.mark.parametrize("transpose", [False, True])
def test_stmatrix_compiles_for_every_gpu(arch, has_stmatrix, transpose):
    kernel = pytile.compile(moving(4, transpose), arch=arch)
    assert kernel.resources() and ("stmatrix" in kernel.get_ptx()) == has_stmatrix


@pytest.mark.parametrize("where", ["interpret", "emulate"])
@pytest.mark.parametrize("how, message", [({"column": 2}, "misaligned access"), ({"only": 20}, "divergent warp")])
def test_faults(cxx, monkeypatch, where, how, message):
    monkeypatch.setenv("PYTILE_BACKEND", where)
    x = np.zeros((32, 64), "int16")
    with pytest.raises(pytile.KernelFault, match=message):
        call(pytile.compile(moving(4, False, **how)), x, x[:, :8], x)


def test_a_warp_that_lacks_lanes_is_refused():
    with pytest.raises(pytile.CompileError, match="needs all 32 lanes"):
        pytile.compile(moving(4, False, threads=48)).get_kernel_source()


@pytest.mark.parametrize(
    "step, message",
    [
        (lambda s, h, f, q: T.mma(h[:6], h[:4], f), r"\(8, 4, 4\) for m16n8k16; not \(6, 4, 4\)"),
        (lambda s, h, f, q: T.mma(h[:8], f[:2], f), "no instruction that multiplies float16 by float32"),
        (lambda s, h, f, q: T.mma(h[::2], h[:4], f), "neighbouring elements"),
        (lambda s, h, f, q: T.mma(s[0, :8], h[:4], f), "comes from T.alloc_local"),
        (lambda s, h, f, q: T.mma(h[:8], h[:4], f, saturate=True), "only integer sums"),
        (lambda s, h, f, q: T.mma(q, q[:8], f), "needs sm_89"),
        (lambda s, h, f, q: T.mma_sp(h[:8], 0, h[:8], f, selector=2), "is below 2"),
        (lambda s, h, f, q: T.mma_sp(h[:8], f[0], h[:8], f), "an int32 or a uint32"),
        (lambda s, h, f, q: T.ldmatrix(s[0, 0], h), "4, 8 or 16 bytes"),
        (lambda s, h, f, q: T.ldmatrix(s, f), "an element of a T.alloc_shared"),
        (lambda s, h, f, q: T.stmatrix(f, h[0]), "an element of a T.alloc_shared"),
    ],
)
def test_refusals(step, message):
    def main():
        with T.Kernel(1, threads=32):
            arrays = T.alloc_local(16, "float16"), T.alloc_local(4, "float32"), T.alloc_local(16, "float8_e5m2")
            step(T.alloc_shared((8, 8), "float16"), *arrays)

    with pytest.raises(pytile.CompileError, match=message):
        pytile.compile(T.prim_func(main), arch="sm_80").get_kernel_source()


@pytest.mark.parametrize("steps, is_unrolled", [(4, True), (32, False)])
def test_a_short_loop_of_mmas_is_unrolled(steps, is_unrolled):
    @T.macro
    def repeated(a, e, b, c):
        for _step in range(steps):
            T.mma(a, b, c)

    arrays = [np.zeros((32, n), kind) for n, kind in ((1, "u4"), (8, "f2"), (4, "f2"), (4, "f4"))]
    source = pytile.compile(each_warp(repeated, *arrays), arch="sm_80").get_kernel_source()
    assert bool(re.search(r"#pragma unroll\n(#line.*\n)? *for \(int _?step", source)) == is_unrolled
