"""The gradients of the ready-made kernels, against torch's own autograd in float64."""

import pytest
from support import normal

import pytile
from pytile import ops

TOLERANCE = {"float64": 1e-10, "float32": 2e-5, "bfloat16": 2e-2, "float16": 3e-3}


@pytest.fixture
def check(backend, torch):
    """Compare a function's result and gradients with a reference's, on inputs of the given shapes."""
    device = "cuda" if backend == "cuda" and torch.cuda.is_available() else "cpu"

    def draw(shape, dtype):
        return torch.tensor(normal(*shape, dtype="float64"), device=device).to(getattr(torch, dtype))

    def check(ours, theirs, *shapes, dtype="float32"):
        inputs = [draw(shape, dtype).requires_grad_() for shape in shapes]
        exact = [each.detach().double().requires_grad_() for each in inputs]
        got, expected = ours(*inputs), theirs(*exact)
        seed = draw(got.shape, dtype)
        pairs = zip(torch.autograd.grad(got, inputs, seed), torch.autograd.grad(expected, exact, seed.double()))
        for a, b in [(got, expected), *pairs]:
            assert a.dtype == inputs[0].dtype
            scale = b.abs().max().item() if b.numel() else 0
            torch.testing.assert_close(a.double(), b, rtol=0, atol=TOLERANCE[dtype] * max(scale, 1e-3))

    return check


def rms_norm(x, weight=1):
    return x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt() * weight


@pytest.mark.parametrize("shape, dim, reverse", [((3, 70), 1, False), ((9, 5), 0, True)])
def test_cumsum(check, shape, dim, reverse):
    def flip(x):
        return x.flip(dim) if reverse else x

    check(lambda x: ops.cumsum(x, dim, reverse), lambda x: flip(flip(x).cumsum(dim)), shape)


@pytest.mark.parametrize(
    "shape, dim, dtype",
    [((5, 100), -1, "float32"), ((2, 9, 35), 1, "bfloat16"), ((8200,), 0, "float64"), ((0, 4), 1, "float32")],
)
def test_softmax(check, shape, dim, dtype):
    check(lambda x: ops.softmax(x, dim), lambda x: x.softmax(dim), shape, dtype=dtype)


@pytest.mark.parametrize(
    "shape, dtype", [((3, 50, 130), "float32"), ((7, 64), "bfloat16"), ((8200,), "float64"), ((0, 130), "float32")]
)
def test_rms_norm(check, shape, dtype):
    check(lambda x, w: ops.rms_norm(x, w, 1e-3), rms_norm, shape, shape[-1:], dtype=dtype)


def test_rms_norm_of_a_view_without_a_weight(check):
    check(lambda x: ops.rms_norm(x.T, eps=1e-3), lambda x: rms_norm(x.T), (20, 6))


@pytest.mark.parametrize("turned", [False, True])
def test_matmul(check, turned):
    def right(b):
        return b.T if turned else b

    shapes = (17, 20), (33, 20) if turned else (20, 33)
    check(lambda a, b: ops.matmul(a, right(b)), lambda a, b: a @ right(b), *shapes)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_at_the_sizes_of_a_model(check, dtype):
    check(ops.matmul, lambda a, b: a @ b, (1024, 512), (512, 768), dtype=dtype)
    check(lambda a, b: ops.matmul(a, b.T), lambda a, b: a @ b.T, (1024, 512), (768, 512), dtype=dtype)
    check(lambda x: ops.cumsum(x, 1), lambda x: x.cumsum(1), (3, 100_003), dtype=dtype)
    for shape in [(2049, 1024), (70, 16384), (9, 50_257)]:
        check(ops.softmax, lambda x: x.softmax(-1), shape, dtype=dtype)
        check(lambda x, w: ops.rms_norm(x, w, 1e-3), rms_norm, shape, shape[-1:], dtype=dtype)


@pytest.fixture
def leaf(interpret, torch):
    return lambda *shape, dtype="float64": torch.tensor(normal(*shape, dtype=dtype), requires_grad=True)


def test_the_linear_ones_differentiate_twice_and_the_others_refuse(torch, leaf):
    a, b = leaf(2, 3), leaf(3, 2)
    assert torch.autograd.gradgradcheck(lambda a, b: ops.cumsum(ops.matmul(a, b), 0), (a, b), fast_mode=True)
    (gradient,) = torch.autograd.grad(ops.softmax(a).square().sum(), a, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()


def test_mixed_dtypes_and_frozen_inputs(torch, leaf):
    x, weight = leaf(4, 8, dtype="float16").detach(), leaf(8, dtype="float32")
    ops.rms_norm(x, weight, 1e-3).sum().backward()
    torch.testing.assert_close(weight.grad, rms_norm(x.float()).sum(0))
    a = torch.ones(2, 3).to(torch.float8_e4m3fn).requires_grad_()
    ops.matmul(a, torch.ones(3, 4).to(a.dtype)).sum().backward()
    assert a.grad.dtype == a.dtype and (a.grad.float() == 4).all()


def test_errors_are_the_same_under_autograd(leaf):
    x = leaf(2, 3)
    for name, call in {
        "dim": lambda: ops.softmax(x, 1.5),
        "reverse": lambda: ops.cumsum(x, 0, "yes"),
        "eps": lambda: ops.rms_norm(x, eps=None),
        "weight": lambda: ops.rms_norm(x, leaf(2)),
        "b": lambda: ops.matmul(x, [1]),
    }.items():
        with pytest.raises(pytile.ArgumentError, match=f"`{name}`"):
            call()


def test_those_without_a_gradient_say_so(leaf):
    x = leaf(1, 1, 4, 16)
    for call in (lambda: ops.cummax(x, 2), lambda: ops.attention(x, x, x)):
        with pytest.warns(RuntimeWarning, match="has no gradient") as caught:
            assert not call().requires_grad
        assert caught[0].filename == __file__


def test_the_operators_pass_opcheck(torch, leaf):
    x = leaf(3, 4)
    ops.softmax(x)
    for name, arguments in {
        "cumsum": (x, 1, False, False),
        "softmax": (x, 0),
        "rms_norm": (x, leaf(4), 1e-3),
        "matmul": (x, leaf(5, 4).detach().T.requires_grad_(), False),
    }.items():
        assert set(torch.library.opcheck(getattr(torch.ops.pytile, name).default, arguments).values()) == {"SUCCESS"}


def test_they_compile_into_one_graph(backend, torch):
    device = "cuda" if backend == "cuda" else "cpu"
    if backend == "emulate":
        pytest.skip("the graph is the same as on the interpreter")

    def model(x, weight):
        hidden = pytile.ops.rms_norm(pytile.ops.matmul(x, weight.T) + 1, weight[:, 0])
        peak = ops.cummax(x.detach(), 1) + ops.attention(*[x.detach()[None, None]] * 3)[0, 0]
        return (ops.cumsum(ops.softmax(hidden), -1) ** 2).sum() + peak.sum()

    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for rows in (3, 5):
        inputs = [torch.tensor(normal(*shape), device=device, requires_grad=True) for shape in [(rows, 16), (6, 16)]]
        got, expected = compiled(*inputs), model(*inputs)
        torch.testing.assert_close(
            (got, *torch.autograd.grad(got, inputs)), (expected, *torch.autograd.grad(expected, inputs))
        )
