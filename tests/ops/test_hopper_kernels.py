"""The kernels that are meant to be fast on sm_90a compile with nothing that would slow them, and take any size."""

import numpy as np
import pytest
from inspection import fallbacks
from numpy.testing import assert_array_equal
from support import ints, normal

import pytile
import pytile.language as T
from benchmarks import tiles, workloads
from pytile import ops
from pytile.core import dtypes
from pytile.ops import _attention_forms, _attention_hopper, _matmul, _matmul_hopper, _matmul_plans
from pytile.ops._matmul_plain import Form
from pytile.testing import assert_close


@pytest.fixture
def for_hopper(interpret, monkeypatch):
    monkeypatch.setenv("PYTILE_ARCH", "sm_90a")


def assert_clean(kernel, threads=384):
    assert not fallbacks(kernel)
    (used,) = kernel.resources().values()
    assert used[1:] == (0, 0, 0, ())
    assert used.registers == 65536 // threads // 8 * 8  # all there are: with fewer, an increase would wait for ever
    assert all(word in kernel.get_ptx() for word in ("wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg.inc"))


@pytest.mark.parametrize(
    ("dtype", "plan"),
    [
        ("float16", (128, 256, 2)),
        ("int8", (128, 176, 1)),
        ("bfloat16", (256, 176, 2)),
        ("float16", (128, 80, 1)),
    ],
    ids=str,
)
def test_matmul_by_hand(for_hopper, dtype, plan):
    dtype, plan = T.dtype(dtype), _matmul_plans.HopperMatmulConfig(*plan)
    is_widest = plan[:3] == (128, 256, 2)
    form = Form((dtype, dtype), _matmul.RESULTS[dtype], (False, not is_widest), bias=dtype if is_widest else None)
    assert_clean(pytile.compile(_matmul_hopper.program(form, plan)))


@pytest.mark.parametrize(("size", "causal"), [(64, False), (64, True), (128, False), (128, True), (256, True)])
def test_attention_by_hand(for_hopper, size, causal):
    form = _attention_forms.Form(dtypes.float16, size, size, 1, is_bounded=(False, causal))
    plan, _ = _attention_hopper.choose_plan(128, 4096, size, causal, 132)
    kernel = _attention_hopper.attention_kernel(form, plan)
    assert_clean(kernel, 128 * (1 + plan.groups))
    assert "ex2.approx.ftz" in kernel.get_ptx()


def test_plain_matmul(for_hopper):
    assert_clean(pytile.compile(workloads.matmul(4096, 4096, 4096, **tiles.HOPPER_MATMUL)))


@pytest.mark.parametrize("causal", [False, True])
def test_plain_attention(for_hopper, causal):
    assert_clean(pytile.compile(workloads.attention(4, 32, 4096, 128, causal, **tiles.HOPPER_ATTENTION)))


def test_an_accumulator_that_is_read_in_flight_gets_a_warning(for_hopper):
    @T.prim_func
    def main(a: T.Tensor((64, 64), "float16"), c: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(a, tile)
            T.wgmma_gemm(tile, tile, total, clear_accum=True)
            T.copy(total, c)

    (used,) = pytile.compile(main).resources().values()
    assert used.warnings


@pytest.mark.parametrize(
    ("sizes", "dtype", "turned"),
    [
        ((1, 8, 8), "float16", ""),
        ((136, 200, 72), "bfloat16", "a"),
        ((200, 36, 144), "int8", "b"),
        ((65, 20, 48), "float8_e4m3fn", "b"),
        ((70, 12, 36), "float32", "b"),
        ((33, 20, 35), "float16", ""),
    ],
)
def test_matmul_of_odd_sizes(hopper, sizes, dtype, turned):
    m, n, k = sizes
    a, b = ints(m, k, low=-1, high=2), ints(k, n, low=-1, high=2)
    left, right = (x.astype(dtype, order="F" if name in turned else "C") for name, x in (("a", a), ("b", b)))
    assert_array_equal(ops.matmul(left, right, tf32=True).astype("float32"), a @ b)


@pytest.mark.parametrize(
    ("plan", "sizes"),
    [((128, 256, 2), (300, 520, 8)), ((128, 128, 1), (1100, 136, 200)), ((256, 144, 1), (260, 296, 72))],
    ids=str,
)
def test_matmul_with_several_tiles_for_each_block(hopper, monkeypatch, plan, sizes):
    """Results wait for the next tile's steps, of which there may be too few; the second band is short and reversed."""
    monkeypatch.setattr(
        _matmul_plans,
        "choose_schedule",
        lambda *_: _matmul_plans.Schedule(_matmul_plans.HopperMatmulConfig(*plan), 0, 2, 1),
    )
    m, n, k = sizes
    a, b = ints(m, k, low=-1, high=2), ints(n, k, low=-1, high=2)
    more = {"bias": ints(n), "epilogue": abs} if plan[1] == 128 else {}
    got = ops.matmul(a.astype("float16"), b.astype("float16").T, **more)
    assert_array_equal(got, abs(a @ b.T + more["bias"]) if more else a @ b.T)


@pytest.mark.parametrize(("dtype", "slices"), [("float16", 5), ("int8", 2)])
def test_matmul_in_slices_of_k(hopper, monkeypatch, dtype, slices):
    """The last of five slices lies wholly beyond K."""
    plan = _matmul_plans.MatmulConfig(64, 64, 128 // T.dtype(dtype).bytes, 128, 4, is_sliced=True, streams=2)
    monkeypatch.setattr(_matmul_plans, "choose_schedule", lambda *_: None)
    monkeypatch.setattr(_matmul_plans, "choose_plain", lambda *_: (plan, slices))
    a, b = ints(70, 464, low=-1, high=2), ints(72, 464, low=-1, high=2)
    assert_array_equal(ops.matmul(a.astype(dtype), b.astype(dtype).T), a @ b.T)


@pytest.mark.parametrize(
    ("sizes", "straddles", "want"),
    [
        ((4096, 4096, 4096), False, ((128, 256, 1, False), 4, 128, 1)),
        ((4000, 4008, 4040), True, ((128, 256, 2, False), 4, 64, 1)),
        ((512, 11008, 4096), False, ((256, 176, 1, True), 1, 126, 1)),
        ((1024, 1024, 16384), False, ((128, 128, 64, 256, 6, True, 2), 2)),
        ((256, 256, 32768), False, ((64, 64, 128, 128, 6, True, 2), 8)),
    ],
)
def test_the_waves_of_a_matmul_are_nearly_full(sizes, straddles, want):
    m, n, k = sizes
    problem = _matmul_plans.Problem(m, n, 2 * k, dtypes.float16, True, (straddles, straddles))
    by_hand = _matmul_plans.choose_schedule(problem, 132)
    assert (by_hand or _matmul_plans.choose_plain(1, problem, dtypes.float16, 132)) == want


@pytest.mark.parametrize(
    ("length", "keys", "size", "causal", "groups"),
    [
        (1, 1, 8, False, 2),
        (260, 130, 40, True, 2),
        (400, 390, 64, True, 3),
        (270, 200, 24, True, 4),
        (100, 300, 72, False, 2),
        (130, 170, 200, True, 2),
    ],
)
def test_attention_of_odd_sizes(hopper, monkeypatch, length, keys, size, causal, groups):
    """One block takes all the tiles, so that each one's GEMMs overlap the next one's."""
    (plan,) = (plan for plan in _attention_hopper.plans(size) if plan.groups == groups)
    monkeypatch.setattr(_attention_hopper, "choose_plan", lambda *_: (plan, 1))
    q, (k, v) = normal(1, 2, length, size, dtype="float16"), normal(2, 1, 1, keys, size, dtype="float16")
    scores = q.astype("float32") @ k.astype("float32").swapaxes(2, 3) / size**0.5
    weights = np.exp(scores) * (np.tri(length, keys) if causal else 1)
    assert_close(ops.attention(q, k, v, causal), weights @ v / weights.sum(3, keepdims=True), rtol=0, atol=3e-3)
