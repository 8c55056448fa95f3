"""Which schedule a fusion gets, and that every one of them gives NumPy's result."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ints, normal

import pytile
import pytile.language as T
from pytile import TransposeParams

# use_tma_load, use_tma_store, is_output_smem_transpose
LEGAL = ["---", "L--", "LS-", "--O", "-SO", "LSO"]


def flags(params):
    return "-L"[params.use_tma_load] + "-S"[params.use_tma_store] + "-O"[params.is_output_smem_transpose]


def params_of(strategy, *sizes):
    return TransposeParams(*(letter != "-" for letter in strategy), *sizes)


def numbered(*shape, dtype="float32"):
    """Values that differ between any near neighbours, and are exact in every dtype."""
    return ints(*shape, dtype=dtype, low=0, high=120)


def unaligned(x):
    moved = np.empty(x.size + 1, x.dtype)[1:].reshape(x.shape)
    moved[...] = x
    return moved


def turn(x):
    return x.T


def example(a, b, c):
    return T.max(a + b, 0).T * c


def both_sides(a, b, bias):
    total = a.T + b
    return total + bias, total.T


@pytest.mark.parametrize("strategy", LEGAL)
@pytest.mark.parametrize("sizes", [(64, 32, 2, 4), (40, 64, 3, 2)])
@pytest.mark.parametrize("m, n", [(136, 72), (67, 33)])
def test_every_legal_strategy(backend, strategy, sizes, m, n):
    a, b, bias = numbered(m, n), numbered(n, m, dtype="float16"), ints(m)
    params = params_of(strategy, *sizes)
    fused = pytile.fuse(both_sides, params=params)
    for got, want in zip(fused(a, b, bias), both_sides(a, b, bias), strict=True):
        assert_array_equal(got, want, strict=True)
    if n % 8 == 0:
        assert fused.plan(a, b, bias, arch="sm_90a") == params
    assert fused.plan(a, b, bias, arch="sm_80") == replace(params, use_tma_load=False, use_tma_store=False)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (48, 1, 5, 3), (1, 2, 9, 1), (7, 15, 2, 5), (1024, 1024, 8, 4)])
def test_odd_sizes_of_tile(backend, sizes):
    x = numbered(37, 41)
    assert_array_equal(pytile.fuse(turn, params=params_of("--O", *sizes))(x), x.T)


def test_results_do_not_depend_on_the_schedule(backend):
    def function(a, b, c):
        return (T.exp(a) * b + a / b).T * c + c

    arrays = normal(72, 136), normal(72, 136), normal(136, 72)
    schedules = [params_of(strategy, 64, 32, 2, 4) for strategy in LEGAL] + [params_of("---", 512, 1, 1, 4)]
    results = {pytile.fuse(function, params=params)(*arrays).tobytes() for params in schedules}
    assert len(results) == 1


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"use_tma_store": False}, "is_output_smem_transpose=True.*use_tma_load=True needs use_tma_store=True"),
        (
            {"use_tma_load": False, "is_output_smem_transpose": False},
            "is_output_smem_transpose=False.*use_tma_store=True needs use_tma_load=True",
        ),
        ({"tile_size1": 0}, "tile_size1 must be a positive int"),
        ({"use_tma_load": "yes"}, "use_tma_load must be True or False"),
        ({"elements_per_chunk": 3}, "elements_per_chunk=3 must divide tile_size2=32"),
        ({"tile_size2": 1}, "tile_size2=1.*use_tma_load"),
        ({"tile_size1": 1 << 30}, "tile_size1 x tile_size2"),
        ({"chunks_per_thread": 1 << 30}, "chunks_per_thread"),
    ],
)
def test_contradictions_name_their_fields(changes, message):
    with pytest.raises(pytile.CompileError, match=message):
        pytile.fuse(turn, params=replace(params_of("LSO", 64, 32, 2, 4), **changes))


def test_parameters_cannot_contradict_the_tma_switch():
    with pytest.raises(pytile.CompileError, match="tma=False contradicts use_tma_load=True"):
        pytile.fuse(turn, tma=False, params=params_of("L--", 64, 32, 2, 4))


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(2, 259, 263), (1, 272, 261), (1, 261, 272)])
def test_long_unaligned_rows(backend, dtype, shape):
    x = numbered(*shape, dtype=dtype)
    assert_array_equal(pytile.fuse(lambda x: x.transpose(1, 2))(x), x.swapaxes(1, 2))


def test_long_unaligned_rows_of_every_kind_of_input(backend):
    def function(a, b, c, d, e, bias):
        return (a + b + c).T + d + e + bias, a.T > 60

    m, n = 259, 263
    arrays = numbered(m + 3, n + 9, dtype="int16")[2:-1, :n], unaligned(numbered(m, n)), numbered(m, n)[::-1, ::-1]
    arrays += numbered(n, m, dtype="uint8"), numbered(n, 2 * m)[:, ::2], numbered(n, 1)
    for got, want in zip(pytile.fuse(function)(*arrays), function(*arrays), strict=True):
        assert_array_equal(got, want)


@pytest.mark.parametrize("shape", [(2, 3, 40, 56), (2, 3, 33, 35), (2, 64, 8, 20), (3, 200, 7, 7), (2, 64, 14, 14)])
@pytest.mark.parametrize("tma", [False, True])
def test_channels_last_and_back(backend, shape, tma):
    x = numbered(*shape, dtype="bfloat16")
    last = pytile.fuse(lambda x: x.permute(0, 2, 3, 1), tma=tma)(x)
    assert_array_equal(last, x.transpose(0, 2, 3, 1))
    assert_array_equal(pytile.fuse(lambda x: x.permute((0, -1, 1, 2)), tma=tma)(last), x)


def test_an_input_may_have_an_outputs_name(backend):
    x = numbered(2, 32, 4, 8)
    assert_array_equal(pytile.fuse(lambda out: out + 1)(x), x + 1)


@pytest.mark.parametrize("rows", [67, 134, 200, 301])
def test_each_thread_gathers_its_share_of_unaligned_rows_in_one_turn(backend, rows):
    x, fused = numbered(rows, 371, dtype="bfloat16"), pytile.fuse(turn)
    plan = fused.plan(x)
    assert plan.tile_size2 == rows and plan.tile_size1 * rows <= 256 * plan.chunks_per_thread * plan.elements_per_chunk
    assert_array_equal(fused(x), x.T, strict=True)


def test_a_tile_spans_a_few_channels():
    plan = pytile.fuse(lambda x: x.permute(0, 2, 3, 1)).plan(np.empty((8, 3, 224, 224), "float32"))
    assert plan.tile_size2 == 3 and plan.tile_size1 > 224


@pytest.mark.parametrize(
    "function, shapes",
    [
        (lambda a: a + 1, [(64, 64)]),
        (lambda a: a.T.T, [(64, 64)]),
        (lambda a: a.permute(1, 0, 2), [(64, 64, 64)]),
        (lambda a: a.T, [(1, 4096)]),
        (lambda a, b: a + b.T, [(64, 64), (1, 64)]),
    ],
)
def test_without_a_real_transpose_the_kernel_is_pointwise(function, shapes):
    fused, arrays = pytile.fuse(function, tma=True), [ints(*shape) for shape in shapes]
    assert (flags(fused.plan(*arrays)), fused.plan(*arrays).tile_size2) == ("---", 1)
    assert "shared" not in fused.compile(*arrays).get_kernel_source()


def empty(*shape, dtype="float32"):
    return np.empty(shape, dtype)


@pytest.mark.parametrize(
    "function, arrays, strategy",
    [
        (turn, [empty(256, 512)], "L--"),
        (turn, [empty(8, 16, dtype="int8")], "L--"),
        (turn, [empty(33, 512, dtype="float64")], "L--"),
        (turn, [empty(512, 33)], "-SO"),
        (turn, [empty(512, 40)[:, :33]], "L--"),
        (turn, [empty(512, 128)[:, ::2]], "-SO"),
        (turn, [empty(512, 128)[::-1]], "-SO"),
        (turn, [empty(32, 2, 2, 2, 32)], "L--"),
        (turn, [empty(32, 2, 2, 2, 2, 32)], None),
        (turn, [empty(255, 257)], None),
        (lambda x: x.permute(0, 1, 5, 2, 3, 4), [empty(2, 2, 4, 4, 4, 64)], "L--"),
        (example, [empty(64, 96), empty(64, 96, dtype="int8"), empty(96, 64, dtype="float64")], "LSO"),
        (lambda a, b: (a + b).T, [empty(33, 96), empty(33, 96)], "L--"),
        (lambda a: a + a.T, [empty(96, 96)], "LSO"),
        (lambda *xs: sum(xs).T, [empty(64, 96)] * 23, "LSO"),
        (lambda *xs: sum(xs).T, [empty(64, 96)] * 24, "L--"),
        (lambda *xs: sum(xs).T, [empty(64, 96)] * 25, "-SO"),
    ],
)
def test_the_kernel_uses_tma_exactly_where_the_plan_says(function, arrays, strategy):
    fused = pytile.fuse(function, tma=True)
    plan, ptx = fused.plan(*arrays, arch="sm_90a"), fused.compile(*arrays, arch="sm_90a").get_ptx()
    assert flags(plan) == strategy if strategy else flags(plan)[:2] == "--"
    copies = [line for line in ptx.splitlines() if "cp.async.bulk.tensor" in line]
    stores = [line for line in copies if ".global.shared" in line]
    assert (len(copies) > len(stores), bool(stores)) == (plan.use_tma_load, plan.use_tma_store)


def test_no_tma_where_it_is_forbidden_or_cannot_serve():
    x = empty(1024, 1024)
    assert "cp.async.bulk" not in pytile.fuse(turn, tma=False).compile(x, arch="sm_90a").get_ptx()
    assert "cp.async.bulk" not in pytile.fuse(turn, tma=True).compile(x, arch="sm_89").get_ptx()
    assert not pytile.fuse(turn, tma=True).plan(unaligned(x), arch="sm_90a").use_tma_load


def test_arrays_that_need_64_bit_indices():
    for shape in [(65536, 65536), (65535, 65537)]:
        huge = np.lib.stride_tricks.as_strided(empty(1, dtype="int8"), shape, (shape[1], 1))  # never read
        for fused in (pytile.fuse(turn, tma=True), pytile.fuse(abs)):
            assert flags(fused.plan(huge, arch="sm_90a"))[:2] == "--"
            assert "pt::i64" in fused.compile(huge, arch="sm_90a").get_kernel_source()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tma", [False, True])
@pytest.mark.parametrize("function, count", [(turn, 1), (example, 3), (lambda a: (a.T, a.T * 2), 1)])
def test_neither_strategy_has_bank_conflicts(dtype, tma, function, count):
    kernel = pytile.fuse(function, tma=tma).compile(*[empty(1024, 1024, dtype=dtype)] * count, arch="sm_90a")
    tiles = [remark.text for remark in kernel.remarks if remark.id == "shared-layout"]
    assert tiles and all(text.endswith("no bank conflicts") for text in tiles), tiles


@pytest.mark.parametrize("count, arch", [(24, "sm_86"), (24, "sm_120"), (65, "sm_80"), (130, "sm_90a")])
def test_many_inputs_on_both_sides_and_many_outputs(backend, monkeypatch, count, arch):
    monkeypatch.setenv("PYTILE_ARCH", arch)
    arrays = [ints(40, 40) for _ in range(count)]

    def function(*xs):
        total = sum(xs[::2]).T - sum(xs[1::2])
        return [total + n for n in range(count // 4)]

    assert_array_equal(pytile.fuse(function, tma=True)(*arrays), function(*arrays))


def test_short_unaligned_rows_are_skewed_in_one_tile(backend):
    x, fused = np.arange(301 * 97, dtype=np.int16).reshape(301, 97), pytile.fuse(turn)
    assert fused.plan(x).tile_size2 == 112
    np.testing.assert_array_equal(fused(x), x.T)
