"""Where TileLang means something else than pytile, its programs get its answer or an error."""

import pickle

import numpy as np
import pytest
from support import POISON, call, ints, normal, poison, run, target_at_hand

import pytile


def tf32(x):
    return (x.view("uint32") & 0xFFFFE000).view("float32").astype(float)


@pytest.mark.parametrize("configs", [{}, {"tl.disable_wgmma": True}, {"pytile.disable_tensor_cores": True}], ids=str)
def test_a_float32_gemm_is_tf32_and_pytiles_own_stays_exact(backend, tilelang, T, configs):
    @tilelang.jit(pass_configs=configs)
    def matmul(a, b, c, gemm):
        with T.Kernel(1):
            left, right = T.alloc_shared(a.shape, a.dtype), T.alloc_shared(b.shape, b.dtype)
            total = T.alloc_fragment(c.shape, c.dtype)
            T.copy(a, left)
            T.copy(b, right)
            gemm(left, right, total, transpose_B=True, clear_accum=True)
            T.copy(total, c)

    a, b, c = normal(64, 32), normal(16, 32), poison(64, 16)
    np.testing.assert_allclose(call(matmul, a, b, c, T.gemm), tf32(a) @ tf32(b).T, atol=3e-5)
    on_tensor_cores = target_at_hand().has_ampere_mma and "pytile.disable_tensor_cores" not in configs
    assert (".tf32" in matmul.compile(a, b, c, T.gemm).get_ptx()) == on_tensor_cores
    if not configs:
        np.testing.assert_allclose(call(matmul, a, b, c, pytile.language.gemm), a.astype(float) @ b.T, atol=3e-5)


def test_the_emitter_multiplies_float32_as_tf32(interpret, tilelang, T):
    emitter = tilelang.cuda.intrinsics.TensorCoreIntrinEmitter(*["float32"] * 3, False, False, 1, 1, 16, 8, 8)

    @tilelang.jit
    def matmul(a, b, c):
        with T.Kernel(1, threads=32):
            left, right, total = (T.alloc_local(size, "float32") for size in (4, 2, 4))
            T.clear(total)
            emitter.ldmatrix_a(left, a, 0)
            emitter.ldmatrix_b(right, b, 0)
            emitter.mma(left, right, total)
            emitter.stmatrix(total, c)

    a, b = normal(16, 8), normal(8, 8)
    np.testing.assert_allclose(call(matmul, a, b, poison(16, 8)), tf32(a) @ tf32(b), atol=1e-5)


@pytest.mark.parametrize("backend", ["emulate", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_function_may_state_its_own_options(backend, tilelang, T):
    @T.prim_func
    def probe(y: T.Tensor(1, "int32")):
        T.annotate_compile_flags(["-DTENS=1", "-DONES=2"])
        T.annotate_pass_configs({"tl.enable_fast_math": True, "tl.disable_thread_storage_sync": True})
        T.func_attr({"tir.noalias": True, "tilelang_pass_configs": {"tl.disable_wgmma": True}})
        T.attr(0, "pragma_import_c", "__device__ int probe() { return TENS * 10 + ONES; }")
        with T.Kernel(1, threads=1):
            y[0] = T.call_extern("int32", "probe")

    own = tilelang.compile(probe)
    other = tilelang.compile(probe, pass_configs={"tl.enable_fast_math": False}, compile_flags="-DTENS=3")
    assert [call(each, poison(1, dtype="int32")) for each in (own, other, pickle.loads(pickle.dumps(other)))] == [
        12,
        32,
        32,
    ]
    assert own._options.fast_math and own._options.barriers and not (other._options.fast_math or other._options.wgmma)


def test_no_configuration_of_a_search_drops_the_barriers(interpret, tilelang, T):
    @tilelang.jit
    def fill(y):
        with T.Kernel(1):
            T.fill(y, 1)

    configs = [{"pass_configs": {"tl.disable_thread_storage_sync": True}}]
    for given in configs, lambda y: configs:
        assert tilelang.autotune(given, progress=False)(fill).compile(poison(4))._options.barriers


@pytest.mark.parametrize(
    "mistake, said",
    [
        (lambda T, p: T.match_buffer(p, (4,), elem_offset=2), "no elem_offset"),
        (lambda T, p: T.match_buffer(p, (4,), "float32", p), "leave out data"),
        (lambda T, p: T.match_buffer(p, (4,), scope="shared"), "leave out data"),
        (lambda T, p: T.make_tensor(p, (4,), elem_offset=2), "elem_offset"),
        (lambda T, p: T.func_attr({"tilelang_out_idx": [0]}), "attribute 'tilelang_out_idx'"),
        (lambda T, p: T.annotate_compile_flags("-rdc=true"), "-rdc=true"),
        (lambda T, p: T.attr(0, "thread_extent", 4), "T.attr has no meaning"),
        (lambda T, p: T.cast(1.5, "float16", round="rs"), "round"),
        (lambda T, p: T.fill(p, 0, annotations={"dst_block": 1}), "'dst_block' would change the result"),
    ],
)
def test_what_cannot_be_honoured(tilelang, T, mistake, said):
    def main(p: T.handle):
        mistake(T, p)

    with pytest.raises(pytile.CompileError, match=said):
        T.prim_func(main)


def test_match_buffer_takes_its_strides_fifth(interpret, tilelang, T):
    @T.prim_func
    def main(p: T.handle, y: T.Tensor(4, "float32")):
        x = T.match_buffer(p, (4,), "float32", None, [2], 0, align=64)
        with T.Kernel(1):
            T.copy(x, y)

    x, y = ints(8), poison(4)
    tilelang.compile(main)(x[::2], y)
    np.testing.assert_array_equal(y, x[::2])


def test_the_nearer_operand_gives_the_extents_of_a_copy(backend, tilelang, T):
    @tilelang.jit
    def kernel(x, y, n: T.int32):
        with T.Kernel(1):
            tile = T.alloc_shared(8, x.dtype)
            T.copy(x[2:n], tile)
            T.copy(tile, y[0, 0:4])
            T.copy(x[0:3], y[1, 0:8])
            T.atomic_add(y[2, 0:5], x[0:2])

    x, want = ints(16), poison(3, 10)
    want[0, :8], want[1, :3], want[2, :5] = x[2:10], x[:3], POISON + x[:5]
    np.testing.assert_array_equal(call(kernel, x, poison(3, 10), 5), want)


@pytest.mark.parametrize("size", [1, 200])
def test_an_atomic_from_a_local_array_takes_each_element_once(backend, tilelang, T, size):
    @tilelang.jit
    def kernel(x, y, differs):
        with T.Kernel(1, threads=48):
            own = T.alloc_local(size, y.dtype)
            T.copy(x[T.get_thread_binding() if differs else 0], own)
            T.atomic_add(y, own)
            T.atomic_add(y, 1)

    x = ints(size)
    np.testing.assert_array_equal(call(kernel, x, poison(size), False), POISON + x + 1)
    with pytest.raises(pytile.CompileError, match="through `own`.*one by one in a loop") as caught:
        kernel.compile(x, x, True)
    assert caught.value.loc.file == __file__


def test_a_safe_value_ends_with_its_block(backend, tilelang, T):
    @tilelang.jit
    def kernel(x, y):
        with T.Kernel(1, threads=1):
            y[0] = x[len(x) + T.get_thread_binding()]
            with T.sblock("outer"):
                T.annotate_safe_value({x: 5})
                with T.sblock("inner"):
                    T.annotate_safe_value({x: 6})
                    kept = x[len(x) + T.get_thread_binding()]
                y[1] = kept
                T.copy(x[len(x) - 1], y[2:4])
            y[4] = x[len(x) + T.get_thread_binding()]

    assert call(kernel, np.ones(3, "float32"), poison(5)).tolist() == [0, 6, 1, 5, 0]


@pytest.mark.parametrize(
    "schedule, said",
    [
        ({"order": [0, 1, 2], "stage": [0, 1, 2]}, "two uses of `total`"),
        ({"order": [0, 2, 1], "stage": [0, 0, 0]}, "two uses of `total`"),
        ({"order": [0, 1], "stage": [0, 1]}, "has 2 statements"),
        ({"order": [2, 0, 1], "stage": [0, 1, 1]}, None),
        ({"order": [-1, 0], "stage": [-1, 0], "group": [[0], [1, 2]]}, None),
    ],
)
def test_a_pipelines_schedule_must_keep_its_meaning(interpret, tilelang, T, schedule, said):
    @tilelang.jit
    def running(x, y):
        with T.Kernel(1):
            tile, total = T.alloc_shared(8, x.dtype), T.alloc_fragment(8, x.dtype)
            T.clear(total)
            for k in T.Pipelined(4, **schedule):
                first = k * 8
                T.copy(x[first], tile)
                for i in T.Parallel(8):
                    total[i] += tile[i]
                T.copy(total, y[first])

    x = ints(32)
    if said:
        with pytest.raises(pytile.CompileError, match=said):
            running(x, poison(32))
    else:
        np.testing.assert_array_equal(call(running, x, poison(32)), x.reshape(4, 8).cumsum(0).ravel())


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_dp4a_reads_four_signed_bytes(backend, tilelang, T, dtype):
    @tilelang.jit
    def kernel(a, total):
        with T.Kernel(1, threads=1):
            T.dp4a(a[0], a[len(a) // 2], total[0])

    a = np.array([-7, 100, -128, 3, 5, -6, 7, 127], "int8")
    assert call(kernel, a.view(dtype), np.ones(1, "int32")) == 1 + a[:4].astype(int) @ a[4:]


def test_a_swizzle_has_panels(tilelang):
    swizzle = tilelang.cuda.intrinsics.get_swizzle_layout
    assert swizzle(3, 64 + 17, 128, "float16") == (1, 3, 9) and swizzle(2, 9, 32, "float16") == (0, 2, 1)


def test_the_comparison_checks_what_it_is_told_to(tilelang):
    close, ones = tilelang.testing.torch_assert_close, np.ones((2, 2000), "float32")
    assert close(ones.astype("float16"), ones, check_dtype=False) and close(ones.copy("F"), ones)
    for actual, expected, options in [
        (ones.astype("float16"), ones, {}),
        (ones.copy("F"), ones, {"check_stride": True}),
        (ones * 0, ones / 2000, {}),
        (np.where(np.arange(2000) == 5, np.nan, ones), ones, {}),
    ]:
        with pytest.raises(AssertionError):
            close(actual, expected, **options)


def test_a_bare_barrier_in_each_role_is_one_barrier(backend, tilelang, T):
    @tilelang.jit
    def kernel(y):
        with T.Kernel(1, threads=256):
            posted, ready = T.alloc_shared(1, y.dtype), T.alloc_barrier(128)
            tx = T.get_thread_binding()
            if tx < 128:
                if tx == 0:
                    posted[0] = 5
                T.sync_threads()
                T.barrier_arrive(ready)
            else:
                T.tvm_storage_sync("shared")
                y[tx - 128] = posted[0]
                T.barrier_wait(ready, 0)

    assert set(call(kernel, poison(128))) == {5}


def test_a_fragment_is_as_large_as_the_loops_that_fill_it(backend, tilelang, T):
    def program(T, is_a_tile=False):
        @T.prim_func
        def main(x: T.Tensor((64,)), y: T.Tensor((64, 4))):
            with T.Kernel(1):
                short = T.alloc_fragment((8,), "float32")
                if is_a_tile:
                    T.clear(short)
                for i in T.Parallel(64):
                    short[i] = x[i]
                for i, j in T.Parallel(64, 4):
                    y[i, j] = short[i] + j

        return main

    assert np.array_equal(run(program(T), x := ints(64), poison(64, 4)), x[:, None] + np.arange(4))
    for refused in (program(T, is_a_tile=True), program(pytile.language)):
        with pytest.raises(pytile.CompileError, match="index 63 is outside"):
            pytile.compile(refused)


def test_a_few_elements_may_miss_a_stated_tolerance_by_rounding(interpret, tilelang, T):
    @T.prim_func
    def copied(x: T.Tensor((400,), "float16"), y: T.Tensor((400,), "float16")):
        with T.Kernel(1):
            T.copy(x, y)

    def check(count, error):
        off = np.float16(error) * (np.arange(400) < count)
        profiler = tilelang.compile(copied, out_idx=1).get_profiler()
        profiler.assert_allclose(lambda x: x + off, [np.ones(400, "float16")], rtol=1e-4, atol=1e-4)

    check(4, 2**-10)
    for count, error in (5, 2**-10), (1, 0.05), (1, np.nan):
        with pytest.raises(AssertionError, match="differ"):
            check(count, error)


def test_a_name_that_a_loop_assigns_is_a_new_one(interpret, tilelang, T):
    def program(T, start=lambda x: x[0], is_used_after=False):
        @T.prim_func
        def main(x: T.Tensor((4,)), y: T.Tensor((5,))):
            with T.Kernel(1, threads=1):
                base = start(x)
                for i in range(4):
                    base, last = base + x[i], 4
                    y[i] = base
                y[last] = base if is_used_after else 0

        return main

    assert run(program(T), np.float32([1, 2, 3, 4]), poison(5)).tolist() == [2, 3, 4, 5, 0]
    with pytest.raises(pytile.CompileError, match="`last` is assigned in the run-time loop"):
        program(pytile.language)
    for options in {"T": T, "start": lambda x: 0}, {"T": T, "is_used_after": True}:
        with pytest.raises(pytile.CompileError, match="T.alloc_var"):
            program(**options)
