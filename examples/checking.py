"""How the workloads check themselves against torch in float64. Every element has a bound, and none may exceed it.

The bounds come from the arithmetic. Rounding to a format changes a value by at most its unit roundoff, so a sum whose
terms were rounded is off by at most that times the sum of the terms' magnitudes. A reference therefore evaluates its
formula a second time, on magnitudes. The rounding of the result itself is added here.
"""

import os

import torch

import pytile

HALF = 2.0**-11  # the unit roundoff of float16
SUM = 2.0**-18  # for work in float32: 64 roundoffs, since the errors of a long sum grow like the root of its length


def has_shared(kib):
    """Whether a block can have this much shared memory. That is 99 KB on most GPUs outside data centres."""
    return pytile.device_properties().shared_bytes >= kib * 1024


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


def matmul_reference(a, b):
    """a @ b, and its bound where the sums are in float32."""
    a, b = a.double(), b.double()
    return a @ b, SUM * (a.abs() @ b.abs())


def attention(q, k, v, causal=False):
    """softmax(q k^T / sqrt(size)) v, and its bound where the weights are rounded to float16."""
    score = q.double() @ k.double().mT * q.shape[-1] ** -0.5
    if causal:
        score += torch.full(score.shape[-2:], -torch.inf).triu(1)
    weight = score.softmax(-1)
    return weight @ v.double(), (HALF + SUM) * (weight @ v.double().abs())


def compare(results, expected):
    """Each result against its pair of value and bound. Returns the greatest error, as a fraction of its bound."""
    if isinstance(results, torch.Tensor):
        results, expected = [results], [expected]
    worst = 0.0
    for index, (got, (want, bound)) in enumerate(zip(results, expected, strict=True)):
        assert got.shape == want.shape, f"result {index} has the shape {tuple(got.shape)}, not {tuple(want.shape)}"
        if got.is_floating_point():
            limits = torch.finfo(got.dtype)
            bound = bound + limits.eps / 2 * (want.abs() + bound).clamp(min=limits.smallest_normal)
        error = (got.double() - want).abs()
        share = torch.where(got == want, 0, error / bound)
        wrong = ~(share <= 1)  # so that NaN is wrong
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{wrong.sum()} elements of result {index} are wrong, by up to {share.max():.3g} times their bound. "
                f"The first, at {at}, is {got[at].item()} and should be {want[at].item()}."
            )
        worst = max(worst, share.max().item())
    return worst


def check(kernel, reference, inputs, small, full):
    """Check a kernel at its small sizes, and on a GPU at its full sizes too."""
    on_gpu = torch.cuda.is_available() and os.environ.get("PYTILE_BACKEND", "cuda") == "cuda"
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        for sizes in [small, full] if on_gpu else [small]:
            arguments = inputs(**sizes)
            worst = compare(kernel(*arguments), reference(*arguments))
            print(f"{sizes}: the worst error is {worst:.2f} of its bound, so all elements match torch.")
