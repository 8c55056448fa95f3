"""What the tuner and the profiler take for a right kernel, under their defaults."""

import numpy as np
import pytest
from support import ints, normal

import pytile
import pytile.language as T
from pytile.testing import _compare

DTYPES = ["bool", "int8", "uint8", "int32", "uint64", "float8_e4m3fn", "float16", "bfloat16", "float32", "float64"]
N = 1030


@pytile.kernel
def copied(x, stop=N):
    y = T.empty(x.shape, x.dtype)
    with T.Kernel(1):
        T.copy(x[:stop], y[:stop])
    return y


@pytile.kernel
def copy_to(x, y, stop=N):
    with T.Kernel(1):
        T.copy(x[:stop], y[:stop])


@pytile.kernel
def total(x, stop=N):
    y = T.empty((1,), x.dtype)
    with T.Kernel(1, threads=1):
        y[0] = 0
        for i in range(stop):
            y[0] += x[i]
    return y


def tune(function, key, values, **options):
    return pytile.autotune([{key: value} for value in values], warmup=0, rep=1, progress=False, **options)(function)


def skipped(kernel):
    return [bool(trial.reason) for trial in kernel.trials]


def check(function, reference, *args, **statics):
    function.compile(*args, **statics).get_profiler().assert_allclose(reference, args)


def check_array(got, want):
    """The verdict on a kernel that gives these values."""
    check(copied, lambda x: want, got, stop=len(got))


@pytest.mark.parametrize("backend", ["interpret", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_unwritten_element_fails_whatever_it_should_hold(backend, dtype):
    for byte in (0, 1) if dtype == "bool" else (0, 0xFF, 0x7B):
        x = np.full(N * np.dtype(dtype).itemsize, byte, "uint8").view(dtype)
        check(copied, lambda x: x, x)
        check(copy_to, lambda x: x, x, x.copy())
        with pytest.raises(AssertionError, match="the result: 1 of 1030 elements are never written"):
            check(copied, lambda x: x, x, stop=N - 1)
        with pytest.raises(AssertionError, match="`y`: 1 of 1030 elements are never written"):
            check(copy_to, lambda x: x, x, x.copy(), stop=N - 1)


@pytest.mark.parametrize("reference", [None, lambda x: x], ids=["alone", "with a reference"])
def test_the_tuner_skips_what_leaves_gaps(backend, reference):
    x, y = np.full(N, -1, "int32"), np.full(2 * N, -1, "int32")[::2]
    for function, args in (copied, [x]), (copy_to, [x, y]):
        kernel = tune(function, "stop", [0, 1024, N], ref_prog=reference).compile(*args)
        assert skipped(kernel) == [True, True, False] and "1024:1030" in kernel.trials[1].reason
    assert (y == -1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bool", "int32", "float16", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("reference", [None, lambda x: x], ids=["alone", "with a reference"])
def test_gaps_in_gpu_tensors(cuda_torch, dtype, reference):
    x = cuda_torch.ones(2 * N, device="cuda").to(getattr(cuda_torch, dtype))
    for function, args in (copied, [x[:N]]), (copy_to, [x[:N], x[N:]]), (copy_to, [x[:N], x.clone()[::2]]):
        assert skipped(tune(function, "stop", [N, 1024], ref_prog=reference).compile(*args)) == [False, True]


def test_torch_compares_as_numpy_does(interpret, torch, monkeypatch):
    for module in _compare, pytile.profiler._outputs:
        monkeypatch.setattr(module, "on_gpu", lambda value: isinstance(value, torch.Tensor))
    x = torch.randn(N, generator=torch.Generator().manual_seed(0)).bfloat16()
    check(copied, lambda x: x + 0.01, x)
    with pytest.raises(AssertionError, match="axis 0: 7 of 1030"):
        check(copied, lambda x: x + (torch.arange(N) == 7), x)
    with pytest.raises(AssertionError, match="6 of 1030 elements are never written"):
        check(copied, lambda x: x, x, stop=1024)


def test_no_allowance_excuses_a_gap(interpret):
    with pytest.raises(AssertionError, match="never written"):
        copied.compile(ints(N), N - 1).get_profiler().assert_allclose(lambda x: x, max_mismatched_ratio=1)


def test_an_argument_may_keep_what_the_reference_keeps(interpret):
    def in_place(x, y):
        y[:1000] = x[:1000]

    x, y = ints(N), ints(N, low=10, high=20)
    for reference in in_place, lambda x, y: np.concatenate([x[:1000], y[1000:]]):
        assert skipped(tune(copy_to, "stop", [999, 1000, 1001], ref_prog=reference).compile(x, y)) == [
            True,
            False,
            True,
        ]
        profiler = copy_to.compile(x, y, 1000).get_profiler()
        profiler.manual_assert_close(reference, [x, y], lambda got, want: np.testing.assert_equal(got, want))


def test_an_output_that_is_also_the_input_is_not_poisoned(interpret):
    x = ints(N)
    check(copy_to, lambda x: x, x, x)


def test_an_argument_that_the_reference_writes_besides_its_result_is_compared(interpret):
    @pytile.kernel
    def both(x, y):
        z = T.empty(x.shape, x.dtype)
        with T.Kernel(1):
            T.copy(x, y)
            T.copy(x, z)
        return z

    check(both, lambda x, y: x, ints(9), ints(9))
    with pytest.raises(AssertionError, match="`y`: 9 of 9"):
        check(both, lambda x, y: (np.add(x, 1, out=y), x)[1], ints(9), ints(9))


def test_a_check_by_hand_sees_both_poisons_and_may_pass_them_over(interpret):
    def blind_to_nan(got, want):
        assert not (abs(got[0] - want[0]) > 1).any()

    profiler, x = copied.compile(ints(N), 1000).get_profiler(), np.zeros(N, "float32")
    with pytest.raises(AssertionError):
        profiler.manual_assert_close(lambda x: x, [x], blind_to_nan)
    profiler.manual_assert_close(lambda x: x, [x], lambda got, want: blind_to_nan([got[0][:1000]], [want[0][:1000]]))
    profiler.assert_consistent(2)


@pytest.mark.parametrize("reference", [None, lambda x: x.max(keepdims=True)], ids=["alone", "with a reference"])
def test_a_result_that_depends_on_what_its_memory_held(timed_gpu, reference):
    @pytile.kernel
    def greatest(x, clears):
        y = T.empty((1,), x.dtype)
        with T.Kernel(1):
            if clears:
                T.clear(y)
            for i in T.Parallel(len(x)):
                T.atomic_max(y[0], x[i])
        return y

    kernel = tune(greatest, "clears", [False, True], ref_prog=reference).compile(ints(9, dtype="int32", low=1))
    assert skipped(kernel) == [True, False]


@pytest.mark.parametrize("scale", [1e-12, 1e-5, 1, 1e9])
def test_errors_are_judged_against_the_size_of_the_values(interpret, scale):
    want = normal(N) * np.float32(scale)
    check_array(want + normal(N) * np.float32(scale / 1000), want)
    for wrong in want * np.float32(1.03), np.where(np.arange(N) == abs(want).argmax(), 0, want):
        with pytest.raises(AssertionError, match="differ"):
            check_array(wrong, want)


def test_a_given_atol_spares_a_few_roundings_of_large_sums_unless_the_ratio_is_given_too(interpret):
    want = normal(N) * 100
    want[:3] = 0
    profiler = copied.compile(want).get_profiler()
    profiler.assert_allclose(lambda x: want, [np.where(want, want, 0.2)], atol=0.01)
    for error, options in (0.2, {"max_mismatched_ratio": 0}), (0.2, {"rtol": 0}), (5, {}):
        with pytest.raises(AssertionError, match="3 of 1030"):
            profiler.assert_allclose(lambda x: want, [np.where(want, want, error)], atol=0.01, **options)


def test_neither_large_rows_nor_outliers_nor_masks_hide_an_error(interpret):
    rows = normal(64, 64) * np.float32(10) ** np.linspace(-6, 6, 64, dtype="float32")[:, None]
    outliers = np.where(np.arange(64) % 16 == 0, 1e6, 1e-4).astype("float32") * normal(64, 64)
    masked = np.where(np.tri(64, k=-40, dtype=bool) | (np.arange(64) == 3), normal(64, 64), np.float32(-1e30))
    for want in rows, rows.T.copy(), outliers, masked:
        wrong = want.copy()
        wrong[:4, 3] *= 3
        with pytest.raises(AssertionError, match="differ"):
            check_array(wrong, want)
    check_array(rows + normal(64, 64) * rows.std(1, keepdims=True) / 2000, rows)


def test_integers_are_exact_but_for_a_few_ties_of_a_quantisation(interpret):
    @pytile.kernel
    def quantised(x, dtype):
        y = T.empty(x.shape, dtype)
        with T.Kernel(1):
            T.copy(x, y)
        return y

    x, one = np.full(N, 100, "float32"), np.arange(N) == 5
    check(quantised, lambda x: (x + one).astype("int8"), x, dtype="int8")
    for dtype, error in ("int32", one), ("int8", 2 * one), ("int8", 1):
        with pytest.raises(AssertionError, match="differ"):
            check(quantised, lambda x: (x + error).astype(dtype), x, dtype=dtype)  # noqa: B023


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_right_attention_passes_in_every_format_and_a_wrong_mask_does_not(interpret, dtype):
    @pytile.kernel
    def attention(q, k, v, reach):
        n, d = q.shape
        out = T.empty((n, d), "float16" if q.dtype.bits == 8 else q.dtype)
        with T.Kernel(1):
            queries, keys, values = (T.alloc_shared((n, d), q.dtype) for _ in "qkv")
            scores, weights = T.alloc_fragment((n, n), "float32"), T.alloc_shared((n, n), q.dtype)
            sums, result = T.alloc_fragment((n,), "float32"), T.alloc_fragment((n, d), "float32")
            for source, tile in (q, queries), (k, keys), (v, values):
                T.copy(source, tile)
            T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(n, n):
                scores[i, j] = T.exp(scores[i, j] / d**0.5) if j <= i + reach else 0
            T.reduce_sum(scores, sums)
            T.copy(scores, weights)
            T.gemm(weights, values, result, clear_accum=True)
            for i, j in T.Parallel(n, d):
                out[i, j] = result[i, j] / sums[i]
        return out

    def reference(q, k, v):
        weights = np.tril(np.exp(q.astype(float) @ k.astype(float).T / 32**0.5))
        return weights @ v.astype(float) / weights.sum(1, keepdims=True)

    args = [normal(128, 32, dtype=dtype) for _ in "qkv"]
    assert skipped(tune(attention, "reach", [0, 1], ref_prog=reference).compile(*args)) == [False, True]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_rounded_gemm_and_a_rounded_softmax_pass(interpret, dtype):
    gemm, weights = normal(64, 256) @ normal(256, 64), np.exp(normal(16, 2048) * 3)
    for want in gemm, weights / weights.sum(1, keepdims=True):
        check_array((want * np.float32(1.001)).astype(dtype), want)


# Without a reference


def test_configurations_that_disagree_are_not_put_to_a_vote(interpret):
    x = np.full(N, 1e-7, "float32")
    with pytest.raises(pytile.CompileError, match=r"total disagree.*ref_prog.*stop=900 and stop=1030 differ") as caught:
        tune(total, "stop", [900, 900, N])(x)
    assert caught.value.loc.file == __file__
    assert skipped(tune(total, "stop", [900, N], skip_check=True).compile(x)) == [False, False]


def test_gaps_that_every_configuration_leaves_are_meant(interpret, caplog):
    assert skipped(tune(copied, "stop", [999, 1000, 1000]).compile(ints(N))) == [True, False, False]
    assert "30 of 1030 elements are never written; no configuration does" in caplog.text
    assert skipped(tune(copy_to, "stop", [1000, 1000]).compile(ints(N), ints(N))) == [False, False]
    with pytest.raises(pytile.CompileError, match="disagree"):  # either may be wrong about what `y` is to keep
        tune(copy_to, "stop", [999, 1000])(ints(N), ints(N))


def test_atomics_may_change_the_order_and_the_rounding(interpret):
    @pytile.kernel
    def compact(x, count, mass, step):
        kept = T.empty(x.shape, "int32")
        with T.Kernel(1, threads=1):
            for at in range(len(x)):
                i = at * step % len(x)
                if x[i] > 0:
                    kept[T.atomic_add(count[0], 1, return_prev=True)] = i
                    T.atomic_add(mass[0], x[i])
        return kept

    args = normal(50), np.zeros(1, "int32"), np.zeros(1, "float32")
    assert skipped(tune(compact, "step", [1, 7]).compile(*args)) == [False, False]
    with pytest.raises(pytile.CompileError, match="disagree"):
        tune(compact, "step", [1, 10]).compile(np.ones(50, "float32"), *args[1:])


@pytile.kernel
def sum_of_blocks(x, y, block=8):
    with T.Kernel(x.shape[0] // block) as at:
        for i in T.Parallel(block):
            T.atomic_add(y[0], x[at * block + i])


def test_a_float32_sum_that_drops_a_small_tail_does_not_win(interpret):
    def passing(reference):
        tuned = pytile.autotune([{"block": 1024}, {"block": 103}], ref_prog=reference, progress=False)(sum_of_blocks)
        trials = tuned.compile(np.ones(1030, "float32"), np.zeros(1, "float32")).trials
        return [trial.config["block"] for trial in trials if not trial.reason]

    assert passing(lambda x, y: x.sum(keepdims=True)) == [103]
    assert passing(lambda x, y: x.sum(keepdims=True) - 3) == [1024, 103]  # the reference may be the one that is off
    for reference in None, lambda x, y: x.sum(keepdims=True) * 2:
        with pytest.raises(pytile.CompileError, match="a larger atol"):
            passing(reference)


def test_a_second_comparison_clears_small_errors_at_once_and_no_large_one():
    sizes = np.geomspace(1, 0.01, 64)[:, None]
    want = normal(64, 64) * sizes
    got, expected = want + 0.004 * sizes, _compare.Expected(want)
    tolerance = _compare.Tolerance(0.001, 0, of_typical=0.01)
    assert expected.typical.least == 0 and not expected.difference(got, tolerance)
    assert 0 < expected.typical.least == expected.typical[np.arange(want.size)].min()
    got[63, np.argmin(abs(want[63]))] += 0.0005
    assert "1 of 4096" in expected.difference(got, tolerance)
