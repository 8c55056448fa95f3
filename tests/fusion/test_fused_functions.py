"""What a fused function may do and take, and how the rest is refused."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ints, normal

import pytile
import pytile.language as T
from pytile.core import dtypes

UNARY = """abs acos asin asinh atan atanh ceil cos cosh erf exp exp2 exp10 expm1 floor isfinite isinf isnan log log2
log10 log1p round rsqrt sigmoid sin sinh sqrt tan tanh trunc""".split()
BINARY = "atan2 copysign floordiv floormod fmod max min pow".split()


def of_floats(a, b):
    return (
        *(getattr(T, name)(a) for name in UNARY),
        *(getattr(T, name)(a, b) for name in BINARY),
        *(T.acosh(a + 1), T.fma(a, b, 1), T.clamp(a, low=b, high=T.half(0.75)), T.max(1, a, b, nan_propagate=True)),
        *(T.cast(a, "float64"), T.Cast(T.int8, a * 9), T.float32(a), b.astype(T.bfloat16), T.reinterpret(a, T.int16)),
        *(T.if_then_else(a > b, a, 0), T.Select(a <= b, 1, b), T.min(a, T.infinity(T.half)), T.half(2) * a),
        *(a * 2, 1 - a, 2 / a, a**2, 2**a, -a, +a, abs(a), a == b, a != b, (a < b) & ~(a >= 0.5)),
    )


def of_integers(a, b):
    return (
        *(a + b, a // b, a % b, 7 // a, a << 2, a >> 1, a | b, a ^ 3, ~a, a + 1000),
        *(T.ceildiv(a, b), T.popcount(a), T.clz(a), T.sqrt(abs(b)), T.floor(a), a * np.float32(0.5)),
    )


@pytest.mark.parametrize("function", [of_floats, of_integers])
def test_arrays_have_the_functions_of_scalars(backend, function):
    if function is of_floats:
        a, b = (np.abs(np.tanh(normal(40, dtype="float16"))) * 0.9 + 0.05 for _ in range(2))
    else:
        a, b = ints(40, dtype="int8"), ints(40, dtype="int16")

    @pytile.kernel
    def by_hand(a, b):
        out, kinds = T.empty((100, 40), T.float64), T.empty((100, 40), T.int8)
        with T.Kernel(1):
            T.clear(out)
            for i in T.Parallel(40):
                for row, value in enumerate(function(a[i], b[i])):
                    out[row, i], kinds[row, i] = value, dtypes.ALL.index(value.dtype)
        return out, kinds

    (want, kinds), got = by_hand(a, b), pytile.fuse(function)(a, b)
    assert [str(each.dtype) for each in got] == [dtypes.ALL[kind] for kind in kinds[: len(got), 0]]
    assert_array_equal([each.astype("float64") for each in got], want[: len(got)])


def test_python_numbers_are_static_and_numpy_scalars_are_not(backend):
    @pytile.fuse
    def scale(x, factor, axes=(0, 1), *, offset=0):
        return x.transpose(*axes) * factor + offset

    x = ints(40, 48, dtype="float16")
    for factor in (2, 2.0, np.float16(3), np.float32(-2), np.int8(5), np.True_):
        assert_array_equal(scale(x, factor), x.T * factor)
    assert [scale(x, factor).dtype for factor in (2, 2.0, np.float32(2))] == ["float16", "float16", "float32"]
    assert_array_equal(scale(x, offset=x[0], axes=(1, 1), factor=2), x * 2 + x[0])
    assert scale.compile(x, np.float32(1)) is scale.compile(x + 1, np.float32(2))
    assert scale.compile(x, 1) is not scale.compile(x, 2)
    assert_array_equal(scale.compile(x, 2, offset=np.float16(0))(x, np.float16(1)), x.T * 2 + 1)


def test_a_repeated_call_does_not_trace(interpret):
    traces = []
    fused = pytile.fuse(lambda x: traces.append(x.shape) or x.T)
    for shape in [(3, 4), (4, 3), (3, 4), (4, 3)]:
        x = ints(*shape)
        assert_array_equal(fused(x), x.T)
    assert traces == [(3, 4), (4, 3)]


def test_a_function_that_must_run_again_keeps_its_kernel(interpret, tmp_path):
    (path := tmp_path / "scale").write_text("2")
    fused, x = pytile.fuse(lambda x: x * int(path.read_text())), ints(4)
    assert fused.compile(x) is fused.compile(x)
    path.write_text("3")
    assert_array_equal(fused(x), x * 3)


def test_many_compilations_warn(interpret):
    fused = pytile.fuse(lambda x, n: x + n)
    with pytest.warns(RuntimeWarning, match="NumPy scalars"):
        for n in range(64):
            fused.compile(ints(1), n)


def test_outputs_are_new_contiguous_arrays_of_any_shapes(backend):
    x, y = ints(40, 48).T, ints(5)
    same, again, turned, other = got = pytile.fuse(lambda x, y, unused: [x, x, x.T, y + 1])(x, y, ints(2))
    assert type(got) is list and all(each.flags.c_contiguous for each in got)
    assert not np.shares_memory(same, x) and not np.shares_memory(same, again)
    for each, want in zip((same, again, turned, other), (x, x, x.T, y + 1)):
        assert_array_equal(each, want)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (0, 5), (3, 0, 2), (2, 3, 2, 3, 2, 3, 2)])
def test_degenerate_shapes(backend, shape):
    x, fused = np.asarray(ints(*shape)), pytile.fuse(lambda x: (x + 1).T)
    assert_array_equal(fused(x), (x + 1).T, strict=True)
    assert fused.plan(x).tile_size2 == 1


def test_long_chains_and_shared_values_and_nested_fusions(backend):
    @pytile.fuse
    def step(x):
        return T.min(x + x, 3).T

    def chain(x):
        for _ in range(401):
            x = step(x)
        return x

    x = ints(3, 5, low=0, dtype="int32")
    assert_array_equal(pytile.fuse(chain)(x), np.where(x.T, 3, 0))


def recurse(x):
    return recurse(x + 1)


def endless(x):
    while True:
        x = x.T


def in_every_order(x):
    for _ in range(200):
        x = x.transpose(0, 1) + x.permute(1, 2, 3, 4, 5, 6, 0)
    return x


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: sum(x * n for n in range(10**7)), "5,000 operations.*split it"),
        (endless, "5,000 operations"),
        (lambda x: T.max(*[x] * 10**5), "1,000 operands"),
        (lambda x: [x] * 10**5, "1,000 arrays"),
        (recurse, "RecursionError"),
        (in_every_order, "steps for each element.*split it"),
    ],
)
def test_a_fusion_that_is_too_large_is_refused(interpret, function, message):
    with pytest.raises(pytile.CompileError, match=message) as caught:
        pytile.fuse(function)(ints(*[2] * 7))
    assert caught.value.loc.file == __file__


def test_an_array_of_another_call_is_refused(interpret):
    kept = []
    fused = pytile.fuse(lambda x: kept.append(x) or x + kept[0])
    fused(ints(1))
    with pytest.raises(pytile.CompileError, match="kept from another call"):
        fused(ints(3))


def test_torch_tensors(backend, torch):
    x = torch.arange(40 * 72.0).view(40, 72).to(torch.bfloat16)
    assert torch.equal(pytile.fuse(lambda x: x.T * 2)(x), x.T * 2)


@pytest.mark.parametrize("gpu", ["fake", pytest.param("real", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tma", [False, True])
def test_repeated_calls_on_cuda_tensors(request, torch, gpu, tma):
    if gpu == "fake":
        request.getfixturevalue("fake_gpu").pretend_torch_has_cuda(torch)
    else:
        request.getfixturevalue("cuda_torch")

    def put(x, start):
        room = torch.empty(start + x.size, dtype=getattr(torch, x.dtype.name), device="cuda:0")
        return room[start:].view(x.shape).copy_(torch.from_numpy(x))

    fused, usual = pytile.fuse(lambda x, y: (x + y).permute(0, 2, 3, 1), tma=tma), (2, 64, 8, 8)
    calls = [(usual, "float32", 0)] * 2 + [(usual, "float32", 1), (usual, "int32", 0), ((2, 64, 4, 16), "int32", 0)]
    for shape, dtype, start in calls * 2:
        x, y = ints(*shape, dtype=dtype), ints(*shape, dtype=dtype)
        got = fused(put(x, start), put(y, 0))
        assert_array_equal(got.cpu().numpy(), (x + y).transpose(0, 2, 3, 1), strict=True)
    assert_array_equal(fused(put(x, 0), np.int32(2)).cpu().numpy(), (x + 2).transpose(0, 2, 3, 1))


def test_is_still_tests_a_static_argument(interpret):
    fused, x = pytile.fuse(lambda x, flag: -x if flag is True else x + 1), ints(4, 6)
    assert np.array_equal(fused(x, True), -x) and np.array_equal(fused(x, 1), x + 1)


OUTSIDE = np.ones(6, "float32")


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x.sum(), "`sum` cannot be fused"),
        (lambda x: x.reshape(-1), "`reshape` cannot be fused"),
        (lambda x: x[0], "indexing cannot be fused"),
        (lambda x: x @ x.T, "matmul cannot be fused"),
        (lambda x: x if x > 0 else -x, "T.if_then_else"),
        (lambda x: x * ((x > 0) is True), "use =="),
        (lambda x: max(x, 0), "T.max"),
        (lambda x: sum(x), "iterating"),
        (lambda x: np.exp(x), "ufuncs"),
        (lambda x: np.cumsum(x), "cannot be fused"),
        (lambda x: T.reduce_sum(x, x), "fused array"),
        (lambda x: x + OUTSIDE, "pass it as an argument"),
        (lambda x: x + x.T, r"\(4, 6\) and \(6, 4\) do not broadcast"),
        (lambda x: x << 1, "takes integers"),
        (lambda x: x + "1", "must be a scalar"),
        (lambda x: x.astype("complex64"), "not a dtype"),
        (lambda x: x.transpose(0, 2), "no axis 2"),
        (lambda x: x.transpose(), "use permute"),
        (lambda x: x.permute(0, 0), "axes once"),
        (lambda x: (x, 1), "returns arrays"),
        (lambda x: None, "returns arrays"),
    ],
)
def test_what_cannot_be_fused_is_refused_at_its_line(interpret, function, message):
    with pytest.raises(pytile.CompileError, match=message) as caught:
        pytile.fuse(function)(ints(4, 6))
    assert (caught.value.loc.file, caught.value.loc.line) == (__file__, function.__code__.co_firstlineno)


def test_bad_arguments(interpret):
    fused = pytile.fuse(lambda x, y: x + y)
    for args, message in [
        ((ints(2),), "missing"),
        ((1, 2), "needs a NumPy array"),
        ((ints(2), ints(2, dtype="complex64")), "`y` has dtype complex64"),
        ((ints(2), np.complex64(1)), "`y` has dtype complex64"),
        ((ints(2), [ints(2)]), "unpack"),
    ]:
        with pytest.raises(pytile.ArgumentError, match=message):
            fused(*args)
    with pytest.raises(pytile.CompileError, match="unknown architecture"):
        fused.plan(ints(2), ints(2), arch="sm_1")
    with pytest.raises(pytile.CompileError, match="tma must be"):
        pytile.fuse(abs, tma="yes")
    with pytest.raises(pytile.CompileError, match="takes a function"):
        pytile.fuse(True)
    with pytest.raises(pytile.CompileError, match="the limit is 4,096") as caught:
        pytile.fuse(lambda *xs: sum(xs))(*[ints(1)] * 520)
    assert caught.value.loc.file == __file__
