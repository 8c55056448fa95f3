"""pytile.ops.matmul with batches, scales, a bias and an epilogue; and grouped_matmul. Gradients are against float64."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ints, normal

import pytile
import pytile.language as T
from pytile import ops
from pytile.ops import _matmul_plain

FP8 = "float8_e4m3fn"
SHAPES = [
    ((2, 3, 40, 24), (24, 16)),
    ((3, 40, 24), (3, 24, 16)),
    ((40, 24), (2, 1, 24, 16)),
    ((2, 1, 5, 24), (3, 24, 16)),
    ((24,), (3, 24, 16)),
    ((3, 40, 24), (24,)),
    ((24,), (24,)),
    ((0, 5, 24), (1, 24, 16)),
    ((2, 5, 0), (2, 0, 16)),
]


def turned(x):
    """The same values, stored as their transpose."""
    return np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2) if x.ndim > 1 else x


@pytest.mark.parametrize("turns", [False, True])
def test_batches_broadcast_as_in_torch(interpret, turns):
    for shapes in SHAPES:
        a, b = (ints(*shape) for shape in shapes)
        got = ops.matmul(*(map(turned, (a, b)) if turns else (a, b)))
        assert got.shape == (a @ b).shape
        assert_array_equal(got, a @ b)


@pytest.mark.parametrize("shapes", [((3, 70, 72), (3, 72, 136)), ((1, 9, 2048), (2048, 72))], ids=["batch", "few rows"])
def test_a_bias_and_an_epilogue_come_before_rounding(backend, shapes):
    (a, b), bias = (ints(*shape, dtype="bfloat16") for shape in shapes), ints(shapes[1][-1], high=999)
    got = ops.matmul(a, turned(b), bias=bias, epilogue=lambda x: T.max(x, 0) * 3)
    assert_array_equal(got, (np.maximum(a.astype("float32") @ b.astype("float32") + bias, 0) * 3).astype("bfloat16"))


LIMIT = 0


def test_an_epilogue_is_compiled_once_for_what_it_reads(interpret, monkeypatch):
    def clipped(low):
        return ops.matmul(a, a, epilogue=lambda x: T.clamp(x, low, LIMIT))

    a, kernels = ints(4, 4), _matmul_plain._guarded(_matmul_plain.program)._by_statics
    before = len(kernels)
    for low, high in (-3, 0), (-3, 0), (-5, 0), (-5, 2):
        monkeypatch.setitem(globals(), "LIMIT", high)
        assert_array_equal(clipped(low), np.clip(a @ a, low, high))
    assert len(kernels) == before + 2


def spread(scales, shape):
    for axis, extent in enumerate(shape):
        if scales.ndim == 2 and scales.shape[axis] not in (1, extent):
            scales = scales.repeat(128, axis).take(range(extent), axis)
    return scales


@pytest.mark.parametrize(
    "dtypes, of_a, of_b",
    [((FP8, "float8_e5m2"), (), (1, 136)), ((FP8, FP8), (130, 5), (5, 2)), (("int8", "int8"), (2, 5), (5, 136))],
    ids=str,
)
def test_scales(backend, dtypes, of_a, of_b):
    a, b = ints(130, 528), ints(528, 136)
    scale_a, scale_b = (turned(np.asarray(2 ** ints(*shape, low=-1, high=2))) for shape in (of_a, of_b))
    got = ops.matmul(a.astype(dtypes[0]), turned(b.astype(dtypes[1])), scale_a=scale_a, scale_b=scale_b)
    assert got.dtype == "float32"
    assert_array_equal(got, (a * spread(scale_a, a.shape)) @ (b * spread(scale_b, b.shape)))


def test_a_tile_with_two_blocks_of_scales(hopper, monkeypatch):
    plan, a, b = _matmul_plain.MatmulConfig(128, 256, 128, 256, 4), ints(70, 272), ints(264, 272).T
    monkeypatch.setattr("pytile.ops._matmul_plans.choose_plain", lambda *_: (plan, 1))
    of_a, of_b = ints(70, 3), ints(3, 3)
    got = ops.matmul(a.astype(FP8), b.astype(FP8), scale_a=of_a, scale_b=of_b)
    assert_array_equal(got, (a * spread(of_a, a.shape)) @ (b * spread(of_b, b.shape)))


def test_block_scales_are_prepared_beside_a_gemm_of_a_persistent_block():
    scalings = _matmul_plain.Scaling(1, True), _matmul_plain.Scaling(128, True)
    form = _matmul_plain.Form((T.dtype(FP8),) * 2, T.bfloat16, (False, True), scalings)
    program = _matmul_plain.program(form, _matmul_plain.MatmulConfig(128, 256, 128, 256, 4))
    assert {"overlap", "persistent"} <= {remark.id for remark in pytile.compile(program, arch="sm_90a").remarks}


def test_results_of_other_dtypes(interpret):
    a, b = ints(2, 5, 8, dtype="int8"), ints(8, 3, dtype="int8")
    assert_array_equal(ops.matmul(a, b, bias=np.int32([2**30, 0, 1])), a.astype(int) @ b + [2**30, 0, 1])
    rows = ints(2, 5, 1)
    got = ops.matmul(a, b, scale_a=rows, out_dtype="float16")
    assert got.dtype == "float16"
    assert_array_equal(got, a * rows @ b)


@pytest.mark.parametrize("dtype, result", [("int8", "float16"), ("bfloat16", "float32"), (FP8, "bfloat16")])
def test_two_matrices_with_another_result(hopper, dtype, result):
    a, b = ints(70, 32), ints(32, 80)
    assert_array_equal(ops.matmul(a.astype(dtype), turned(b.astype(dtype)), out_dtype=result), (a @ b).astype(result))


OFFSETS = np.array([3, 3, 140, 150, 278], "int32")


def test_groups_of_rows(backend):
    a, b = ints(290, 72, dtype="float16"), ints(4, 72, 136, dtype="float16")
    a[:3] = a[278:] = np.nan  # rows of no group give 0
    want = np.zeros((290, 136), "float16")
    for group, rows in enumerate(map(slice, OFFSETS, OFFSETS[1:])):
        want[rows] = a[rows].astype("float32") @ b[group]
    assert_array_equal(ops.grouped_matmul(a, turned(b), OFFSETS), want)


def test_groups_of_k(backend):
    a, b = ints(72, 290, dtype="float16"), ints(290, 136, dtype="float16")
    a[:, 278:] = b[278:] = np.inf
    want = [a[:, part].astype("float32") @ b[part] for part in map(slice, OFFSETS, OFFSETS[1:])]
    assert_array_equal(ops.grouped_matmul(turned(a), b, OFFSETS), np.stack(want))


def test_bad_offsets_touch_nothing_outside(backend):
    a, b = ints(290, 72, dtype="float16"), ints(4, 72, 136, dtype="float16")
    got = ops.grouped_matmul(a, turned(b), np.array([-(2**63), 100, 7, 2**63 - 1, -5]))
    assert_array_equal(got[:100], a[:100].astype("float32") @ b[0])


def test_bad_arguments_are_named(interpret):
    x, eight, offsets = normal(4, 4), ints(4, 4, dtype=FP8), np.int32([0, 2, 4])
    for name, call in [
        ("a", lambda: ops.matmul(x[0, 0, ...], x)),
        ("b", lambda: ops.matmul(normal(2, 4, 4), normal(3, 4, 4))),
        ("b", lambda: ops.matmul(eight, x)),
        ("b", lambda: ops.matmul(eight, eight[None], scale_a=x[:, :1])),
        ("bias", lambda: ops.matmul(x, x, bias=x)),
        ("bias", lambda: ops.matmul(*[x.astype("int8")] * 2, bias=x[0])),
        ("scale_a", lambda: ops.matmul(eight, eight, scale_a=x[0])),
        ("scale_b", lambda: ops.matmul(eight, eight, scale_b=x[:1].astype("float16"))),
        ("out_dtype", lambda: ops.matmul(x, x, out_dtype="int32")),
        ("epilogue", lambda: ops.matmul(x, x, epilogue="relu")),
        ("a", lambda: ops.grouped_matmul(x[None], x, offsets)),
        ("b", lambda: ops.grouped_matmul(x, x[:3], offsets)),
        ("offsets", lambda: ops.grouped_matmul(x, x[None], offsets)),
        ("offsets", lambda: ops.grouped_matmul(x, x, x[0])),
    ]:
        with pytest.raises(pytile.ArgumentError, match=f"`{name}`"):
            call()


@pytest.fixture
def check(interpret, torch):
    def check(ours, theirs, *shapes):
        inputs = [torch.tensor(normal(*shape), requires_grad=True) for shape in shapes]
        exact = [each.detach().double().requires_grad_() for each in inputs]
        got, want = ours(*inputs), theirs(*exact)
        seed = torch.tensor(normal(*got.shape))
        gradients = torch.autograd.grad(got, inputs, seed), torch.autograd.grad(want, exact, seed.double())
        for a, b in [(got, want), *zip(*gradients)]:
            scale = b.abs().max().item() if b.numel() else 0
            torch.testing.assert_close(a.double(), b, rtol=0, atol=2e-5 * max(scale, 1))

    return check


def test_gradients_of_batches_a_bias_and_an_epilogue(check, torch):
    for shapes in SHAPES:
        check(ops.matmul, torch.matmul, *shapes)
    check(
        lambda x, w, bias: ops.matmul(x, w.T, bias=bias, epilogue=lambda y: y * T.tanh(y)),
        lambda x, w, bias: (y := x @ w.T + bias) * y.tanh(),
        *((2, 5, 8), (6, 8), (6,)),
    )


@pytest.mark.parametrize("of_a, of_b", [((), (1, 6)), ((2, 65, 2), (2, 1)), ((2, 2), (1,))])
def test_gradients_of_scales(check, of_a, of_b):
    def scaled(x, scales):
        flat, scales = x.flatten(0, -2), scales.reshape(-1, scales.shape[-1] if scales.dim() else 1)
        at = [[i // (1 if count == n else 128) % count for i in range(n)] for n, count in zip(flat.shape, scales.shape)]
        return (flat * scales[at[0]][:, at[1]]).view(x.shape)

    check(
        lambda a, b, sa, sb: ops.matmul(a, b, scale_a=sa, scale_b=sb),
        lambda a, b, sa, sb: scaled(a, sa) @ scaled(b, sb),
        *((2, 65, 140), (140, 6), of_a, of_b),
    )


def test_gradients_of_groups(check, torch):
    offsets = torch.tensor([1, 4, 4, 9])
    parts = list(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))

    def by_rows(a, b):
        return torch.nn.functional.pad(torch.cat([a[rows] @ each for rows, each in zip(parts, b)]), (0, 0, 1, 2))

    check(lambda a, b: ops.grouped_matmul(a, b, offsets), by_rows, (11, 5), (3, 5, 6))
    check(lambda a, b: ops.grouped_matmul(a, b.mT, offsets), lambda a, b: by_rows(a, b.mT), (11, 5), (3, 6, 5))
    check(
        lambda a, b: ops.grouped_matmul(a, b, offsets),
        lambda a, b: torch.stack([a[:, part] @ b[part] for part in parts]),
        *((5, 11), (11, 6)),
    )


def test_autocast_and_torch_compile(interpret, torch):
    def layer(x, w, bias):
        with torch.autocast("cpu", torch.bfloat16):
            y = ops.matmul(x, w.T, bias=bias)
            return ops.grouped_matmul(y.flatten(0, 1), w.expand(2, -1, -1), offsets)

    offsets = torch.tensor([0, 4, 6])
    inputs = [torch.tensor(ints(*shape, low=-1, high=2), requires_grad=True) for shape in [(2, 3, 4), (5, 4), (5,)]]
    x, w, bias = inputs
    want = (x @ w.T + bias).flatten(0, 1) @ w
    wanted = torch.autograd.grad(want.sum(), inputs)
    for function in layer, torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"):
        got = function(*inputs)
        assert got.dtype == torch.bfloat16 and torch.equal(got.float(), want)
        assert all(map(torch.equal, torch.autograd.grad(got.sum(), inputs), wanted))


def test_an_epilogue_stays_in_a_compiled_graph(interpret, torch):
    def layer(x, w, high):
        return ops.matmul(x, w.T, epilogue=lambda y: T.clamp(y, -1.5, high) * y)

    x, w = (torch.tensor(ints(rows, 8), dtype=torch.float16, requires_grad=True) for rows in (5, 8))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for high in 2.5, 4.5:
        want, got = (y := x @ w.T).clamp(-1.5, high) * y, compiled(x, w, high)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (x, w)) for each in (got, want)))
    with torch.no_grad():
        torch.testing.assert_close(compiled(x, w, high), want)


def test_an_epilogue_that_no_graph_can_hold_runs_outside_it(interpret, torch):
    def layer(x):
        return ops.matmul(x, x, epilogue=lambda y: T.popcount(T.cast(T.abs(y), "int32")))

    x = torch.tensor(ints(4, 4))
    assert torch.equal(torch.compile(layer, backend="aot_eager")(x), (x @ x).apply_(lambda y: int(y).bit_count()))


@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_wide_result_takes_gradients_beyond_the_range_of_its_operands(backend, torch, is_grouped):
    device = "cuda" if backend == "cuda" else "cpu"
    a, b = (torch.full((8, 8), 2**-10, dtype=torch.float16, device=device, requires_grad=True) for _ in range(2))
    bias, offsets = torch.zeros(8, device=device, requires_grad=True), torch.tensor([0, 8], device=device)
    if is_grouped:
        c = ops.grouped_matmul(a, b[None], offsets, out_dtype=torch.float32) + bias
    else:
        c = ops.matmul(a, b, bias=bias, out_dtype=torch.float32)
    c.backward(torch.full_like(c, 2**17))
    assert [each.grad.unique().tolist() for each in (a, b, bias)] == [[2**10], [2**10], [2**20]]


def test_a_recorded_epilogue_gets_sums_beyond_the_range_of_float16(interpret, torch):
    a = torch.full((2, 2), 256, dtype=torch.float16, requires_grad=True)
    c = ops.matmul(a, a.detach(), epilogue=lambda value: value / 1024)
    c.sum().backward()
    assert c.dtype == torch.float16 and (c == 128).all() and (a.grad == 0.5).all()
