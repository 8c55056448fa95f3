"""T.gemm_sp by wgmma.sp, mma.sp and multiply-add: exact small integers, and the path that was taken."""

import numpy as np
import pytest
from inspection import PORTABLE, fallback_ids, remarks
from numpy.testing import assert_array_equal
from support import call, ints, poison, rng

import pytile
import pytile.language as T


def sparse_matrix(m, k, dtype, metadata):
    """A dense matrix with a random pattern, what it keeps, and its metadata."""
    group = 4 if T.dtype(dtype).bits < 32 else 2
    places = np.sort(rng().random((m, k // group, group)).argsort(-1)[..., : group // 2], -1)
    kept = ints(*places.shape, low=0 if dtype[0] == "u" else -2, high=3)
    dense = np.zeros((m, k // group, group), "float32")
    np.put_along_axis(dense, places, kept, -1)
    nibbles = places[..., 0] + 4 * places[..., 1] if group == 4 else np.where(places[..., 0], 0b1110, 0b0100)
    spare = -nibbles.shape[1] % (T.dtype(metadata).bits // 4)
    nibbles = np.pad(nibbles, ((0, 0), (0, spare)), constant_values=15)  # which nothing may look at
    packed = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).astype("uint8").view(metadata)
    return dense.reshape(m, k), kept.reshape(m, k // 2).astype(T.dtype(dtype).numpy), packed


def sparse_gemm(a, e, b, dtype, result, threads=128, turned="", held="", **how):
    """c += a @ b. `turned` names the operands that are stored transposed, and `held` those in registers."""
    m, n, meta = len(a), b.shape[1], str(e.dtype)
    arrays = [np.ascontiguousarray(x.T if name in turned else x) for name, x in zip("aeb", (a, e, b))]
    a_shape, e_shape, b_shape = (x.shape for x in arrays)
    place = {name: T.alloc_fragment if name in held else T.alloc_shared for name in "aeb"}

    @T.prim_func
    def main(
        a: T.Tensor(a_shape, dtype),
        e: T.Tensor(e_shape, meta),
        b: T.Tensor(b_shape, dtype),
        c: T.Tensor((m, n), result),
    ):
        with T.Kernel(1, threads=threads):
            a_tile, e_tile, b_tile = place["a"](a_shape, dtype), place["e"](e_shape, meta), place["b"](b_shape, dtype)
            sums = T.alloc_fragment((m, n), result)
            T.copy(a, a_tile)
            T.copy(e, e_tile)
            T.copy(b, b_tile)
            T.copy(c, sums)
            T.gemm_sp(a_tile, e_tile, b_tile, sums, "a" in turned, "e" in turned, "b" in turned, **how)
            T.copy(sums, c)

    return main, arrays


def assert_exact(m, n, k, dtype="float16", result="float32", metadata="int16", configs=None, **how):
    dense, a, e = sparse_matrix(m, k, dtype, metadata)
    b = ints(k, n, dtype=a.dtype, low=0 if dtype[0] == "u" else -2, high=3)
    program, arrays = sparse_gemm(a, e, b, dtype, result, **how)
    kernel = pytile.compile(program, pass_configs=configs)
    want = dense.astype("float64") @ b.astype("float64") + (0 if how.get("clear_accum") else 77)
    assert_array_equal(call(kernel, *arrays, poison(m, n, dtype=result)).astype("float64"), want)
    return kernel


# The operands' dtype, the accumulator's, the metadata's, and the depth of the instruction.
TYPES = [
    ("float16", "float32", "int16", 32),
    ("float16", "float16", "uint32", 32),
    ("bfloat16", "float32", "uint8", 32),
    ("tfloat32", "float32", "int16", 16),
    ("int8", "int32", "int32", 64),
    ("uint8", "int32", "int8", 64),
    ("float8_e4m3fn", "float32", "int16", 64),
    ("float8_e5m2", "float32", "int64", 64),
    ("float32", "float32", "int8", None),
    ("int16", "int32", "int16", None),
]


@pytest.mark.parametrize("dtype, result, metadata", [row[:3] for row in TYPES])
@pytest.mark.parametrize("m, n, k, turned", [(32, 24, 128, "b"), (19, 21, 76, "ae")])
def test_each_dtype_by_warps(backend, dtype, result, metadata, m, n, k, turned):
    assert_exact(m, n, k, dtype, result, metadata, PORTABLE, turned=turned, threads=64)


@pytest.mark.parametrize("dtype, result, metadata, depth", TYPES[:8])
def test_each_dtype_by_warpgroups(hopper, dtype, result, metadata, depth):
    kernel = assert_exact(128, 32, 4 * depth, dtype, result, metadata, turned="b")
    assert f"wgmma.sp m64n32k{depth}" in remarks(kernel, "wgmma")


@pytest.mark.parametrize(
    "how", [{}, {"turned": "ae"}, {"held": "a"}, {"held": "e", "threads": 256, "clear_accum": True}]
)
def test_operands_of_warpgroups(hopper, how):
    assert "wgmma.sp" in remarks(assert_exact(64, 64, 64, **how), "wgmma")


def test_long_sums_of_8_bit_floats_are_cut_with_their_metadata(hopper):
    assert remarks(assert_exact(64, 32, 384, "float8_e4m3fn", turned="b"), "fp8-sums")


@pytest.mark.parametrize("threads, held, turned", [(1, "", ""), (33, "a", "b"), (100, "b", "a"), (128, "aeb", "aeb")])
def test_any_threads_and_operands_in_registers(backend, threads, held, turned):
    assert_exact(40, 16, 72, threads=threads, held=held, turned=turned)


@pytest.mark.parametrize("dtype, result, metadata, depth", TYPES)
def test_each_dtypes_instruction(dtype, result, metadata, depth):
    _, a, e = sparse_matrix(64, 128, dtype, metadata)
    program, _ = sparse_gemm(a, e, np.empty((128, 32)), dtype, result, turned="b")
    ada, hopper = (pytile.compile(program, arch=arch) for arch in ("sm_89", "sm_90a"))
    if depth:
        assert f"mma.sp::ordered_metadata.sync.aligned.m16n8k{depth}." in ada.get_ptx() and not fallback_ids(ada)
        assert f"wgmma.mma_async.sp.sync.aligned.m64n32k{depth}." in hopper.get_ptx() and not fallback_ids(hopper)
        assert ada.resources() and hopper.resources()
    else:
        assert remarks(ada, "multiply-add") and "mma.s" not in ada.get_ptx()


@pytest.mark.parametrize("stages", [2, 4])
def test_a_pipeline_whose_tiles_overhang_the_tensors(backend, stages):
    """Past the edge, the metadata is 0."""
    m, n, k = 100, 64, 640

    @T.prim_func
    def main(
        a: T.Tensor((m, k // 2), "float16"),
        e: T.Tensor((m, k // 16), "int16"),
        b: T.Tensor((k, n), "float16"),
        c: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(2, threads=128) as block:
            a_tile, b_tile = T.alloc_shared((64, 128), "float16"), T.alloc_shared((256, n), "float16")
            e_tile, sums = T.alloc_shared((64, 16), "int16"), T.alloc_fragment((64, n), "float32")
            T.clear(sums)
            for step in T.Pipelined(3, num_stages=stages):
                T.copy(a[block * 64, step * 128], a_tile)
                T.copy(e[block * 64, step * 16], e_tile)
                T.copy(b[step * 256, 0], b_tile)
                T.gemm_sp(a_tile, e_tile, b_tile, sums)
            T.copy(sums, c[block * 64, 0])

    (dense, a, e), b = sparse_matrix(m, k, "float16", "int16"), ints(k, n, dtype="float16")
    assert_array_equal(call(pytile.compile(main), a, e, b, poison(m, n)), dense @ b.astype("float32"))


@pytest.mark.parametrize("configs", [None, {"pytile.disable_tensor_cores": True}])
def test_what_is_not_kept_is_not_multiplied(backend, configs):
    a, e, b = np.ones((16, 16), "float16"), np.full((16, 2), 0x4444, "int16"), np.ones((32, 8), "float16")
    b[2::4] = np.inf
    program, arrays = sparse_gemm(a, e, b, "float16", "float32", threads=32, clear_accum=True)
    assert_array_equal(call(pytile.compile(program, pass_configs=configs), *arrays, poison(16, 8)), 16)


@pytest.mark.parametrize("where", ["interpret", "emulate"])
def test_places_that_do_not_ascend_are_a_fault(cxx, monkeypatch, where):
    monkeypatch.setenv("PYTILE_BACKEND", where)
    a, e, b = np.ones((16, 16), "float16"), np.full((16, 2), 0x4474, "int16"), np.ones((32, 8), "float16")
    program, arrays = sparse_gemm(a, e, b, "float16", "float32", threads=32)
    with pytest.raises(pytile.KernelFault, match="bad metadata"):
        call(pytile.compile(program), *arrays, poison(16, 8))


@pytest.mark.parametrize(
    "stored, e, k, message",
    [
        (32, np.empty((16, 2), "int16"), 32, r"multiplies \(M, K / 2\) @"),
        (16, np.empty((16, 4), "int16"), 32, r"has \(16, 2\) of int16 metadata"),
        (16, np.empty((16, 2), "float16"), 32, "is integers"),
        (15, np.empty((16, 2), "int16"), 30, "whole groups of 4"),
    ],
)
def test_refusals(stored, e, k, message):
    with pytest.raises(pytile.CompileError, match=message):
        pytile.compile(sparse_gemm(np.empty((16, stored)), e, np.empty((k, 8)), "float16", "float32")[0])


def test_a_narrow_operand_keeps_two_of_four_beside_a_wide_one(backend):
    (dense, a, e), b = sparse_matrix(16, 32, "float6_e2m3fn", "int16"), ints(32, 8)

    @pytile.kernel
    def main(a, e, b, c):
        with T.Kernel(1):
            tiles, sums = [T.alloc_shared(x.shape, x.dtype) for x in (a, e, b)], T.alloc_fragment(c.shape, c.dtype)
            for x, tile in zip((a, e, b), tiles):
                T.copy(x, tile)
            T.gemm_sp(*tiles, sums, clear_accum=True)
            T.copy(sums, c)

    assert_array_equal(call(main, a, e, b, poison(16, 8)), dense @ b)
