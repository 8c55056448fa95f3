"""Softmax down columns that several blocks hold in their shared memory, or that are read twice."""

import numpy as np
import pytest
from inspection import remark_ids
from numpy.testing import assert_allclose
from support import normal

import pytile.language as T
from pytile import ops, target
from pytile.errors import BackendError
from pytile.ops import _gradients, _held_columns, _long_columns, _rows
from pytile.ops._arrays import Lines


def softmax(x):
    with np.errstate(invalid="ignore"):
        weights = np.exp(x.astype("float64") - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


@pytest.fixture(params=["held", "read twice"])
def way(request, backend, monkeypatch):
    """All columns count as long. Those to be read twice are refused a cooperative launch."""
    if backend == "interpret":
        pytest.skip("the emulator runs it")

    def refuse(*arguments):
        raise BackendError("launching failed with CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE")

    for module in (_rows, _gradients):
        monkeypatch.setattr(module, "are_long_columns", lambda *arguments, **more: True)
    if request.param == "held":
        monkeypatch.delattr(_long_columns, "_plan")
    else:
        monkeypatch.setattr(_long_columns, "plan_held", lambda *problem: (refuse,))
        monkeypatch.setattr(_long_columns, "_WAVES", 1)


def test_blocks_take_several_slabs(way):
    x = normal(5, 200, 147, dtype="float16")
    x[0, :-3, 0], x[1, 7, -1], x[-1, :, 0] = -np.inf, np.nan, x[-1, :, 0] - 1e4
    assert_allclose(ops.softmax(x, 1), softmax(x), rtol=2e-3, atol=1e-7)


def test_the_backward_pass(way):
    dy, y = normal(2, 300, 72)
    want = y * (dy - (dy * y).sum(0, dtype="float64"))
    assert_allclose(_gradients.softmax_backward(dy, y, 0), want, atol=1e-4)


@pytest.mark.parametrize("arch, dtype, inner", [("sm_90a", T.bfloat16, 4099), ("sm_86", T.float64, 64)])
def test_an_sm_holds_the_blocks_that_are_launched(monkeypatch, arch, dtype, inner):
    monkeypatch.setenv("PYTILE_ARCH", arch)
    kernel, *_ = _held_columns.plan_held(_rows._SOFTMAX, Lines(1, 1000, inner), dtype, target.named(arch), 80)
    assert "occupancy-declined" not in remark_ids(kernel)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 20_001, 1031), (3, 700, 4096), (2, 3001, 1031), (1, 300_000, 64)])
def test_a_whole_gpu_of_blocks(cuda_torch, shape):
    x = cuda_torch.randn(shape, device="cuda", dtype=cuda_torch.bfloat16, requires_grad=True)
    y, seed = ops.softmax(x, 1), cuda_torch.randn_like(x)
    weights = x.detach().float().exp()
    cuda_torch.testing.assert_close(y.float(), weights / weights.sum(1, keepdim=True), rtol=1e-2, atol=0)
    want = y.float() * (seed.float() - (seed.float() * y.float()).sum(1, keepdim=True))
    cuda_torch.testing.assert_close(cuda_torch.autograd.grad(y, x, seed)[0].float(), want, rtol=1e-2, atol=1e-7)
    assert cuda_torch.equal(y, ops.softmax(x, 1))
