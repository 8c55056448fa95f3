"""CUDA's own types and functions in the user's C: what the bundled headers supply, and what NVRTC has built in."""

import ml_dtypes
import numpy as np
import pytest
from support import ints, normal, poison, rng, run, target_at_hand
from tracing import assert_refused, device

import pytile
import pytile.language as T

N = 64
BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


@pytest.fixture
def compiled(backend):
    if backend == "interpret":
        pytest.skip("the interpreter runs no C")


def check(cases, *operands):
    """Each of the `cases` is an expression in `a` and `b`, and what it must give, as doubles, in each thread."""
    lines = "".join(f"  y[{row * N}] = {expression};\n" for row, expression in enumerate(cases))
    prelude = f"template <class X> __device__ void evaluate(double* y, X a, X b) {{\n{lines}}}"

    @pytile.kernel
    def main(a, b):
        y = T.empty((len(cases), N), "float64")
        with T.Kernel(1, threads=N, prelude=prelude):
            t = T.get_thread_binding()
            T.call_extern("handle", "evaluate", T.address_of(y[0, t]), a[t], b[t])
        return y

    for got, (expression, expected) in zip(main(*operands), cases.items()):
        np.testing.assert_array_equal(got, np.asarray(expected).astype("float64"), expression)
    assert main.compile(*operands).get_ptx()


def neighbours(x, dtype):
    """The values of `dtype` that are next below and above each number, or equal to it."""
    every = np.arange(2**16, dtype="uint16").view(dtype).astype("float64")
    every = np.unique(every[every == every])
    return every[np.searchsorted(every, x, "right") - 1], every[np.searchsorted(every, x)]


@pytest.mark.parametrize("name, dtype", [("half", "float16"), ("bfloat16", BF16)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_conversions_in_each_direction(compiled, name, dtype):
    a, b = np.float32(normal(N) * 10.0 ** rng().integers(-9, 7, N)), np.float32(normal(N) * 300)
    a[:4] = 0, 1, np.inf, -3.4e38
    (below, above), whole, narrow = neighbours(a, dtype), np.int64(b) * 1001, b.astype(dtype).astype("float64")
    cases = {
        f"__float2{name}(a)": a.astype(dtype),
        f"__float2{name}_rz(a)": np.where(a < 0, above, below),
        f"__float2{name}_rd(a)": below,
        f"__float2{name}_ru(a)": above,
        f"__int2{name}_rd((int)b * 1001)": neighbours(whole, dtype)[0],
        f"__ll2{name}_ru((int)b * 1001)": neighbours(whole, dtype)[1],
        f"__{name}2int_rn(b)": np.rint(narrow),
        f"__{name}2short_ru(b)": np.ceil(narrow),
        f"__{name}2ull_rd(b)": np.floor(narrow).clip(0),
        f"__{name}2char_rz(b)": np.trunc(narrow).clip(-128, 127),
        f"__high2float(__floats2{name}2_rn(a, b))": narrow,
        f"__{name}_as_ushort(__low2{name}(__float22{name}2_rn(make_float2(b, a))))": b.astype(dtype).view("uint16"),
    }
    check(cases, a, b)


@pytest.mark.parametrize("name, dtype", [("half", "float16"), ("bfloat16", BF16)])
def test_arithmetic_and_comparisons(compiled, name, dtype):
    a, b = ints(N) / 2, ints(N) / 2
    a[:3] = np.nan
    ab, ba, t = f"make_{name}2(a, b)", f"make_{name}2(b, a)", np.arange(N)
    cases = {
        "__hfma(a, b, -b)": a * b - b,
        "__hfma_relu(a, b, b)": np.maximum(a * b + b, 0),
        "__hadd_sat(a, b)": np.nan_to_num(a + b).clip(0, 1),
        "__hmax(a, b)": np.fmax(a, b),
        "__hmin_nan(a, b)": np.minimum(a, b),
        f"__hsub2({ab}, {ba}).y": b - a,
        f"(__habs2({ab}) * {ba}).x": abs(a) * b,
        "hsqrt(__hmul(b, b))": abs(b),
        f"h2floor({ab}).y": np.floor(b),
        "__hne(a, b) + 2 * __hneu(a, b)": (a < b) + (a > b) + 2 * (a != b),
        f"__hlt2_mask({ab}, {ba})": (a < b) * 0xFFFF + (b < a) * 0xFFFF0000,
        f"__hge2({ab}, {ba}).x": a >= b,
        f"__shfl_xor_sync(~0u, {ab}, 1).y": b[t ^ 1],
        "X::bitcast(b.raw() ^ 0x8000)": -b,
        "tl::warp_reduce_max(b)": b.reshape(2, 32).max(1).repeat(32),
        "__pack_half2(b, b) >> 16": b.astype(dtype).view("uint16"),
    }
    check(cases, a.astype(dtype), b.astype(dtype))


def test_8_bit_floats(compiled):
    a, b = np.float32(normal(N) * 400), normal(N)
    saturated, wide = a.clip(-448, 448).astype(E4M3), b.astype(ml_dtypes.float8_e5m2)
    cases = {
        "__nv_fp8_e4m3(a).__x": saturated.view("uint8"),
        "__nv_cvt_float_to_fp8(a, __NV_NOSAT, __NV_E4M3)": a.astype(E4M3).view("uint8"),
        "__nv_cvt_float2_to_fp8x2(make_float2(a, b), __NV_SATFINITE, __NV_E5M2) >> 8": wide.view("uint8"),
        "half(__nv_cvt_fp8_to_halfraw(cutlass::float_e5m2_t(b).storage, __NV_E5M2))": wide,
        "float4(__nv_fp8x4_e4m3(make_float4(b, b, a, b))).z": saturated,
    }
    check(cases, a, b)


def test_4_bit_floats_and_scales(compiled):
    a, b = np.float32(normal(N) * 4), np.float32(normal(N) * 2.0 ** rng().integers(-100, 100, N))
    a[:4], b[:3] = (0.25, 5, -100, 3), (4, 3e38, -1)
    values, near = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6]), a.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    inner, outer = values[np.searchsorted(values, abs(a), "right") - 1], values[np.searchsorted(values[:-1], abs(a))]
    directed = "half(__nv_cvt_fp4_to_halfraw(__nv_cvt_float_to_fp4(a, __NV_E2M1, cudaRound{}), __NV_E2M1))".format
    exponents = np.log2(abs(np.float64(b)))
    cases = {
        "fp4_e2_t(a)": near,
        directed("Zero"): np.copysign(inner, a),
        directed("MinInf"): np.where(a < 0, -outer, inner),
        "__nv_cvt_float2_to_fp4x2(make_float2(b, a), __NV_E2M1, cudaRoundNearest) >> 4": near.view("uint8"),
        "float4(__nv_fp4x4_e2m1(make_float4(b, b, a, b))).z": near,
        "__nv_fp8_e8m0(b)": 2 ** np.ceil(exponents).clip(max=127),
        "__nv_cvt_float_to_e8m0(b, __NV_NOSAT, cudaRoundPosInf)": np.ceil(exponents) + 127,
        "__nv_cvt_float2_to_e8m0x2(make_float2(a, b), __NV_SATFINITE, cudaRoundZero) >> 8": np.floor(exponents) + 127,
        "nv_bfloat162(__nv_cvt_e8m0x2_to_bf162raw(0x8100)).y": np.full(N, 4),
    }
    check(cases, a, b)


def test_type_traits(compiled):
    holding = [
        "std::is_same_v<std::remove_cv_t<const X>, std::conditional_t<false, int, float>>",
        "std::is_floating_point<X>::value && !std::is_floating_point_v<half> && !cuda::std::is_integral_v<X>",
        "std::is_pointer_v<X* const> && !std::is_pointer_v<X>",
        "std::is_unsigned_v<std::size_t> && std::is_signed_v<std::int8_t> && !std::is_signed_v<X*>",
        "std::enable_if_t<std::true_type{}, int>(1)",
    ]
    check({f"({text})": np.ones(N) for text in holding}, normal(N), normal(N))


def test_built_in_functions(compiled):
    a, b = rng().integers(0, 2**32, (2, N), "uint32")
    x, y, p, q = a.view("int8").astype(int), b.view("int8").astype(int), a.astype(object), b.astype(object)

    def words(lanes):
        return lanes.astype("int8").view("uint32")

    cases = {
        "__umulhi(a, b)": p * q >> 32,
        "__funnelshift_r(a, b, 39)": (q << 32 | p) >> 7 & 0xFFFFFFFF,
        "__byte_perm(a, b, 0x0123)": a.byteswap(),
        "__ffs(a << 5)": [(n << 5 & -(n << 5)).bit_length() for n in p],
        "__dp4a((int)a, (int)b, 1)": (x * y).reshape(-1, 4).sum(1) + 1,
        "__vsubss4(a, b)": words((x - y).clip(-128, 127)),
        "__vcmplts4(a, b)": words(-1 * (x < y)),
        "__vmaxu2(a, b)": np.maximum(a.view("uint16"), b.view("uint16")).view("uint32"),
        "__uint2float_rz(a)": [n >> max(n.bit_length() - 24, 0) << max(n.bit_length() - 24, 0) for n in p],
        "__fadd_ru(1, a % 2 * 1e-30f)": 1 + a % 2 * 2.0**-23,
        "__float2int_rd(a % 9 * -0.5f)": np.floor(a % 9 * -0.5),
        "__popc(__match_any_sync(~0u, a % 3))": (a.reshape(2, 32, 1) % 3 == a.reshape(2, 1, 32) % 3).sum(2).ravel(),
    }
    if target_at_hand().has_redux:
        cases["__reduce_max_sync(~0u, a)"] = a.reshape(2, 32).max(1).repeat(32)
    check(cases, a, b)


@pytest.mark.parametrize("dtype", ["int32", "float32", "float16", "bfloat16"])
def test_atomics(compiled, dtype):
    @pytile.kernel
    def main(total):
        with T.Kernel(3, threads=7):
            T.call_extern("handle", "atomicAdd", T.address_of(total[0]), T.cast(2, dtype))
            T.call_extern("handle", "AtomicAdd", T.address_of(total[1]), 1)

    main(total := np.zeros(2, dtype))
    assert total.tolist() == [42, 21]


def test_loads_and_stores_with_a_hint_for_the_caches(compiled):
    prelude = "__device__ void move(half* y, const half* x) { __stcs((half2*)y, __ldcg((const half2*)x)); }"

    @pytile.kernel
    def main(x, y):
        with T.Kernel(1, threads=1, prelude=prelude):
            T.call_extern("handle", "move", T.address_of(y[0]), T.access_ptr(x))
            y[2] = T.call_extern("float16", "__ldcs", T.access_ptr(x[2]))

    main(x := np.float16([1, 2, 3]), y := poison(3, dtype="float16"))
    assert (y == x).all() and "st.global.cs" in main.compile(x, y).get_ptx()


def test_calls_by_name_and_vectors(compiled):
    prelude = """
        __device__ float spread(float4 v, half2 h) { return v.w - v.x + h.y; }
        __device__ half __float2half_ru(float) { return 7; }  // the user's own comes first
    """

    @T.prim_func
    def main(x: T.Tensor((4,), "float32"), y: T.Tensor((9,), "float16")):
        with T.Kernel(1, threads=1, prelude=prelude):
            four, two = T.float32x4(*x), T.float16x2(x[0], x[1])
            y[0] = T.call_extern(T.float16, "__float2half_rz", x[3])
            y[1] = T.call_extern(T.float16, "__float2half_ru", x[3])
            y[2] = T.call_extern("float32", "spread", four, two)
            y[3:7] = T.call_pure_extern("float32x4", "fminf", four, 2.5)
            y[7:9] = T.asm("mul.f16x2 %0, %1, %1;", two, results=T.float16x2)

    got = run(main, np.float32([1, 2, 3, 2051]), poison(9, dtype="float16"))
    assert got.tolist() == [2050, 7, 2052, 1, 2, 2.5, 2.5, 1, 4]


def test_a_header_is_compiled_only_where_it_is_named():
    def headers(name):
        source = pytile.compile(device(f"y[t] = T.call_extern('int32', '{name}', x[t])")).get_kernel_source()
        return [stem for stem in ("half_intrinsics", "fp8_intrinsics", "tl") if f"<{stem}.cuh>" in source]

    assert headers("__popc") == [] and headers("__half2int_rn") == ["half_intrinsics"]
    assert headers("tl::fast_rcp") == ["tl"] and headers("__nv_cvt_fp8") == ["fp8_intrinsics"]


@pytest.mark.parametrize(
    "body, words",
    [
        ("T.call_extern('handle', 'f', T.cast(t, 'float16x8'))", "no type for a float16x8"),
        ("T.asm('', T.cast(t, 'float32x4'))", "no register holds"),
    ],
)
def test_refusals(body, words):
    assert_refused(device, body, words)
