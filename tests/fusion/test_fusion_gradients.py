"""The derivatives that a fusion works out for itself, against differences and against torch."""

import itertools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

import pytile
import pytile.language as T
from pytile.core.operators import OPERATORS
from pytile.fusion.derivatives import SLOPES

UNARY = """abs acos asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor log log2 log10 log1p round rsqrt
sigmoid sin sinh sqrt tan tanh trunc""".split()
_names = (f"fused::op{number}" for number in itertools.count())


@pytest.fixture
def draw(torch):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, dtype=torch.float64, device="cpu"):
        return (torch.rand(shape, generator=generator) * 0.8 + 0.1).to(device, dtype).requires_grad_()

    return draw


@pytest.fixture
def as_torch(torch):
    """torch's functions under the language's names."""
    return SimpleNamespace(
        **{name: getattr(torch, name) for name in [*UNARY, "acosh", "atan2", "copysign", "fmod", "clamp"]},
        max=torch.maximum,
        min=torch.minimum,
        if_then_else=torch.where,
        exp10=lambda a: 10**a,
        fma=lambda a, b, c: a * b + c,
        floordiv=lambda a, b: torch.div(a, b, rounding_mode="floor"),
    )


def derivatives(torch, function, inputs, order):
    """The gradients of a weighted sum of the results, those of a weighted sum of those, and so on."""
    found, level = [], function(*inputs)
    for _ in range(order):
        level = level if isinstance(level, (tuple, list)) else [level]
        weights = [torch.arange(1, each.numel() + 1).view(each.shape).to(each).sin() for each in level]
        total = sum((weight * each * (1 + each)).sum() for weight, each in zip(weights, level))
        level = torch.autograd.grad(total + sum(x.sum() for x in inputs) * 0, inputs, create_graph=True)
        found.append(level)
    return found


def test_every_operator_that_gives_floats_has_a_slope():
    assert {name for name, row in OPERATORS.items() if row.c_float and not row.compares} <= SLOPES.keys()


FORMULAS = {
    **{name: lambda M, a, b, name=name: getattr(M, name)(a) * b for name in [*UNARY, "exp10"]},
    **{
        name: lambda M, a, b, name=name: getattr(M, name)(a, b - 1)
        for name in ("atan2", "copysign", "fmod", "floordiv")
    },
    "acosh": lambda M, a, b: M.acosh(a + b + 1),
    "extrema": lambda M, a, b: M.max(a, b) * M.min(a, b * b) + M.clamp(a, 0.3, 0.6) + abs(a - b),
    "arithmetic": lambda M, a, b: -a / b + (a - b) * 3 + (a * 5) % b + M.fma(a, b, a),
    "powers": lambda M, a, b: a**b + (-a) ** 3 + a**2 + 2**b + a**-0.5,
    "choice": lambda M, a, b: M.if_then_else(a > b, a * a, b / a) * (a > 0.3),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_each_slope_is_torchs(interpret, torch, draw, as_torch, name):
    fused, plain = pytile.fuse(lambda a, b: FORMULAS[name](T, a, b)), lambda a, b: FORMULAS[name](as_torch, a, b)
    inputs, tangents = (draw(6), draw(6)), (draw(6), draw(6))
    torch.testing.assert_close(derivatives(torch, fused, inputs, 2), derivatives(torch, plain, inputs, 2))
    torch.testing.assert_close(torch.func.jvp(fused, inputs, tangents), torch.func.jvp(plain, inputs, tangents))


def test_against_differences(interpret, torch, draw):
    @pytile.fuse
    def fused(x, bias, gain, count, power, shift):
        hidden = T.tanh(x + bias) * gain
        return (hidden**power).permute(2, 0, 1), T.sin(bias).T * count + shift, x, (hidden > 0.5) + 1

    inputs = draw(2, 1, 3), draw(2, 1), draw(), torch.tensor([2, 3]), 3, np.float64(0.5)
    function = lambda *tensors: fused(*tensors, *inputs[3:])  # noqa: E731
    assert torch.autograd.gradcheck(function, inputs[:3], check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs[:3], check_fwd_over_rev=True, fast_mode=True)


def random_function(seed):
    """The shapes of some inputs, and a function of them whose values are shared, permuted and broadcast."""
    choose = random.Random(seed)
    extents = [choose.choice([2, 2, 3]) for _ in range(choose.randint(1, 3))]
    shapes = [[choose.choice([n, n, 1]) for n in extents[choose.randint(0, len(extents)) :]] for _ in range(3)]
    steps = [
        lambda M, a, b: a * b,
        lambda M, a, b: M.sin(a) - b,
        lambda M, a, b: a / (1 + b * b),
        lambda M, a, b: M.max(a, M.tanh(b) * 1.01),
        lambda M, a, b: M.if_then_else(a > 0.5, b, M.sigmoid(a)),
    ]

    def function(M, *inputs):
        choose, values = random.Random(seed), list(inputs)
        while len(values) < 10:
            a, b = choose.choice(values[-3:]), choose.choice(values)
            b = b.permute(choose.sample(range(b.ndim), b.ndim))
            if all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1])):
                values.append(choose.choice(steps)(M, *choose.sample([a, b], 2)))
        return [values[-1], *choose.sample(values, choose.randint(0, 2))]

    return [extents, *shapes[1:]], function


@pytest.mark.parametrize("seed", range(8))
def test_random_fusions(interpret, torch, draw, as_torch, seed):
    shapes, function = random_function(seed)
    fused, plain = pytile.fuse(lambda *xs: function(T, *xs)), lambda *xs: function(as_torch, *xs)
    inputs, tangents = (tuple(draw(*shape) for shape in shapes) for _ in range(2))
    torch.testing.assert_close(derivatives(torch, fused, inputs, 2), derivatives(torch, plain, inputs, 2))
    torch.testing.assert_close(torch.func.jvp(fused, inputs, tangents), torch.func.jvp(plain, inputs, tangents))


def test_the_fourth_derivative(interpret, torch, draw):
    x = draw(3)
    y = pytile.fuse(lambda x: T.sin(2 * x))(x)
    for _ in range(4):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(y, 16 * torch.sin(2 * x))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_transposed_tile_on_every_back_end(backend, torch, draw, dtype):
    device = "cuda" if backend == "cuda" and torch.cuda.is_available() else "cpu"
    inputs = [draw(*shape, dtype=getattr(torch, dtype), device=device) for shape in [(40, 72), (72,), (72, 40)]]
    fused = pytile.fuse(lambda a, b, c: T.max(a - b, 0).T * c)
    with torch.no_grad():
        fused(*inputs)  # so that the quick path is ready
    a, b, c = exact = [each.detach().double().requires_grad_() for each in inputs]
    wanted = torch.autograd.grad((torch.maximum(a - b, a * 0).T * c).sum(), exact)
    for _ in range(2):
        got = torch.autograd.grad(fused(*inputs).sum(), inputs)
        torch.testing.assert_close(got, [each.to(inputs[0].dtype) for each in wanted])


@pytest.mark.parametrize(
    "function, points, slopes",
    [
        (lambda x: T.if_then_else(x > 0, T.sqrt(x), 0), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: T.if_then_else(x > 0, T.log(x.T).T, -x), [-1, 0, 4], [-1, -1, 0.25]),
        (lambda x: T.max(T.sqrt(x), 1), [-1, 1, 4], [0, 0.25, 0.25]),
        (lambda x: T.max(x, x), [1], [1]),
        (T.sigmoid, [-1000, 0, 1000], [0, 0.25, 0]),
        (lambda x: abs(x) + x**0 + 0 ** (x + 1), [0], [0]),
        (lambda x: T.floor(x) + x.astype("int32").astype("float32"), [1.5], [0]),
        (lambda x: x.astype("float16").astype("float64") * 3, [1.1], [3]),
        (lambda x: x * (T.reinterpret(x, "int32") < 0), [-2, 2], [1, 0]),
    ],
)
def test_awkward_points(interpret, torch, function, points, slopes):
    x, fused = torch.tensor(points, dtype=torch.float32, requires_grad=True), pytile.fuse(function)
    assert torch.autograd.grad(fused(x).sum(), x)[0].tolist() == slopes
    assert torch.func.jvp(fused, (x,), (torch.ones_like(x),))[1].tolist() == slopes


def test_what_is_not_used_gets_no_gradient_and_is_not_kept(interpret, torch, draw):
    a, b, unused = draw(3), draw(3), draw(3)
    hidden = a * 1
    first, _ = pytile.fuse(lambda a, b, unused: (a.T * 2, T.log(b - b)))(hidden, b, unused)
    hidden.zero_()
    first.sum().backward()
    assert (a.grad.tolist(), b.grad, unused.grad) == ([2] * 3, None, None)


def test_empty_arrays(interpret, torch, draw):
    x, bias = draw(0, 3), draw(3)
    pytile.fuse(lambda x, bias: x * bias)(x, bias).sum().backward()
    assert x.grad.shape == (0, 3) and bias.grad.tolist() == [0] * 3


@pytest.mark.parametrize("as_operator", [False, True])
def test_the_gradient_is_of_what_ran_forward(interpret, torch, draw, as_operator):
    x, scale = draw(2), 2
    fused = pytile.fuse(lambda x: x * scale)
    function = pytile.torch.custom_op(next(_names), fused) if as_operator else fused
    first = function(x)
    scale = 30
    (first + function(x)).sum().backward()
    assert x.grad.tolist() == [32, 32]


def test_a_changed_argument_is_noticed_or_harmless(interpret, torch, draw):
    x, fused, factors = draw(2), pytile.fuse(lambda x, y: x * y), np.full(2, 3.0)
    first, second = fused(x, factors), fused(x, torch_factors := torch.ones(2))
    factors[:], torch_factors[:] = 0, 0
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()


def test_a_float_made_of_bits_refuses_a_backward_pass(interpret, torch):
    x = torch.tensor([-2.0], requires_grad=True)
    y = pytile.fuse(lambda x: T.reinterpret(T.reinterpret(x, "int32") & 0x7FFF_FFFF, "float32") + x)(x)
    assert y.tolist() == [0]
    with pytest.raises(pytile.CompileError, match="custom_op.*detach") as caught:
        y.sum().backward()
    assert caught.value.loc.file == __file__


def test_function_transforms(interpret, torch, draw):
    def plain(x, bias, sin=torch.sin):
        return sin(x * bias).permute(1, 0), bias * bias

    fused, x, bias, func = pytile.fuse(lambda x, bias: plain(x, bias, T.sin)), draw(2, 3), draw(3), torch.func
    for use in [
        lambda f: func.vmap(f, (None, 1))(x, x.T),
        lambda f: func.vmap(func.vmap(f, (0, None)), (None, 0))(torch.stack([x, -x]), x),
        lambda f: func.jacrev(f, (0, 1))(x, bias),
        lambda f: func.jacfwd(f, (0, 1))(x, bias),
        lambda f: func.hessian(lambda bias: f(x, bias)[0].sum())(bias),
        lambda f: func.jacfwd(func.jacfwd(lambda bias: f(x, bias)[0].sum()))(bias),
        lambda f: func.vmap(func.grad(lambda bias: f(x, bias)[0].sum()))(x),
    ]:
        torch.testing.assert_close(use(fused), use(plain))


def test_modes_of_torch(interpret, torch, draw):
    from torch.utils.checkpoint import checkpoint

    fused, x = pytile.fuse(lambda x: x * x), draw(3)
    for use in [
        torch.compile(lambda x: fused(x + 0) + 0, backend="aot_eager"),
        lambda x: checkpoint(fused, x, use_reentrant=False),
        lambda x: checkpoint(fused, x, use_reentrant=True),
    ]:
        x.grad = None
        use(x).sum().backward()
        torch.testing.assert_close(x.grad, 2 * x)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not fused(x).requires_grad


def test_an_operator_needs_no_backward(interpret, torch, draw):
    def plain(x, bias, power: int = 3):
        return (x + bias).T ** power, x * 2, x > 0.5

    operator, inputs = pytile.torch.custom_op(next(_names), pytile.fuse(plain)), (draw(2, 3), draw(3))
    assert set(torch.library.opcheck(operator, inputs).values()) == {"SUCCESS"}
    compiled = torch.compile(lambda *xs: operator(*xs, 2)[:2], fullgraph=True, backend="aot_eager")
    for function, power, order in [(lambda *xs: operator(*xs)[:2], 3, 3), (compiled, 2, 1)]:
        expected = derivatives(torch, lambda *xs, power=power: plain(*xs, power)[:2], inputs, order)
        torch.testing.assert_close(derivatives(torch, function, inputs, order), expected)


def test_a_compiled_backward_pass_refuses_a_changed_definition(interpret, torch, draw):
    scale = 2
    operator = pytile.torch.custom_op(next(_names), pytile.fuse(lambda x: x * scale))
    y = torch.compile(lambda x: operator(x), fullgraph=True, backend="aot_eager")(draw(2))
    scale = 3
    with pytest.raises(pytile.CompileError, match="pass that as an argument"):
        y.sum().backward()


@pytest.mark.parametrize("in_python", [False, True])
def test_a_backward_that_is_a_fusion_has_a_derivative(interpret, torch, draw, in_python):
    slope, x = pytile.fuse(lambda dy, output: dy * output * math.log(2)), draw(3)
    backward = (lambda dy, output: slope(dy, output)) if in_python else slope
    operator = pytile.torch.custom_op(next(_names), pytile.fuse(lambda x: T.exp2(x)), backward)
    torch.testing.assert_close(derivatives(torch, operator, [x], 3), derivatives(torch, torch.exp2, [x], 3))


def test_results_of_another_library_do_not_cut_the_graph(interpret, torch):
    fused, ones, x = pytile.fuse(lambda a, b: a * b), np.ones(4, "float32"), torch.ones(4, requires_grad=True)
    with pytest.raises(pytile.ArgumentError, match=r"`b` requires grad.*b\.detach"):
        fused(ones, x)
    assert fused(x, ones).requires_grad and type(fused(ones, x.detach())) is np.ndarray
    with torch.no_grad():
        assert type(fused(ones, x)) is np.ndarray
