"""A kernel that is called directly, as autograd sees it; and the example that trains a model."""

import runpy

import kernels
import numpy as np
import pytest
from support import ROOT

import pytile
import pytile.language as T
from pytile.runtime import autograd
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
        add(saved[0], weight.detach(), spare)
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


@pytile.kernel
def double(x, block=32):
    y, signs = T.empty(x.shape, x.dtype), T.empty(x.shape, "int8")
    with T.Kernel(1, threads=block):
        for i in T.Parallel(x.shape[0]):
            y[i], signs[i] = x[i] * 2, x[i] < 0
    return y, signs


@pytile.kernel
def momentum_step(weight, velocity, gradient):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(weight.shape[0]):
            velocity[i] = velocity[i] / 2 + gradient[i]
            weight[i] -= velocity[i] / 4


def refuses_backward(torch, result, x):
    for differentiate in (lambda y: y.backward(retain_graph=True), lambda y: torch.autograd.grad(y, x)):
        with pytest.raises(RuntimeError, match="called directly.*custom_op.*detach"):
            differentiate(result.sum() + x.sum())


@pytest.mark.parametrize("way", ["decorated", "compiled", "dynamic", "tuned", "fused"])
def test_results_refuse_a_backward_pass(torch, ones, way):
    plain = ones(8)
    if way == "tuned" and type(plain) is not torch.Tensor:
        pytest.skip("the mock GPU has no clock")
    kernel = {
        "decorated": lambda: lambda x: double(x)[0],
        "compiled": lambda: lambda x: double.compile(plain)(x=x)[0],
        "dynamic": lambda: lambda x, add=pytile.compile(kernels.add(T.dynamic("n")), out_idx=2): add(plain, x),
        "tuned": lambda: lambda x, f=pytile.autotune([{"block": 64}], warmup=1, rep=1)(double): f(x)[0],
        "fused": lambda: pytile.fuse(lambda x: x * 2).compile(plain),
    }[way]()
    x = ones(8).requires_grad_()
    for habit in (plain, x):  # the quick path learns each
        with torch.no_grad():
            assert not any(kernel(habit).requires_grad for _ in range(70 if x.is_cuda else 2))
        y = kernel(x)
        assert y.tolist() == [2] * 8
        refuses_backward(torch, y, x)
        assert not kernel(x.detach()).requires_grad


def test_a_result_that_no_backward_pass_reaches_does_no_harm(torch, ones):
    x = ones(8).requires_grad_()
    y, signs = double(x)
    (x * y.detach() + x * signs).sum().backward()
    assert x.grad.tolist() == [2] * 8


@pytest.mark.parametrize("kind", ["whole", "row", "chunk", "parameter", "viewed parameter"])
def test_written_arguments_refuse_a_backward_pass(torch, ones, add, kind):
    for _ in range(2):
        x, whole = ones(8).requires_grad_(), ones(8) if kind in ("whole", "parameter") else ones(2, 8)
        out = whole.unbind()[1] if kind == "chunk" else whole[0] if whole.ndim > 1 else whole
        add(x, ones(8), out.requires_grad_("parameter" in kind))
        assert out.tolist() == [2] * 8
        refuses_backward(torch, out, x)
        refuses_backward(torch, whole, x)


def test_kernels_may_pass_values_between_the_rows_of_one_tensor(torch, ones, add):
    x, (first, second, third) = ones(8).requires_grad_(), ones(3, 8)
    add(x, x, first)
    add(first, second, third)
    assert third.tolist() == [3] * 8
    refuses_backward(torch, third, x)


@pytest.mark.parametrize("grad_mode", [False, True])
def test_an_optimiser_leaves_its_parameters_as_they_were(torch, ones, grad_mode):
    weight, velocity = ones(8).requires_grad_(), ones(8).zero_()
    for expected in (0.5, 0, -0.25):
        weight.grad = None
        (weight * weight).sum().backward()
        with torch.set_grad_enabled(grad_mode):
            momentum_step(weight, velocity, ones(8).copy_(weight.grad))
        assert weight.is_leaf and weight.requires_grad and weight.tolist() == [expected] * 8


def test_a_function_of_the_users_own_may_call_kernels(torch, interpret):
    class Double(torch.autograd.Function):
        forward = backward = jvp = staticmethod(lambda ctx, x: double(x.contiguous())[0])

    x = torch.ones(8, requires_grad=True)
    (first,) = torch.autograd.grad((Double.apply(x) ** 2).sum(), x, create_graph=True)
    assert first.tolist() == [8] * 8
    refuses_backward(torch, first, x)
    with torch.autograd.forward_ad.dual_level():
        dual = Double.apply(torch.autograd.forward_ad.make_dual(x, torch.ones(8)))
        assert torch.autograd.forward_ad.unpack_dual(dual).tangent.tolist() == [2] * 8


@pytest.mark.parametrize("way", ["reentrant", "recomputed", "compiled"])
def test_checkpoints_and_compiled_functions_refuse_too(torch, interpret, way):
    from torch.utils.checkpoint import checkpoint

    def residual(x):
        return double(x.exp())[0] + x

    x = torch.ones(8, requires_grad=True)
    compiled = way == "compiled" and torch.compile(residual, backend="aot_eager")
    y = compiled(x) if compiled else checkpoint(residual, x, use_reentrant=way == "reentrant")
    with pytest.raises(RuntimeError, match="custom_op"):
        y.sum().backward()


def test_forward_mode_is_refused_before_anything_is_written(torch, ones, add):
    forward, x, out = torch.autograd.forward_ad, ones(8), ones(8)
    add(x, x, ones(8))
    with forward.dual_level(), torch.no_grad():
        add(x, x, ones(8))
        dual = forward.make_dual(ones(8), ones(8))
        for name, args in {"b": (x, dual, out), "c": (x, x, dual)}.items():
            with pytest.raises(pytile.ArgumentError, match=f"`{name}` has a tangent"):
                add(*args)
    assert out.tolist() == [1] * 8


def test_function_transforms_are_refused(torch, interpret):
    def total(x):
        return (double(x)[0] + x).sum()

    for transform in (torch.func.grad, torch.func.jacfwd, torch.func.jacrev, torch.func.hessian):
        with pytest.raises(pytile.ArgumentError):
            transform(total)(torch.ones(8))


def test_versions_are_counted_where_torch_takes_one_tensor_at_a_time(torch, interpret, add, monkeypatch, request):
    def of_one(tensor):
        if not isinstance(tensor, torch.Tensor):
            raise RuntimeError("increment_version expect a Tensor as input")
        tensor.mul_(1)

    monkeypatch.setattr(torch._C, "_increment_version", of_one)
    monkeypatch.setattr(torch.autograd.graph, "increment_version", of_one)
    autograd.version_counter.cache_clear()
    request.addfinalizer(autograd.version_counter.cache_clear)
    x, out = torch.ones(8), torch.ones(8)
    add(x, x, out)
    assert (x._version, out._version) == (0, 1)


def test_a_warm_kernel_refuses_one_element_that_is_negated_lazily(torch, ones):
    add, x = pytile.compile(kernels.add(T.dynamic("n")), out_idx=2), ones(1)
    add(x, x)
    with pytest.raises(pytile.ArgumentError, match="negated lazily"):
        add(x, torch._neg_view(x))


def test_the_one_guard_for_many_tensors_misses_no_difference(torch):
    a, b = torch.ones(4, 4), torch.ones(4, 4)
    matches = Matcher([a, b]).matches
    assert matches(b.clone(), a)
    for other in (b.T, b[:3], b.double(), b[None], b.to("meta"), b.to_sparse(), torch._neg_view(b), b.numpy(), None):
        assert not matches(a, other)
    assert not matches(a, b.requires_grad_())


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


def test_outputs_of_another_library_do_not_cut_the_graph(interpret, torch, add):
    x, other, out = torch.ones(8, requires_grad=True), np.ones(8, "float32"), np.zeros(8, "float32")
    for call in lambda: add(x, x, out), lambda: pytile.compile(kernels.add(8), out_idx=2)(other, x):
        with pytest.raises(pytile.ArgumentError, match=r"requires grad.*detach"):
            call()
    assert not out.any()
    add(other, x, written := torch.zeros(8))
    assert written.requires_grad
