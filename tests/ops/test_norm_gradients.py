"""Rows of a model's width get the gradients of `x`, the weight and the bias from one kernel."""

import pytest

from pytile import ops
from pytile.ops import _norms


@pytest.mark.parametrize("centres, shape", [(False, (3, 23, 136)), (True, (7, 1000))])
def test_against_float64(backend, torch, monkeypatch, centres, shape):
    def gradients(norm, dtype, device):
        x, residual, weight, bias = inputs = [each.to(device, dtype).requires_grad_() for each in given]
        y, summed = norm(x, residual, weight, bias)
        loss = (y * seeds[0].to(y)).sum() + (0 if centres else (summed * seeds[1].to(y)).sum())
        return [each.cpu().double() for each in torch.autograd.grad(loss, inputs[: 3 + centres])]

    def ours(x, residual, weight, bias):
        return (
            ops.layer_norm(x, weight, bias, residual=residual)
            if centres
            else ops.rms_norm(x, weight, 1e-5, residual=residual)
        )

    def theirs(x, residual, weight, bias):
        unit = torch.nn.functional.layer_norm if centres else torch.nn.functional.rms_norm
        return unit(x + residual, shape[-1:], eps=1e-5) * weight + bias * centres, x + residual

    monkeypatch.setattr(_norms, "_WALKERS", 1 + (not centres))  # so that a block takes several tiles
    monkeypatch.setattr(_norms, "affine_backward", None)
    torch.manual_seed(0)
    given = [torch.randn(each) + 1 for each in (shape, shape, shape[-1:], shape[-1:])]
    seeds, device = torch.randn(2, *shape), "cuda" if backend == "cuda" else "cpu"
    want = gradients(theirs, torch.float64, "cpu")
    torch.testing.assert_close(gradients(ours, torch.float32, device), want, rtol=1e-4, atol=1e-4)
