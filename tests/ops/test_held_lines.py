"""Softmax on lines that many blocks hold in their shared memory."""

import numpy as np
import pytest
from inspection import remark_ids
from numpy.testing import assert_allclose
from support import normal

import pytile.language as T
from pytile import ops, target
from pytile.errors import BackendError
from pytile.ops import _gradients, _held_lines, _rows
from pytile.ops._arrays import Lines


def softmax(x):
    with np.errstate(invalid="ignore"):
        weights = np.exp(x.astype("float64") - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


@pytest.fixture
def plans(backend, monkeypatch):
    """Those that calls get. All lines count as long."""
    if backend == "interpret":
        pytest.skip("the emulator runs it")
    made, plan = [], _held_lines._plan
    for module in (_rows, _gradients):
        monkeypatch.setattr(module, "is_better_held", lambda *arguments, **more: True)
    monkeypatch.setattr(_held_lines, "_plan", lambda *given: made.append(plan(*given)) or made[-1])
    return made


@pytest.mark.parametrize("shape, dtype", [((4, 300, 147), "float16"), ((13, 9001, 1), "float32")])
def test_blocks_take_several_turns(plans, shape, dtype):
    x = normal(*shape, dtype=dtype)
    x[0, :-3, 0], x[1, 7, -1], x[-1, :, 0] = -np.inf, np.nan, x[-1, :, 0] - 1e4
    assert_allclose(ops.softmax(x, 1), softmax(x), rtol=4 * np.finfo(dtype).eps + 1e-6, atol=1e-7)
    assert all(plans) and plans


def test_the_backward_pass(plans):
    dy, y = normal(2, 300, 72)
    want = y * (dy - (dy * y).sum(0, dtype="float64"))
    assert_allclose(_gradients.softmax_backward(dy, y, 0), want, atol=1e-4)
    assert all(plans) and plans


def test_a_launch_that_is_too_large_takes_the_other_way(interpret, monkeypatch):
    def refuse(*arguments):
        raise BackendError("launching failed with CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE")

    monkeypatch.setattr(_held_lines, "_plan", lambda *given: (refuse,))
    x = normal(1, 300, 40)
    assert_allclose(ops.softmax(x, 1), softmax(x), rtol=1e-5)


@pytest.mark.parametrize("arch, dtype, inner", [("sm_90a", T.bfloat16, 4099), ("sm_86", T.float64, 1)])
def test_an_sm_holds_the_blocks_that_are_launched(monkeypatch, arch, dtype, inner):
    monkeypatch.setenv("PYTILE_ARCH", arch)
    kernel, *_ = _held_lines._plan(_rows._SOFTMAX, Lines(1, 9000, inner), dtype, target.named(arch), 80)
    assert "occupancy-declined" not in remark_ids(kernel)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 20_001, 1030), (3, 700, 4096), (5, 5_000_001, 1)])
def test_a_whole_gpu_of_blocks(cuda_torch, shape):
    x = cuda_torch.randn(shape, device="cuda", dtype=cuda_torch.bfloat16, requires_grad=True)
    y, seed = ops.softmax(x, 1), cuda_torch.randn_like(x)
    weights = x.detach().float().exp()
    cuda_torch.testing.assert_close(y.float(), weights / weights.sum(1, keepdim=True), rtol=1e-2, atol=0)
    want = y.float() * (seed.float() - (seed.float() * y.float()).sum(1, keepdim=True))
    cuda_torch.testing.assert_close(cuda_torch.autograd.grad(y, x, seed)[0].float(), want, rtol=1e-2, atol=1e-7)
    assert cuda_torch.equal(y, ops.softmax(x, 1))
