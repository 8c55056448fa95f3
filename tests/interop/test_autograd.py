"""A kernel that writes a tensor in place, as autograd sees it; and the example that trains a model."""

import runpy

import kernels
import pytest
from support import ROOT

import pytile
from pytile.runtime.matcher import Matcher


@pytest.fixture(params=["cpu", "fake", pytest.param("real", marks=pytest.mark.gpu)])
def ones(request, torch):
    if request.param == "fake":
        request.getfixturevalue("fake_gpu").pretend_torch_has_cuda(torch)
    else:
        request.getfixturevalue("interpret" if request.param == "cpu" else "cuda_torch")
    return lambda *shape: torch.zeros(shape, device="cpu" if request.param == "cpu" else "cuda:0").detach().fill_(1)


@pytest.fixture
def add():
    return pytile.compile(kernels.add(8))


def test_a_tensor_saved_for_backward_is_not_silently_changed(ones, add):
    for _ in range(2):  # the second call takes the quick path
        weight, saved, spare = ones(8).requires_grad_(), ones(2, 8), ones(8)
        loss = (weight * saved).sum()
        add(saved[0], weight, spare)
        loss.backward(retain_graph=True)
        add(spare, spare, saved[1])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("index", [..., 0])
def test_no_gradient_flows_through_overwritten_values(torch, ones, index, monkeypatch):
    add = pytile.compile(kernels.add(8))
    if type(ones(1)) is not torch.Tensor:  # the mock gives memory only to what it allocates
        monkeypatch.setattr(pytile.runtime.driver.get().library, "execute", False)
    for _ in range(2):
        leaf, other = ones(*[8] if index is ... else [2, 8]).requires_grad_(), ones(8)
        hidden = leaf * 2
        earlier = hidden.sum()
        add(other, other, hidden if index is ... else hidden[index])
        earlier.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="a pytile kernel has written in place"):
            hidden.sum().backward()


def test_parameters_and_inference_tensors_can_be_written(torch, ones, add):
    for _ in range(2):
        weight = ones(2, 8).requires_grad_()
        add(weight[0], weight[1], weight[1])
        (weight * weight).sum().backward()
        assert weight.is_leaf and weight.grad[:, 0].tolist() == [2, 4]
        with torch.inference_mode():
            x = ones(8)
            add(x, x, x)
        assert x.tolist() == [2] * 8


def test_the_one_guard_for_many_tensors_misses_no_difference(torch):
    a, b = torch.ones(4, 4), torch.ones(4, 4)
    matches = Matcher([a, b]).matches
    assert matches(b.clone(), a)
    for other in (b.T, b[:3], b.double(), b[None], b.to("meta"), b.to_sparse(), torch._neg_view(b), b.numpy(), None):
        assert not matches(a, other)


def test_the_guard_follows_a_change_of_habit(torch):
    a, b = torch.ones(4), torch.ones(4)
    matcher = Matcher([a, b, a.clone()])
    with torch.inference_mode():
        c = torch.ones(4)
    for tensors in [(a, b, c), (a, b, a)]:
        assert not matcher.matches(*tensors)
        for _ in range(100):
            matcher.learn(*tensors)
        assert matcher.matches(*tensors)
    assert matcher.matches(b, a, b) and not matcher.matches(a, b, torch.ones(5)) and not matcher.matches(a, b[1:], a)


def test_the_training_example_follows_torchs_losses(torch, capsys):
    runpy.run_path(str(ROOT / "examples/train.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("losses match torch's.\n")
