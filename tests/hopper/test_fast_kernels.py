"""The kernels that are meant to be fast on sm_90a compile with nothing that would slow them, and take any size."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ints, normal

import pytile
import pytile.language as T
from benchmarks import tiles, workloads
from pytile import dtypes, ops
from pytile.ops import _attention_hopper, _matmul_hopper
from pytile.testing import assert_close


@pytest.fixture
def for_hopper(interpret, monkeypatch):
    monkeypatch.setenv("PYTILE_ARCH", "sm_90a")


def assert_clean(kernel):
    assert [remark.text for remark in kernel.remarks if remark.fallback] == []
    (used,) = kernel.resources().values()
    assert used[1:] == (0, 0, 0, ())
    assert used.registers == 168  # all that 384 threads can have: with fewer, an increase would wait for ever
    assert all(word in kernel.get_ptx() for word in ("wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg.inc"))


@pytest.mark.parametrize(("tile", "k"), [*((tile, 4096) for tile in _matmul_hopper._TILES), ((128, 256), 512)], ids=str)
def test_matmul_by_hand(for_hopper, tile, k):
    plan = _matmul_hopper.plan_for(tile, 4096, 4096, k, dtypes.float16, 132)
    assert_clean(_matmul_hopper.matmul_kernel(dtypes.float16, dtypes.float16, False, False, plan))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [64, 128])
def test_attention_by_hand(for_hopper, size, causal):
    assert_clean(_attention_hopper.attention_kernel(dtypes.float16, size, 1, causal))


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
    ("length", "keys", "size", "causal"), [(1, 1, 8, False), (260, 130, 40, True), (100, 300, 72, False)]
)
def test_attention_of_odd_sizes(hopper, length, keys, size, causal):
    q, (k, v) = normal(1, 2, length, size, dtype="float16"), normal(2, 1, 1, keys, size, dtype="float16")
    scores = q.astype("float32") @ k.astype("float32").swapaxes(2, 3) / size**0.5
    weights = np.exp(scores) * (np.tri(length, keys) if causal else 1)
    assert_close(ops.attention(q, k, v, causal), weights @ v / weights.sum(3, keepdims=True), rtol=0, atol=3e-3)
