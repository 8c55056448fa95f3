"""The gradients of recurrences, products and packed scans, against loops in float64; and torch.compile."""

import math

import pytest
from support import normal

import pytile
import pytile.language as T
from pytile import ops

OFFSETS = [0, 0, 3, 4, 4, 7]


def looped(torch, step, inputs, reverse):
    """`step(state, *elements)` down axis 0. A sequence starts with the last input's element."""
    results = {}
    for t in range(OFFSETS[-1])[:: -1 if reverse else 1]:
        is_first, elements = t + reverse in OFFSETS, [each[t] for each in inputs]
        results[t] = elements[-1] if is_first else step(results[t + (1 if reverse else -1)], *elements)
    return torch.stack([results[t] for t in sorted(results)])


@pytest.fixture
def device(backend, torch):
    if backend == "emulate":
        pytest.skip("test_recurrences.py runs these kernels there")
    return "cuda" if backend == "cuda" else "cpu"


@pytest.mark.parametrize(
    "name, step, reverse",
    [
        ("linear_recurrence", lambda h, a, b: a * h + b, False),
        ("linear_recurrence", lambda h, a, b: a * h + b, True),
        ("cumprod", lambda y, x: y * x, True),
        ("logcumsumexp", lambda y, x: y.logaddexp(x), False),
        ("cumsum", lambda y, x: y + x, False),
        ("cummax", lambda y, x: y.maximum(x), False),
    ],
)
def test_two_orders_over_packed_sequences(torch, device, name, step, reverse):
    count, offsets = step.__code__.co_argcount - 1, torch.tensor(OFFSETS, device=device)
    inputs = [torch.tensor(each, device=device) for each in normal(count, 7, 3, dtype="float64")]
    inputs[0][1, 0] = inputs[0][5, 1] = 0
    inputs[0][4:6, 2] *= name != "cumprod"

    def derivatives(result):
        plain = torch.autograd.grad(result.sin().sum(), inputs, retain_graph=True)
        first = torch.autograd.grad(result.sin().sum(), inputs, create_graph=True)
        return result, plain, first, torch.autograd.grad(sum(each.sin().sum() for each in first), inputs)

    got = getattr(ops, name)(*[each.requires_grad_() for each in inputs], 0, reverse, offsets=offsets)
    torch.testing.assert_close(derivatives(got), derivatives(looped(torch, step, inputs, reverse)))


@pytest.mark.parametrize(
    "name, x, dy, expected",
    [
        ("cumprod", [2, 0, 3, 0, 5], [1] * 5, [1, 8, 0, 0, 0]),
        ("cumprod", [2, math.inf, 3, 1, 1], [1] * 5, [math.inf, 20, math.inf, math.inf, math.inf]),
        ("cumprod", [2, 3, math.inf, 1, 1], [0, 1, 0, 0, 0], [3, 2, 0, 0, 0]),
        ("cumprod", [0, 0, 1e30, 1e30, 1e30], [1] * 5, [1, 0, 0, 0, 0]),
        ("logcumsumexp", [-math.inf, -math.inf, 0, -math.inf, 0], [1] * 5, [0, 0, 2.5, 0, 0.5]),
        ("logcumsumexp", [0, math.inf, 1, math.inf, 1], [1] * 5, [1, 2, 0, 2, 0]),
    ],
)
def test_zeros_and_infinities(torch, device, name, x, dy, expected):
    x, dy, expected = (torch.tensor(each, dtype=torch.float32, device=device) for each in (x, dy, expected))
    torch.testing.assert_close(*torch.autograd.grad(getattr(ops, name)(x.requires_grad_(), 0), x, dy), expected)


def test_narrow_floats_get_the_gradient_of_unrounded_results(torch, device):
    x = (torch.tensor(normal(5), device=device) + 300).bfloat16().requires_grad_()
    got, expected = (torch.autograd.grad(y.sum(), x) for y in (ops.logcumsumexp(x, 0), x.double().logcumsumexp(0)))
    torch.testing.assert_close(got, expected)


def test_they_compile_into_one_graph(torch, device):
    def model(a, b, offsets, combine):
        sums = ops.associative_scan(b, 0, combine, offsets=offsets)
        h = ops.linear_recurrence(a, b, 0, offsets=offsets)
        return (ops.logcumsumexp(h, 0, offsets=offsets) * sums + ops.cumprod(a, 0, True, offsets=offsets)).sum()

    def adding(extra):
        return lambda earlier, later, extra=extra: earlier + later + extra

    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    inputs = [torch.tensor(each, device=device, requires_grad=True) for each in normal(2, 7, 3, dtype="float64")]
    for extra in (0, 1):
        results = [each(*inputs, torch.tensor(OFFSETS, device=device), adding(extra)) for each in (compiled, model)]
        torch.testing.assert_close(*[(each, torch.autograd.grad(each, inputs)) for each in results])


def test_a_users_function_has_the_gradient_of_its_loop(torch, device):
    def combine(a1, b1, seen1, a2, b2, seen2):
        return a1 * a2, T.where(seen2, b2, a2 * b1 + b2), seen1 | seen2

    def step(state, element):
        (a1, b1, _), (a2, b2, seen) = state, element
        return torch.stack([a1 * a2, torch.where(seen > 0, b2, a2 * b1 + b2), seen])

    a, b, seen = (torch.tensor(each, device=device) for each in normal(3, 7, 3, dtype="float64"))
    inputs, seen = (a.requires_grad_(), b.requires_grad_()), seen > 0.5
    got = ops.associative_scan((a, b, seen), 0, combine, True, offsets=torch.tensor(OFFSETS, device=device))
    want = looped(torch, step, [torch.stack([a, b, seen.double()], 1)], True).unbind(1)
    torch.testing.assert_close(*[torch.autograd.grad((y[0] + y[1].sin()).sum(), inputs) for y in (got, want)])


def test_the_gradient_is_that_of_the_function_as_it_was(torch, device):
    x, gain = torch.ones(3, device=device, requires_grad=True), 0
    y = ops.associative_scan(x, 0, lambda a, b: a + b + gain * a * b)
    gain = 1
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [3, 2, 1]
    with pytest.raises(pytile.ArgumentError, match="`offsets`"):
        ops.cumsum(x, 0, offsets=[0, 5])
