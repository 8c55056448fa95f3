"""Scans over tuples and over packed sequences: pytile.ops.linear_recurrence, associative_scan and their kin."""

import functools
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ints, normal

import pytile
import pytile.language as T
from pytile import ops
from pytile.ops import _chains, _scan, _scan_columns, _scan_rows


def affine(a1, b1, a2, b2):
    return a1 * a2, a2 * b1 + b2


def signs(*shape, dtype="float32"):
    """Gates that keep a recurrence exact, that never forget, and that make its order matter."""
    return np.where(ints(*shape) < 0, -1, 1).astype(dtype)


def recurrence(a, b, reverse=False, offsets=None):
    """Along axis 1, for gates of 1 and -1."""
    order, h = np.s_[:, :: -1 if reverse else 1], np.empty_like(b)
    for start, end in itertools.pairwise([0, b.shape[1]] if offsets is None else offsets):
        gates = a[:, start:end][order].cumprod(1)
        h[:, start:end][order] = (b[:, start:end][order] * gates).cumsum(1) * gates
    return h


def some_offsets(length):
    return np.array([0, 0, 1, length // 3, length // 3, length // 3 + 2, length - 1, length, length])


@pytest.fixture
def long_look_backs(monkeypatch):
    """Small tiles, which keep their prefixes to themselves. A CPU would never look back further than one link."""
    publish = _chains.publish
    monkeypatch.setattr(_chains, "publish", lambda *at, state: state is _chains._PREFIX or publish(*at, state=state))
    for module in (_scan_rows, _scan_columns):
        monkeypatch.setattr(module, "SHORT_TILE_BYTES", 4096)
    for module, name in (
        (_scan_rows, "_kernel"),
        (_scan_columns, "_stretches_kernel"),
        (_scan_columns, "_strips_kernel"),
    ):
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    monkeypatch.setattr(_scan, "largest_tile", lambda target: 8192)
    monkeypatch.setattr(_scan, "_plan", _scan._plan.__wrapped__)


@pytest.fixture
def compiled_backend(backend):
    """The interpreter takes seconds for each of these kernels, and would see nothing that the emulator does not."""
    if backend == "interpret":
        pytest.skip("the emulator runs it")


@pytest.mark.parametrize(
    "shape, reverse, in_order",
    [
        ((1, 34_001, 1), False, False),
        ((1, 90, 163), True, False),
        ((1, 200, 33), False, True),
    ],
)
def test_tiles_are_joined_in_order(compiled_backend, long_look_backs, shape, reverse, in_order):
    a, b = signs(*shape), ints(*shape)
    assert_array_equal(ops.linear_recurrence(a, b, 1, reverse, deterministic=in_order), recurrence(a, b, reverse))


@pytest.mark.parametrize(
    "shapes, reverse",
    [([(3, 2001, 1), (1, 7001, 1)], False), ([(2, 400, 7)], True), ([(2, 61, 163)], True)],
)
def test_the_backward_kernel_keeps_packed_sequences_apart(compiled_backend, long_look_backs, shapes, reverse):
    for shape in shapes:
        a, dh, h, offsets = signs(*shape), ints(*shape), ints(*shape), some_offsets(shape[1])
        step, firsts, lasts = -1 if reverse else 1, offsets[:-2], offsets[2:] - 1
        firsts, lasts = (lasts, firsts) if reverse else (firsts, lasts)
        db = recurrence(np.roll(a, -step, 1), dh, not reverse, offsets)
        da = db * np.roll(h, step, 1)
        da[:, firsts], a[:, firsts], h[:, lasts] = 0, np.nan, np.nan
        assert_array_equal(
            _scan.linear_recurrence_backward(dh, a, h, _scan.Along(1, reverse, False, offsets)), [db, da]
        )


@pytest.mark.parametrize("shape, reverse", [((90, 7), True), ((2, 9000), False), ((2, 9, 5), False)])
def test_a_sequence_restarts_exactly_past_inf_and_nan(compiled_backend, shape, reverse):
    x, offsets, order = ints(*shape), some_offsets(shape[1]).astype("int32"), np.s_[:, :: -1 if reverse else 1]
    x[0, offsets[3:6] - 1], x[1, offsets[3:6]] = np.nan, np.inf
    parts = [part[order].cumsum(1)[order] for part in np.split(x, offsets[1:-1], 1)]
    assert_array_equal(ops.cumsum(x, 1, reverse, offsets=offsets), np.concatenate(parts, 1))


@pytest.mark.parametrize(
    "offsets, problem",
    [
        (np.array([1, 5]), "from 0 to 5"),
        (np.array([0, 6]), "from 0 to 5"),
        (np.array([0, 4, 2, 5], "uint8"), "2 follows 4"),
        (np.array([0.0, 5.0]), "integers"),
        (np.array([[0, 5]]), "vector"),
        (np.zeros(0, int), "vector"),
        ([0, 5], "array"),
    ],
)
def test_bad_offsets_on_the_host_are_refused(offsets, problem):
    with pytest.raises(pytile.ArgumentError, match=f"`offsets`.*{problem}"):
        ops.cummax(ints(5), 0, offsets=offsets)


def test_unchecked_offsets_only_mark_starts(compiled_backend, monkeypatch):
    """Those on a GPU are not checked. The emulator faults at any access outside a tensor."""
    monkeypatch.setattr(_scan, "_checked_offsets", lambda value, length: _scan.dense(value, "offsets"))
    x, offsets = np.ones((2, 9, 5), "float32"), np.array([2**31 - 1, 6, -1, 2, 10, -(2**31)], "int32")
    assert ops.cumsum(x, 1, offsets=offsets)[1, :, 4].tolist() == [1, 2, 1, 2, 3, 4, 1, 2, 3]


def test_gates_whose_product_overflows_leave_a_state_of_zero(compiled_backend):
    a, b = np.full(500, 1e9, "float32"), np.zeros(500, "float32")
    a[0], a[250], b[-2] = np.nan, 0, 1
    assert_array_equal(ops.linear_recurrence(a, b, 0), [0] * 498 + [1, 1e9])


def out_of_range(length):
    """Gates and terms, and their states. These are powers of two, so the loop in float64 is exact where it matters."""
    a, b, half, inf = np.ones((12, length)), np.zeros((12, length)), length // 2, np.inf
    a[0], b[0, 3] = -0.25, inf  # the gates' product underflows
    a[1, 1:11], a[1, 11:21], b[1, 0] = 2.0**-22, 2.0**22, 2.0**110
    a[2, half - 5 : half + 5], b[2, 0] = 2.0**22, 2.0**-110  # it overflows
    a[3, half:], b[3, 0], b[3, half] = 2.0**20, 2, -1  # and so do the later terms, with the other sign
    a[4, half:], b[4, 0], b[4, half] = 2.0**20, inf, -1
    a[5, half + 1], a[5, -9:], b[5, 0], b[5, half] = inf, -(2.0**-100), 2, -1
    a[6, half], b[6, 1] = 0, inf  # the loop's own NaN
    b[7, 1], b[7, half] = inf, -inf
    a[8, 2:8], a[8, -30:], b[8, 0] = 2.0**100, 2.0**-20, 1  # a state that comes back
    a[9, half], a[9, half + 1], b[9, 0] = 2.0**-140, 2.0**127, 2.0**30  # a subnormal gate
    a[10, half], b[10, 0] = np.nan, 1
    a[11, 0], a[11, half], b[11, 0], b[11, -2] = np.nan, 0, 1, 1
    with np.errstate(all="ignore"):
        h = b.copy()
        for t in range(1, length):
            h[:, t] += a[:, t] * h[:, t - 1]
        return [each.astype("float32") for each in (a, b, h)]


@pytest.mark.parametrize("length, is_packed", [(2100, True), (700, False), (40, False)])
def test_a_state_is_out_of_range_only_where_its_exact_value_is(compiled_backend, long_look_backs, length, is_packed):
    a, b, h = out_of_range(length)
    if is_packed:
        got = ops.linear_recurrence(a.ravel(), b.ravel(), 0, offsets=np.arange(13) * length).reshape(h.shape)
    else:
        a, b, h = (np.tile(each, (1 if length > 40 else 30, 1)) for each in (a, b, h))
        got = ops.linear_recurrence(a.T, b.T, 0).T
    assert_array_equal(got, h)


def test_so_is_its_gradient(compiled_backend, long_look_backs):
    a, dh, db = (each[:, ::-1] for each in out_of_range(300))
    got, _ = _scan.linear_recurrence_backward(dh, np.roll(a, 1, 1), np.ones_like(a), _scan.Along(1, False))
    assert_array_equal(got, db)


def test_a_recurrence_promotes_its_operands(interpret):
    a, b = ints(2, 30, dtype="int8") > -2, ints(2, 30, dtype="int32")
    want = [list(itertools.accumulate(zip(*row), lambda h, new: (0, new[0] * h[1] + new[1]))) for row in zip(a, b)]
    assert_array_equal(ops.linear_recurrence(a, b, 1), np.array(want)[..., 1].astype("int32"), strict=True)
    assert ops.linear_recurrence(ints(0), ints(0, dtype="float16"), 0).dtype == "float32"
    for name, *operands in ("a", ints(3), ints(4)), ("a", a, a), ("b", a, 1.0):
        with pytest.raises(pytile.ArgumentError, match=f"`{name}`"):
            ops.linear_recurrence(*operands, 0)


def test_a_function_of_mixed_dtypes_needs_no_identity(compiled_backend, long_look_backs):
    def first_peak(x1, at1, seen1, x2, at2, seen2):
        return T.max(x1, x2), T.where(x2 > x1, at2, at1), seen1 | seen2

    x = (np.arange(3000) // 7 - 500 + ints(3000)).astype("float16")
    peaks, places, seen = ops.associative_scan((x, np.arange(3000) << 33, x == -200), 0, first_peak)
    assert_array_equal(peaks, np.maximum.accumulate(x), strict=True)
    assert_array_equal(places >> 33, np.searchsorted(peaks, peaks))
    assert_array_equal(seen, np.maximum.accumulate(x == -200), strict=True)


def test_a_function_means_what_it_would_now(interpret):
    def scan():
        return ops.associative_scan(np.full(3, 2), 0, combine).tolist()

    def combine(a, b):
        return a + b + extra

    extra = 0
    assert scan() == [2, 4, 6]
    extra = 10
    assert scan() == [2, 14, 26]
    planned = _scan._plan.cache_info().misses
    for _ in range(2):
        assert ops.associative_scan(np.arange(3), 0, lambda a, b: a, True).tolist() == [2, 2, 2]
    assert _scan._plan.cache_info().misses == planned + 1


def test_bad_inputs_and_functions_are_named():
    x = ints(4)
    for error, text, inputs, combine in [
        (pytile.ArgumentError, "`inputs`", (), max),
        (pytile.ArgumentError, r"`inputs\[1\]`.*shape", (x, ints(5)), affine),
        (pytile.ArgumentError, "`combine`", x, "add"),
        (pytile.CompileError, "`combine` gets 2 scalars", x, affine),
        (pytile.CompileError, "`combine` must return 2", (x, x), lambda a, b, c, d: a),
    ]:
        with pytest.raises(error, match=text):
            ops.associative_scan(inputs, 0, combine)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_is_out_of_range_only_where_its_result_is(compiled_backend, dtype):
    info, x = np.finfo(dtype), np.ones((5, 200), dtype)
    x[0] = 1 + normal(200) / 8
    x[1, 0], x[1, 1:] = 0, -info.max
    x[2, [3, 100, 101]] = info.smallest_subnormal, info.max, 2**20
    x[3, [7, 90, 150]] = -np.inf, -2, 0
    x[4, [5, 6, 199]] = info.tiny, 0.25, info.tiny
    with np.errstate(invalid="ignore", under="ignore"):
        assert_allclose(ops.cumprod(x, 1), x.cumprod(1), rtol=50 * info.eps)


def test_integers_are_multiplied_in_64_bits(interpret):
    x = np.full(30, -3, "int8")
    assert_array_equal(ops.cumprod(x, 0), x.cumprod(), strict=True)


def test_logcumsumexp_is_stable(compiled_backend):
    x = normal(4, 200) * np.float32([[1], [1000], [1], [1]])
    x[0, :50], x[2, [20, 90]], x[2, 150], x[3] = -np.inf, np.inf, np.nan, -25
    x[3, 0] = 0
    with np.errstate(invalid="ignore"):
        assert_allclose(ops.logcumsumexp(x, 1), np.logaddexp.accumulate(x.astype("float64"), 1), rtol=2e-5)
    with pytest.raises(pytile.ArgumentError, match="`x` must hold floats"):
        ops.logcumsumexp(np.arange(3), 0)


@pytest.mark.gpu
@pytest.mark.parametrize("reverse, is_packed", [(False, False), (True, True)])
def test_blocks_that_wait_for_one_another_keep_order(cuda_torch, reverse, is_packed):
    for shape in [(1, 9_000_001, 1), (1, 1_000_001, 3), (2, 50_001, 97), (1, 35_001, 259)]:
        a, b, offsets = signs(*shape), ints(*shape), some_offsets(shape[1]) if is_packed else None
        placed = [each if each is None else cuda_torch.tensor(each, device="cuda") for each in (a, b, offsets)]
        got = ops.linear_recurrence(*placed[:2], 1, reverse, offsets=placed[2])
        assert_array_equal(got.cpu(), recurrence(a, b, reverse, offsets), str(shape))


def test_a_stretch_holds_its_rows_whatever_the_operands(monkeypatch):
    monkeypatch.setattr(_scan_columns, "_stretches_kernel", lambda scan, capacity, *rest: capacity - scan.vector)
    monkeypatch.setattr(_scan_columns, "_plan_strips", lambda *given: None)
    for count, dtype in itertools.product((1, 2, 3, 9), (T.int8, T.float32, T.float64)):
        scan = _chains.Scan(_scan.RECURRENCE, (dtype,) * count, (dtype,) * count, False, False)
        for length, inner in itertools.product((1, 2, 3, 500), range(2, 3000)):
            if plan := _scan_columns.plan_columns(scan, _scan.Lines(2, length, inner), 8 << 10):
                room, _, _, _, slices, runs, run = plan
                assert 0 < slices * min(runs * run, length) * inner <= room, (count, dtype, length, inner)
