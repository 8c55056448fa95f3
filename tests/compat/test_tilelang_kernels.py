"""Kernels and host code in TileLang's own spellings."""

import numpy as np
import pytest
from support import call, ints, poison

import pytile


@pytest.mark.parametrize(("threads", "axes"), [((8, 4), [0]), ((2, 16), [1]), ((3, 5), [1]), ((64, 2), [0, 1])])
def test_a_reduction_across_threads(backend, tilelang, T, threads, axes):
    @tilelang.jit
    def kernel(x, y):
        with T.Kernel(threads=threads):
            at, out = T.get_thread_bindings()[:2], T.alloc_local(1, x.dtype)
            reducer = T.comm_reducer(lambda a, b: T.max(a, b), [T.min_value(x.dtype)])
            with T.attr(reducer, "reduce_scope", T.reinterpret(T.uint64(0), dtype="handle")):
                along = [at[axis] for axis in axes]
                T.evaluate(T.tvm_thread_allreduce(T.uint32(1), x[at], at[0] > 0, out[0], *along, dtype="handle"))
            y[at] = out[0]

    x = ints(*threads, low=-99, high=99)
    masked = np.where(np.arange(threads[0])[:, None] > 0, x, np.finfo("float32").min)
    want = np.broadcast_to(masked.max(tuple(axes), keepdims=True), threads)
    np.testing.assert_array_equal(call(kernel, x, poison(*threads)), want)


@pytest.mark.parametrize(
    ("dtype", "total", "columns", "flip"), [("float16", "float32", 16, 0), ("int8", "int32", 8, 1)]
)
def test_a_gemm_with_the_emitter(backend, tilelang, T, dtype, total, columns, flip):
    from tilelang.cuda.intrinsics import TensorCoreIntrinEmitter, make_mma_swizzle_layout

    emitter = TensorCoreIntrinEmitter(dtype, dtype, total, flip, not flip, 2, 2, 32, columns, 32, is_m_first=flip)

    @tilelang.jit
    def kernel(a, b, c):
        with T.Kernel(1, threads=emitter.threads):
            a_tile, b_tile = T.alloc_shared(a.shape, dtype), T.alloc_shared(b.shape, dtype)
            T.annotate_layout({a_tile: make_mma_swizzle_layout(a_tile)})
            a_local = T.alloc_local(emitter.warp_rows * emitter.local_size_a, dtype)
            b_local = T.alloc_local(emitter.warp_cols * emitter.local_size_b, dtype)
            c_local = T.alloc_local(emitter.warp_rows * emitter.warp_cols * emitter.local_size_out, total)
            T.copy(a, a_tile)
            T.copy(b, b_tile)
            T.clear(c_local)
            for step in T.serial(32 // emitter.micro_size_k):
                emitter.ldmatrix_a(a_local, a_tile, step)
                emitter.ldmatrix_b(b_local, b_tile, step)
                emitter.mma(a_local, b_local, c_local)
            emitter.stmatrix(c_local, c)

    a, b = ints(64, 32, dtype=dtype), ints(32, 2 * columns, dtype=dtype)
    got = call(kernel, a.T.copy() if flip else a, b if flip else b.T.copy(), poison(64, 2 * columns, dtype=total))
    np.testing.assert_array_equal(got, a.astype(total) @ b.astype(total))


def test_scalar_spellings(backend, tilelang, T):
    from tvm import DataType, tirx

    @tilelang.jit
    def kernel(x, y):
        with T.Kernel(1, threads=1):
            for i, j in T.grid(2, 4):
                value, total, row = x[i, j], T.alloc_local(1, "int32"), T.int32()
                T.let(row, i * 4 + j)
                total[0] = 1
                T.dp4a(x[0, 0], x[1, 0], total[0])
                results = (
                    T.truncdiv(value, -3),
                    T.truncmod(value, 3),
                    T.align_up(value, 4),
                    T.clamp(value, min_val=-2, max_val=3),
                    T.round(value / 2, "ties-away-from-zero"),
                    tirx.reinterpret("uint8", value) >> tirx.const(DataType("int8").bits // 2, "uint8"),
                    total[0],
                    tirx.all(value, 2) + 2 * T.And(value, 2) + 4 * T.Or(value, 0),
                )
                for at, result in enumerate(results):
                    y[at, row] = result

    x = np.array([[-7, -5, -1, 0], [1, 3, 5, 100]], "int8")
    v = x.ravel().astype("int32")
    want = [np.trunc(v / -3), np.fmod(v, 3), -(-v // 4) * 4, v.clip(-2, 3), np.sign(v) * ((abs(v) + 1) // 2)]
    want += [v % 256 >> 4, np.full(8, 1 + v[:4] @ v[4:]), 7 * (v != 0)]
    np.testing.assert_array_equal(call(kernel, x, poison(8, 8, dtype="int32")), want)


def test_let_leaves_the_dynamic_size_of_that_name_alone(interpret, tilelang, T):
    @tilelang.jit
    def kernel(y, make):
        with T.Kernel(1):
            n = make("n", "int32")
            T.let(n, 3)
            T.fill(y, n)

    assert call(kernel, poison(2), T.Var).tolist() == [3, 3]
    with pytest.raises(pytile.CompileError, match="binds a new variable"):
        kernel(poison(2), T.dynamic)
    assert repr(T.dynamic("n")) == "<run-time int32 n>"


def test_a_pointer_parameter_gets_its_type_from_make_tensor(backend, tilelang, T):
    @T.prim_func
    def double(source: T.ptr, dest: T.ptr, n: T.int32):
        x, y = T.make_tensor(source, (n,), "float32"), T.make_tensor(dest, (n,), "float32")
        with T.Kernel(1):
            for i in T.Parallel(n):
                y[i] = 2 * x[i]

    kernel, x = tilelang.JITKernel(double, target={"kind": "cuda"}), ints(5)
    assert isinstance(kernel, tilelang.JITKernel)
    np.testing.assert_array_equal(call(kernel, x, poison(5), 5), 2 * x)
    with pytest.raises(pytile.ArgumentError, match="must have shape"):
        kernel(x, poison(5), 6)


def test_outputs_are_torch_tensors_even_without_inputs(backend, tilelang, T, torch):
    @tilelang.jit
    def ones(n):
        y = T.empty((n,), "float32")
        with T.Kernel(1):
            T.fill(y, 1)
        return y

    y = ones(3)
    assert y.tolist() == [1, 1, 1] and y.is_cuda == torch.cuda.is_available()
    assert "__global__" in ones.get_kernel_source(3) and ones.compile(3).target.kind.name == "cuda"
    assert tilelang.par_compile([ones.get_tir(2)])[0]().tolist() == [1, 1]
    assert ones.par_compile([{"n": 1}])[0].run_once().tolist() == [1]


def test_the_builder_of_a_search(interpret, tilelang, T):
    from tilelang.autotuner import AutoTuner

    def negate(threads=None):
        @T.prim_func
        def main(x: T.Tensor(8, "float32"), y: T.Tensor(8, "float32")):
            with T.Kernel(1, threads=threads):
                y[T.get_thread_binding()] = -x[T.get_thread_binding()]

        return main

    tuner = AutoTuner.from_kernel(negate, [{"threads": 2000}, {"threads": 8}]).set_compile_args(out_idx=[1])
    result, x = tuner.set_profile_args(ref_prog=lambda x: -x).run(warmup=1, rep=1, use_pipeline=True), ints(8)
    assert result.config == {"threads": 8} and result.latency > 0
    np.testing.assert_array_equal(result.kernel(x), -x)


def test_its_comparison_lets_a_share_of_elements_differ(tilelang):
    a, b = np.zeros(2000), np.zeros(2000)
    b[:2] = 1
    assert tilelang.testing.torch_assert_close(a, b)
    b[2] = 1
    with pytest.raises(AssertionError, match="3 of 2000"):
        tilelang.utils.tensor.torch_assert_close(a, b)


def test_a_threads_own_copy_fills_with_zeros_where_it_is_masked(backend, tilelang, T):
    @tilelang.jit
    def kernel(x, y):
        with T.Kernel(1, threads=6):
            tx, tile = T.get_thread_binding(), T.alloc_shared((6, 8), x.dtype)
            T.ptx_cp_async(T.access_ptr(tile[tx, 0], "w", 8), T.access_ptr(x[5 - tx, 8], "r", 8), 8, tx != 2)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.copy(tile, y)

    x = ints(6, 16, dtype="float16")
    want = x[::-1, 8:] * (np.arange(6) != 2)[:, None]
    np.testing.assert_array_equal(call(kernel, x, poison(6, 8, dtype="float16")), want)


def test_a_function_for_another_target_fails_only_when_it_is_used(tilelang):
    kernel = tilelang.jit(target={"kind": "cuda", "arch": "sm_70"})(print)
    with pytest.raises(pytile.CompileError, match="unknown architecture 'sm_70'"):
        kernel.compile()


def test_clamp_keeps_nan_and_a_type_may_stand_for_an_array(backend, tilelang, T):
    @tilelang.jit
    def kernel(x):
        with T.Kernel(1):
            for i in T.Parallel(len(x)):
                x[i] = T.clamp_symmetric(x[i], 2)

    compiled = kernel.compile(x=T.Tensor[(3,), T.float16])
    np.testing.assert_array_equal(call(compiled, np.array([-5, np.nan, 1], "float16")), [-2, np.nan, 1])


def test_the_automatic_barriers_stay(backend, tilelang, T):
    @tilelang.jit(pass_configs={tilelang.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True})
    def kernel(x, y):
        with T.Kernel(1):
            tile = T.alloc_shared(512, x.dtype)
            T.copy(x, tile)
            T.copy(tile[::-1], y)

    x = ints(512)
    np.testing.assert_array_equal(call(kernel, x, poison(512)), x[::-1])


def test_simplifying_drops_the_tensors_that_a_program_ignores(interpret, tilelang, T):
    @tilelang.jit(out_idx=-1)
    @tilelang.transform.simplify_prim_func
    def add(with_bias):
        @T.prim_func
        def main(x: T.Tensor(1, "float32"), bias: T.Tensor(1, "float32"), y: T.Tensor(1, "float32")):
            with T.Kernel(1):
                y[0] = x[0] + (bias[0] if with_bias else 1)

        return main

    x = np.full(1, 5, "float32")
    assert (add(False)(x), add(with_bias=True)(x, x)) == (6, 10)
