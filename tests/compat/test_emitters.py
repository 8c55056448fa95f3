"""TileLang's emitters, its raw matrix instructions, and its helpers for sparse matrices."""

import types

import numpy as np
import pytest
from inspection import barriers
from numpy.testing import assert_array_equal
from support import call, ints, poison

import pytile


def emitted_gemm(tilelang, emitter, a, b, steps):
    """c = a @ b, from arrays as the emitter wants them."""
    T = tilelang.language
    m, n = emitter.block_row_warps * emitter.warp_row_tiles, emitter.block_col_warps * emitter.warp_col_tiles

    @T.prim_func
    def main(
        a: T.Tensor(a.shape, emitter.a_dtype),
        b: T.Tensor(b.shape, emitter.b_dtype),
        c: T.Tensor((m, n), emitter.accum_dtype),
    ):
        with T.Kernel(1, threads=emitter.threads):
            a_tile, b_tile = T.alloc_shared(a.shape, a.dtype), T.alloc_shared(b.shape, b.dtype)
            c_tile = T.alloc_shared((m // emitter.M_DIM, n // emitter.n_dim, emitter.M_DIM, emitter.n_dim), c.dtype)
            left = T.alloc_local(emitter.warp_rows * emitter.local_size_a, a.dtype)
            right = T.alloc_local(emitter.warp_cols * emitter.local_size_b, b.dtype)
            sums = T.alloc_local(emitter.warp_rows * emitter.warp_cols * emitter.local_size_out, c.dtype)
            T.copy(a, a_tile)
            T.copy(b, b_tile)
            T.clear(sums)
            for step in T.serial(steps):
                emitter.ldmatrix_a(left, a_tile, step)
                emitter.ldmatrix_b(right, b_tile, step)
                emitter.mma(left, right, sums)
            emitter.stmatrix(sums, c_tile)
            for i, j in T.Parallel(m, n):
                c[i, j] = c_tile[i // emitter.M_DIM, j // emitter.n_dim, i % emitter.M_DIM, j % emitter.n_dim]

    return main, (a, b, poison(m, n, dtype=emitter.accum_dtype))


@pytest.mark.parametrize(
    "dtype, total, chunk, columns, turned",
    [
        ("float16", "float16", 32, 32, "b"),
        ("float16", "float32", 8, 16, "b"),
        ("bfloat16", "float32", 32, 24, "a"),
        ("bfloat16", "float32", 16, 16, "ab"),
        ("float32", "float32", 16, 16, "b"),
        ("float32", "float32", 8, 8, "a"),
        ("float64", "float64", 8, 16, ""),
        ("int8", "int32", 64, 16, "b"),
        ("float8_e4m3fn", "float32", 32, 16, "a"),
    ],
)
def test_the_emitter(backend, tilelang, T, dtype, total, chunk, columns, turned):
    if "float8" in dtype and not pytile.backends.choose().target.has_fp8_mma:
        pytest.skip("8-bit floats need sm_89")
    emitter = T.TensorCoreIntrinEmitter(dtype, dtype, total, "a" in turned, "b" in turned, 2, 2, 32, columns, chunk)
    a, b = ints(64, chunk, dtype=dtype), ints(chunk, 2 * columns, dtype=dtype)
    stored = (x.T.copy() if name in turned else x for name, x in (("a", a), ("b", b)))
    program, arrays = emitted_gemm(tilelang, emitter, *stored, chunk // emitter.micro_size_k)
    assert_array_equal(call(tilelang.compile(program), *arrays), a.astype("float64") @ b.astype("float64"))


def test_the_emitter_uses_tensor_cores_and_keeps_to_registers(tilelang, T):
    emitter = T.TensorCoreIntrinEmitter("float16", "float16", "float32", False, False, 2, 2, 32, 32, 64)
    kernel = pytile.compile(emitted_gemm(tilelang, emitter, np.empty((64, 64)), np.empty((64, 64)), 4)[0], arch="sm_80")
    ptx = kernel.get_ptx()
    assert "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" in ptx and "ldmatrix.sync.aligned.m8n8.x4.trans" in ptx
    assert ".local" not in ptx and "shfl" not in ptx and barriers(kernel) <= 3


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_operands_that_were_rearranged_beforehand(backend, tilelang, T, kind):
    emitter = T.TensorCoreIntrinEmitterWithLadderTransform(
        "float16", "float16", "float32", False, True, 2, 1, 16, 32, 32, transform_kind_a=kind, transform_kind_b=kind
    )
    a, b = ints(32, 32, dtype="float16"), ints(32, 32, dtype="float16")

    def rearranged(x, down_first):
        # By tile, then the half of its rows, the row, the half of K, the lane of the quad, and the element.
        x = x.reshape(2, 2, 8, 2, 2, 4, 2).transpose(0, 3, 1, 2, 4, 5, 6)
        halves = (4, 2) if down_first else (2, 4)
        order = {1: (2, 3, 4, 5, 6), 2: (*halves, 3, 5, 6), 3: (3, 5, *halves, 6)}[kind]
        return x.transpose(0, 1, *order).reshape(2, 2, 16, 16)

    program, arrays = emitted_gemm(tilelang, emitter, rearranged(a, True), rearranged(b.T, False), 2)
    assert_array_equal(call(tilelang.compile(program), *arrays), a.astype("float32") @ b.astype("float32"))


@pytest.mark.parametrize(
    "dtype, total, metadata, turned",
    [("float16", "float32", "int16", ""), ("float32", "float32", "uint8", "ae"), ("int8", "int32", "int16", "b")],
)
def test_the_sparse_emitter(backend, tilelang, T, dtype, total, metadata, turned):
    emitter = T.SparseTensorCoreIntrinEmitter(
        dtype, metadata, dtype, total, *(name in turned for name in "abe"), 2, 1, 32, 16, 128
    )

    @tilelang.jit
    def kernel(a, e, b, c):
        with T.Kernel(1, threads=emitter.threads):
            a_tile, e_tile, b_tile = (T.alloc_shared(x.shape, x.dtype) for x in (a, e, b))
            left = T.alloc_local(2 * emitter.local_size_a, dtype)
            places = T.alloc_local(2 * emitter.local_size_e, metadata)
            right, sums = T.alloc_local(emitter.local_size_b, dtype), T.alloc_local(2 * emitter.local_size_out, total)
            T.copy(a, a_tile)
            T.copy(e, e_tile)
            T.copy(b, b_tile)
            T.clear(sums)
            for step in T.serial(128 // emitter.micro_size_k):
                emitter.ldmatrix_a(left, a_tile, step)
                emitter.ldmatrix_e(places, e_tile, step)
                emitter.ldmatrix_b(right, b_tile, step)
                emitter.mma_sp(left, places, right, sums)
            emitter.stmatrix(sums, c)

    group = 2 if dtype == "float32" else 4
    a, b = ints(64, 128 // group, group, dtype=dtype), ints(128, 16, dtype=dtype)
    a = np.where(ints(*a.shape, high=99).argsort(-1) < group // 2, a, 0).reshape(64, 128)
    arrays = (
        x.T.copy() if name in turned else x for name, x in zip("aeb", (*pytile.ops.compress_sparse(a, metadata), b))
    )
    assert_array_equal(call(kernel, *arrays, poison(64, 16, dtype=total)), a.astype(total) @ b.astype(total))


def test_raw_instructions(backend, tilelang, T):
    """The factors are kept in words, whose bytes the instruction reads as halves."""

    @tilelang.jit
    def kernel(a, b, c):
        with T.Kernel(1, threads=32):
            a_tile, b_tile = T.alloc_shared((16, 16), "float16"), T.alloc_shared((16, 16), "float16")
            words, sums, lane = T.alloc_local((2, 4), "uint32"), T.alloc_local(10, "float32"), T.get_thread_binding()
            T.copy(a, a_tile)
            T.copy(b, b_tile)
            T.mma_fill("float32", 8, sums.data, 2)
            T.ptx_ldmatrix(False, 4, T.access_ptr(a_tile[T.get_ldmatrix_offset("A", lane, 0, 16)], "r"), words.data)
            T.ptx_ldmatrix(
                True, 4, T.access_ptr(b_tile[lane % 16, lane // 16 * 8], "r"), T.access_ptr(words[1, 0], "w")
            )
            for half in T.unroll(2):
                operands = words.data, 0, words.data, 4 + 2 * half, sums.data, 2 + 4 * half
                T.ptx_mma("m16n8k16", "row", "col", "fp16", "fp16", "fp32", *operands, False, dtype="float32")
            T.mma_store("float32", 16, 16, T.access_ptr(c[1, 2], "w"), sums.data, 2, 20)

    a, b, want = ints(16, 16, dtype="float16"), ints(16, 16, dtype="float16"), poison(17, 20)
    want[1:, 2:18] = a.astype("float32") @ b.astype("float32")
    assert_array_equal(call(kernel, a, b, poison(17, 20)), want)


@pytest.mark.parametrize(
    "shape, layout, offset, message",
    [
        ("m16n16k16", "row", 0, "a shape like"),
        ("m16n8k16", "col", 0, '"row" and "col"'),
        ("m16n8k16", "row", 2, "past"),
    ],
)
def test_raw_instructions_that_are_refused(tilelang, T, shape, layout, offset, message):
    def main():
        with T.Kernel(1, threads=32):
            x, c = T.alloc_local(8, "float16"), T.alloc_local(4, "float32")
            T.ptx_mma(
                "float32", shape, layout, "col", "fp16", "fp16", "fp32", x.data, offset, x.data, 0, c.data, 0, False
            )

    with pytest.raises(pytile.CompileError, match=message):
        tilelang.compile(T.prim_func(main))


@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize("slots, depth", [(4, 8), (8, 16), (16, 32)])
def test_index_maps_are_each_others_inverses(tilelang, side, slots, depth):
    from tilelang.cuda.intrinsics.layout import mma_layout

    position = getattr(mma_layout, f"mma_load_{side}_32x{slots}_to_shared_16x{depth}_layout")
    holder = getattr(mma_layout, f"shared_16x{depth}_to_mma_32x{slots}_layout_sr_{side}")
    assert_array_equal(holder(*position(*np.indices((32, slots)))), np.indices((32, slots)))


@pytest.mark.parametrize("arch, metadata, options", [("8.0", "int16", {}), ("9.0", "uint8", {"block_k": 64})])
def test_metadata_in_cutlasss_order(backend, torch, tilelang, T, arch, metadata, options):
    from tilelang.layout import make_cutlass_metadata_layout
    from tilelang.utils.sparse import compress, randint_semi_sparse

    dense = randint_semi_sparse(64, 128, 1, 4, torch.float16, "cpu").numpy()
    assert (np.count_nonzero(dense.reshape(-1, 4), axis=1) == 2).all()
    (a, e), b = compress(dense, metadata), ints(128, 8, dtype="float16")

    @T.prim_func
    def main(
        a: T.Tensor(a.shape, "float16"),
        e: T.Tensor(e.shape, metadata),
        b: T.Tensor(b.shape, "float16"),
        c: T.Tensor((64, 8), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a_tile, e_tile, b_tile = (T.alloc_shared(x.shape, x.dtype) for x in (a, e, b))
            sums = T.alloc_fragment(c.shape, c.dtype)
            T.annotate_layout({x: make_cutlass_metadata_layout(x, "float16", arch, **options) for x in (e, e_tile)})
            T.copy(a, a_tile)
            T.copy(e, e_tile)
            T.copy(b, b_tile)
            T.wgmma_gemm_sp(a_tile, e_tile, b_tile, sums, clear_accum=True)
            T.wait_wgmma(0)
            T.copy(sums, c)

    stored, like = np.empty_like(e), types.SimpleNamespace(shape=e.shape, dtype=T.dtype(metadata))
    stored[make_cutlass_metadata_layout(like, "float16", arch, **options)(*np.indices(e.shape))] = e
    assert (stored != e).any()
    assert_array_equal(call(tilelang.compile(main), a, stored, b, poison(64, 8)), dense.astype("float32") @ b)


def test_bytes_that_hold_two_4_bit_integers(backend, tilelang, T):
    emitter = T.INT4TensorCoreIntrinEmitter("int8", "int8", "int32", False, True, 1, 2, 16, 16, 64)
    a, b = ints(16, 128, dtype="int8", low=-8, high=8), ints(32, 128, dtype="int8", low=-8, high=8)
    program, arrays = emitted_gemm(tilelang, emitter, *(x[:, ::2] & 15 | x[:, 1::2] << 4 for x in (a, b)), 2)
    assert_array_equal(call(tilelang.compile(program), *arrays), a.astype("int32") @ b.T.astype("int32"))


@pytest.mark.parametrize("rows, warps, by_atoms", [(16, (4, 1), True), (32, (4, 2), True), (32, (8, 1), False)])
def test_the_emitter_for_warpgroups(hopper, tilelang, T, rows, warps, by_atoms):
    emitter = T.WGMMATensorCoreIntrinEmitter("float16", "float16", "float32", False, True, *warps, rows, 32, 32)
    assert (emitter.wgmma_a_regs, emitter.wgmma_accum_regs) == (rows // 2, rows)

    @tilelang.jit
    def kernel(a, b, c):
        with T.Kernel(1, threads=emitter.threads):
            a_tile, b_tile = T.alloc_shared(a.shape, a.dtype), T.alloc_shared(b.shape, b.dtype)
            sums, left, right = T.alloc_fragment(c.shape, c.dtype), T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
            T.annotate_layout({sums: emitter.make_mma_store_layout(sums)})
            T.copy(a, a_tile)
            T.copy(b, b_tile)
            T.fill(sums, 5)
            if by_atoms:
                emitter.init_wgmma_a_desc(left, a_tile, emitter.compute_wgmma_a_desc_params(a_tile))
                emitter.init_wgmma_b_desc(right, b_tile, emitter.compute_wgmma_b_desc_params(b_tile))
                T.warpgroup_fence_operand(sums, num_regs=emitter.wgmma_accum_regs)
                T.warpgroup_arrive()
                for row in T.unroll(emitter.wgmma_num_inst_m):
                    for step in T.unroll(emitter.wgmma_num_k_atoms):
                        emitter.wgmma_ss_atom(left, right, sums, row, 0, step, None, None, True)
                T.warpgroup_commit_batch()
                T.warpgroup_wait(0)
            else:
                emitter.wgmma(a_tile, b_tile, sums, clear_accum=True)
            T.copy(sums, c)

    a, b = ints(rows * warps[0], 32, dtype="float16"), ints(32 * warps[1], 32, dtype="float16")
    assert_array_equal(call(kernel, a, b, poison(len(a), len(b))), a.astype("float32") @ b.T.astype("float32"))


@pytest.mark.parametrize("how", ["commit", "keyword", "annotation"])
def test_a_wait_counts_every_group_that_tilelang_makes(hopper, tilelang, T, how):
    """The second group is empty, or is no wgmma here. The first must have ended all the same."""

    @tilelang.jit
    def kernel(a, c):
        with T.Kernel(1, threads=128):
            tile, sums = T.alloc_shared(a.shape, a.dtype), T.alloc_fragment(c.shape, c.dtype)
            few = T.alloc_fragment((16, 64), c.dtype)
            T.copy(a, tile)
            T.wgmma_mma(tile, tile, sums, False, False, T.GemmWarpPolicy.Square, True, None)
            if how == "commit":
                T.warpgroup_commit_batch()
            elif how == "keyword":
                T.gemm(tile[:16, :], tile, few, clear_accum=True, k_pack=2, wg_wait=-1, mbar=None)
            else:
                T.gemm(tile[:16, :], tile, few, False, False, T.GemmWarpPolicy.Square, True, None, {"wg_wait": -1})
            T.warpgroup_wait(1)
            T.copy(sums, c)

    a = ints(64, 64, dtype="float16")
    assert_array_equal(call(kernel, a, poison(64, 64)), a.astype("float32") @ a.astype("float32"))


@pytest.mark.parametrize("m_first, turned", [(False, ""), (True, "ab")])
def test_fragments_in_the_emitters_layouts(backend, tilelang, T, m_first, turned):
    emitter = T.TensorCoreIntrinEmitter(
        "float16", "float16", "float32", "a" in turned, "b" in turned, 2, 2, 32, 16, 32, is_m_first=m_first
    )

    @T.prim_func
    def main(
        a: T.Tensor((32, 64) if turned else (64, 32), "float16"),
        b: T.Tensor((32, 32), "float16"),
        c: T.Tensor((64, 32), "float32"),
    ):
        with T.Kernel(1, threads=emitter.threads):
            left, right, sums = (T.alloc_fragment(x.shape, x.dtype) for x in (a, b, c))
            layouts = {x: emitter.make_mma_load_layout(x, side) for x, side in ((left, "A"), (right, "B"))}
            T.annotate_layout({**layouts, sums: emitter.make_mma_store_layout(sums)})
            T.copy(a, left)
            T.copy(b, right)
            T.clear(sums)
            for step in T.unroll(2):
                emitter.mma(left, right, sums, step)
            T.copy(sums, c)

    a, b, kernel = ints(64, 32, dtype="float16"), ints(32, 32, dtype="float16"), tilelang.compile(main)
    got = call(kernel, *(x.T.copy() if turned else x for x in (a, b)), poison(64, 32))
    assert_array_equal(got, a.astype("float32") @ b.astype("float32"))
    assert "pt::shared" not in kernel.get_kernel_source()


def test_an_error_is_at_the_line_that_called_the_emitter(tilelang, T):
    emitter = T.TensorCoreIntrinEmitter(warp_row_tiles=16, warp_col_tiles=8)

    def main():
        with T.Kernel(1, threads=128):
            few = T.alloc_local(2, "float16")
            emitter.mma(few, few, few)

    with pytest.raises(pytile.CompileError, match="past the end of `few`") as caught:
        T.prim_func(main)
    assert caught.value.loc.text.strip() == "emitter.mma(few, few, few)"
