"""The options of pytile.ops.attention, and its gradients, against float64."""

from functools import partial

import numpy as np
import pytest
from inspection import remark_ids
from support import normal

import pytile
import pytile.language as T
from pytile import ops
from pytile.ops import _attention_backward, _attention_forward, _mod_tracing
from pytile.ops._attention_forms import Form
from pytile.target import DEFAULT

torch = pytest.importorskip("torch")

TOLERANCES = {"float16": 3e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-12}  # of the largest element


def reference(q, k, v, causal=False, scale=None, window=(None, None), align="start", layout="bhsd", **options):
    q, k, v = (x.double().transpose(1, 2) if layout == "bshd" else x.double() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    score = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    place = torch.meshgrid(*(torch.arange(n, device=q.device) for n in score.shape), indexing="ij")
    (i, j), (back, ahead), seen = place[2:], (window[0], 0 if causal else window[1]), torch.zeros_like(score).bool()
    rows, columns = [0, q.shape[2]], [0, k.shape[2]]
    if "offsets" in options:
        rows, columns = options["offsets"].tolist(), options.get("key_offsets", options["offsets"]).tolist()
    for top, bottom, left, right in zip(rows, rows[1:], columns, columns[1:]):
        lead = j - i - (right - bottom if align == "end" else left - top)
        within = (lead >= -(1e9 if back is None else back)) & (lead <= (1e9 if ahead is None else ahead))
        seen |= within & (top <= i) & (i < bottom) & (left <= j) & (j < right)
    seen &= options.get("mask_mod", lambda *_: True)(*place)
    score = options.get("score_mod", lambda score, *_: score)(score, *place).masked_fill(~seen, -torch.inf)
    is_empty = (score == -torch.inf).all(3)
    score = score.masked_fill(is_empty[..., None], 0)
    out, lse = (score.softmax(3) * ~is_empty[..., None]) @ v, score.logsumexp(3).masked_fill(is_empty, -torch.inf)
    return out.transpose(1, 2) if layout == "bshd" else out, lse


# Each case takes only one of the CPU back ends, to save time.
interpreted, emulated = (
    pytest.mark.parametrize("backend", [name, pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
    for name in ("interpret", "emulate")
)


@pytest.fixture
def tensor(backend):
    return partial(torch.tensor, device="cuda" if backend == "cuda" else "cpu")


def operands(tensor, dtype, batch, heads, key_heads, queries, keys, size, value_size):
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size)
    generator = np.random.default_rng(queries)
    return [tensor(generator.normal(size=(batch, *each))).to(getattr(torch, dtype)).requires_grad_() for each in shapes]


def check(inputs, learned=(), **options):
    """Both results, and the gradients that come through both."""
    tolerance, leaves = TOLERANCES[str(inputs[0].dtype)[6:]], [*inputs, *learned]
    got, want = ops.attention(*inputs, return_lse=True, **options), reference(*inputs, **options)
    seeds = [torch.tensor(normal(*each.shape)).to(each) for each in got]
    gradients = torch.autograd.grad(got, leaves, seeds)
    wanted = torch.autograd.grad(want, leaves, [each.double() for each in seeds])
    for name, ours, exact in zip(("out", "lse", "dq", "dk", "dv", *"abc"), (*got, *gradients), (*want, *wanted)):
        largest = exact.nan_to_num(neginf=0).abs().max().item() if exact.numel() else 0
        torch.testing.assert_close(ours.double(), exact.double(), rtol=0, atol=tolerance * largest, msg=name.__add__)
    return got


@emulated
def test_grouped_heads_in_a_window(tensor):
    check(operands(tensor, "float16", 1, 2, 1, 270, 300, 128, 128), window=(140, 3), align="end")


@interpreted
@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        ("float16", (1, 2, 1, 70, 70, 64, 64), {"causal": True, "scale": 0.2}),
        ("bfloat16", (1, 1, 1, 150, 70, 72, 40), {"causal": True, "align": "end", "deterministic": True}),
        ("float16", (1, 1, 1, 40, 40, 192, 128), {}),
        ("float32", (2, 1, 1, 37, 40, 7, 140), {"window": (5, None), "scale": -0.5}),
        ("float64", (1, 2, 1, 40, 33, 70, 3), {"causal": True, "deterministic": True}),
    ],
    ids=str,
)
def test_gradients(tensor, dtype, shape, options):
    check(operands(tensor, dtype, *shape), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "key_heads", "options"),
    [(128, 4, {}), (64, 16, {"window": (300, 0)}), (256, 4, {"causal": True})],
    ids=str,
)
def test_more_tiles_than_sms(size, key_heads, options):
    inputs = operands(partial(torch.tensor, device="cuda"), "bfloat16", 2, 16, key_heads, 1100, 1100, size, size)
    check(inputs, **options)
    runs = [torch.autograd.grad(ops.attention(*inputs, deterministic=True, **options).sum(), inputs) for _ in range(2)]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("by_function", [False, True])
def test_more_uneven_tiles_than_sms(by_function):
    """The first and the last tokens are in no sequence, and each block goes through a group of heads."""
    inputs = operands(partial(torch.tensor, device="cuda"), "float16", 2, 28, 14, 1100, 1100, 96, 96)
    edges = torch.tensor([140, 150, 700, 701, 960], device="cuda")
    documents = torch.bucketize(torch.arange(1100, device="cuda"), edges, right=True) % len(edges)

    def mask_mod(b, h, i, j):
        return (documents[i] == documents[j]) & (documents[i] > 0) & (j <= i + h)

    check(inputs, **{"mask_mod": mask_mod} if by_function else {"offsets": edges, "causal": True})


@interpreted
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_views_are_read_in_place(tensor, monkeypatch, layout):
    copied, dense = [], ops._attention.dense
    monkeypatch.setattr(ops._attention, "dense", lambda value, name: copied.append(name) or dense(value, name))
    packed = tensor(normal(2, 20, 3, 2, 32, dtype="float16"), requires_grad=True)
    out, _ = check([x if layout == "bshd" else x.transpose(1, 2) for x in packed.unbind(2)], layout=layout)
    assert out.is_contiguous() and set(copied) == {"lse", "dlse"}


@interpreted
@pytest.mark.parametrize(
    ("dtype", "offsets", "key_offsets", "options"),
    [
        ("float16", [0, 5, 5, 290, 291, 300], None, {"causal": True}),
        ("float32", [3, 40, 45, 45, 70], [0, 20, 20, 31, 90], {"window": (30, 2), "align": "end"}),
    ],
)
def test_packed_sequences(tensor, dtype, offsets, key_offsets, options):
    """The last four tokens are in no sequence."""
    options = options | ({"key_offsets": tensor(key_offsets, dtype=torch.int32)} if key_offsets else {})
    inputs = operands(tensor, dtype, 1, 1, 1, offsets[-1] + 4, (key_offsets or offsets)[-1] + 4, 32, 32)
    check(inputs, offsets=tensor(offsets), **options)


def check_isolation(inputs, edges, spoilt, **options):
    """Each sequence gets what it would alone, whatever the others and the last tokens, which are in none, hold."""
    tensors = [*(x.detach() for x in inputs), torch.ones_like(inputs[0][..., :1]) * inputs[2].detach().sin()[:, :1]]
    for each in tensors:
        each[:, :, edges[-1] :] = torch.nan
    for at, token, value in spoilt:
        tensors[at][:, :, token, 1] = value
    *inputs, dout = (x.requires_grad_() for x in tensors)
    out = ops.attention(*inputs, **options)
    got = out, *torch.autograd.grad(out, inputs, dout)
    assert all((each[:, :, edges[-1] :] == 0).all() for each in got)
    for start, end in zip(edges, edges[1:]):
        own = [x[:, :, start:end] for x in inputs]
        want = reference(*own)[0]
        for ours, exact in zip(got, (want, *torch.autograd.grad(want, own, dout[:, :, start:end].double()))):
            bound = TOLERANCES[str(out.dtype)[6:]] * max(exact.nan_to_num(0, 0, 0).abs().max().item(), 1)
            ours, exact = (x.double().nan_to_num(1e9, 1e9, 1e9) for x in (ours[:, :, start:end], exact))
            torch.testing.assert_close(ours, exact, rtol=0, atol=bound)


# In one sequence each: an element of q, k, v or the result's gradient.
SPOILT = [(2, 3, torch.inf), (0, 31, torch.nan), (1, 70, torch.nan), (3, 140, torch.nan)]
EDGES = [0, 9, 30, 34, 66, 72, 135, 141, 150]


@interpreted
def test_a_nan_stays_in_its_packed_sequence(tensor):
    inputs = operands(tensor, "float16", 1, 1, 1, 155, 155, 64, 64)
    check_isolation(inputs, EDGES, SPOILT, offsets=tensor(EDGES))


@interpreted
def test_a_nan_stays_in_its_document(tensor):
    documents = tensor(np.digitize(np.arange(155), EDGES))

    def mask_mod(b, h, i, j):
        return (documents[i] == documents[j]) & (i < EDGES[-1])

    inputs = operands(tensor, "float32", 1, 1, 1, 155, 155, 8, 140)
    check_isolation(inputs, EDGES, SPOILT, mask_mod=mask_mod, deterministic=True)


@emulated
def test_offsets_that_are_not_checked_do_no_harm(tensor, monkeypatch):
    """As on a GPU. The emulator faults at an access outside a tensor, or to scratch that nothing wrote."""
    monkeypatch.setattr(ops._attention, "_checked_offsets", lambda offsets, *_: [ops._attention.dense(offsets, "")] * 2)
    inputs = operands(tensor, "float16", 1, 1, 1, 150, 150, 32, 32)
    out = ops.attention(*inputs, True, offsets=tensor([-(2**62), 140, 20, 2**40, -7, 149, 2**31]))
    assert all(each.isfinite().all() for each in (out, *torch.autograd.grad(out.sum(), inputs)))


@emulated
def test_a_soft_cap_and_a_mask_of_documents(tensor):
    """The queries of document 0 see nothing."""
    documents = tensor([[1] * 20 + [2] * 270 + [0] * 10, [0] * 140 + [1] * 160])
    check(
        operands(tensor, "float16", 2, 1, 1, 300, 300, 32, 32),
        causal=True,
        score_mod=lambda score, b, h, i, j: 2 * torch.tanh(score / 2),
        mask_mod=lambda b, h, i, j: (documents[b, i] == documents[b, j]) & (documents[b, i] > 0),
    )


@interpreted
def test_captured_tensors_get_gradients(tensor):
    table, gain = (tensor(each, requires_grad=True) for each in (normal(2, 80, dtype="float64"), np.float64(1.5)))

    def score_mod(score, b, h, i, j):
        kept = torch.where(score > 0, score.clamp(min=1e-9).sqrt(), torch.sigmoid(score) ** 2)
        return torch.where(i % 7 != 3, gain * kept + table[h, i - j], -torch.inf)

    inputs = operands(tensor, "float64", 1, 2, 1, 40, 35, 8, 8)
    check(inputs, [table, gain], score_mod=score_mod, mask_mod=lambda b, h, i, j: (j < 32) == (h == 0))
    with pytest.raises(pytile.ArgumentError, match="no fixed order"):
        ops.attention(*inputs, score_mod=score_mod, deterministic=True).sum().backward()


def test_the_slopes_of_all_the_functions(interpret):
    inputs = operands(torch.tensor, "float64", 1, 2, 1, 3, 4, 4, 4)
    names = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf sin cos tan asin acos atan sinh cosh asinh atanh floor"
    half = torch.tensor(0.5, dtype=torch.float64)

    def score_mod(score, b, h, i, j):
        x, y = 0.1 + 0.8 * score.sigmoid(), (i - j).to(score.dtype)
        terms = [getattr(torch, name)(x) for name in names.split()]
        terms += [
            x**x,
            2**-x,
            half - x,
            half / x,
            1 / x,
            x % 0.3,
            x.ceil(),
            torch.atan2(x, y),
            abs(score),
            score.relu(),
        ]
        terms += [torch.max(x, half), x.minimum(y), score.clamp(-1, 0.5), half.where(j > 1, x), x.where(j > 1, score)]
        return sum(terms) / 8 + score.masked_fill(torch.logical_or(i == j, ~(h > 0)), -1.5).square()

    check(inputs, score_mod=score_mod)


@interpreted
def test_hidden_tiles_are_not_read(tensor):
    q, k, v = (x.detach() for x in operands(tensor, "float32", 1, 1, 1, 40, 96, 8, 8))
    want = reference(q, k, v, mask_mod=(mask := lambda b, h, i, j: j // 32 != 1))[0]
    v[:, :, 32:64] = torch.nan
    torch.testing.assert_close(ops.attention(q, k, v, mask_mod=mask), want.float())


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 3, 0, 8, 8), (1, 1, 1, 0, 3, 8, 8), (0, 1, 1, 3, 3, 8, 8), (1, 1, 1, 3, 3, 8, 0)]
)
def test_empty_arrays(interpret, shape):
    check(operands(torch.tensor, "float32", *shape))


SLOPES = np.array([0.5, -0.25])


def alibi(score, b, h, i, j):
    return score + SLOPES[h] * abs(i - j)


def test_functions_of_numpy_arrays(interpret):
    """They reach arrays through globals, closures, defaults and each other, and are run again at each call."""
    q, k, v = normal(3, 1, 2, 9, 8, dtype="float64")
    allowed, cap = normal(9, 9) > -1, 3.0

    def score_mod(*arguments):
        return cap * T.tanh(np.where(arguments[3] > 2, alibi(*arguments), 0) / cap)

    for cap in (3.0, 1.0):
        got = ops.attention(q, k, v, score_mod=score_mod, mask_mod=lambda b, h, i, j, table=allowed: table[i][j])
        i, j = np.indices((9, 9))
        score = alibi(q @ k.swapaxes(2, 3) / 8**0.5, 0, np.arange(2)[:, None, None], i, j)
        weight = np.exp(cap * np.tanh(np.where(i > 2, score, 0) / cap)) * allowed
        np.testing.assert_allclose(got, weight / weight.sum(3, keepdims=True) @ v, atol=1e-12)


def test_it_compiles_into_one_graph(interpret):
    from torch.nn.attention.flex_attention import and_masks

    def model(q, k, v, cap, bias, documents, run=ops.attention):
        def score_mod(score, b, h, i, j):
            return cap * torch.tanh(score / cap) + bias[h, j]

        mask_mod = and_masks(lambda b, h, i, j: documents[i] == documents[j], lambda b, h, i, j: i + 3 >= j)
        return run(q, k, v, scale=1 / cap, window=(4, None), score_mod=score_mod, mask_mod=mask_mod, return_lse=True)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, cap in (9, 2.0), (12, 3.0):
        inputs = operands(torch.tensor, "float64", 1, 2, 1, length, length, 8, 8)
        bias = torch.tensor(normal(2, length, dtype="float64"), requires_grad=True)
        rest = cap, bias, torch.arange(length) // 6
        got, want = compiled(*inputs, *rest)[0], model(*inputs, *rest, reference)[0]
        torch.testing.assert_close(*([x, *torch.autograd.grad(x.sin().sum(), [*inputs, bias])] for x in (got, want)))


def test_the_operator_passes_opcheck(interpret):
    inputs = operands(torch.tensor, "float32", 1, 2, 2, 2, 2, 4, 6)
    options = 0.5, 1, 0, False, True, False, "load 0 %2;add %0 %5", ""
    arguments = *inputs, torch.tensor([0, 2]), None, [torch.ones(2, requires_grad=True)], *options
    assert set(torch.library.opcheck(torch.ops.pytile.attention.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 3}, "`window` must be a pair"),
        ({"window": (-1, 0)}, "at least 0"),
        ({"align": "left"}, "`align`"),
        ({"layout": "sbhd"}, "`layout`"),
        ({"scale": np.nan}, "`scale` must be finite"),
        ({"offsets": np.array([0, 3, 2, 4])}, "never decrease"),
        ({"offsets": np.array([0, 5])}, "from 0 to 4"),
        ({"offsets": np.array([0.0, 4.0])}, "int32 or int64"),
        ({"key_offsets": np.array([0, 4])}, "needs `offsets`"),
        ({"offsets": np.array([0, 4]), "key_offsets": np.array([0, 2, 4])}, "shape of `offsets`"),
        ({"score_mod": 3}, "must be a function of score, b"),
        ({"mask_mod": lambda b, h, i, j: i > 0 and j > 0}, "cannot branch"),
        ({"mask_mod": lambda b, h, i, j: None}, "not NoneType"),
        ({"score_mod": lambda score, *_: np.sum(score)}, "cannot use `sum`"),
        ({"score_mod": lambda score, b, h, i, j, held={"": SLOPES}: held[""][h]}, "as a variable or a default"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(pytile.Error, match=message):
        ops.attention(*normal(3, 1, 1, 4, 8), **options)


def test_the_kernels_overlap_and_do_not_spill_on_hopper(interpret, monkeypatch):
    monkeypatch.setenv("PYTILE_ARCH", "sm_90a")
    cap = _mod_tracing.trace(lambda score, *_: 50 * T.tanh(score / 50), "score_mod", 5, [])
    form = Form(T.bfloat16, 128, 128, 4, True, (True, True))
    capped = form._replace(score_mod=cap, scales_first=True)
    forward = _attention_forward.forward_kernel(
        capped, _attention_forward.choose_plan(capped, 4096, True, DEFAULT), True
    )
    backward = _attention_backward.backward_kernel(
        form, _attention_backward.choose_plan(form, False, 1, 4096, 132, DEFAULT), ()
    )
    for kernel, remarks in (forward, {"overlap", "ping-pong"}), (backward, {"tma", "wgmma"}):
        assert remarks <= set(remark_ids(kernel))
        assert all(used[1:] == (0, 0, 0, ()) for used in kernel.resources().values())


@interpreted
@pytest.mark.parametrize(
    "score_mod",
    [
        lambda score, *_: score,
        lambda score, *_: (2 * score, score + 1)[0],
        lambda score, b, h, i, j: score % 0.7 + score.floor() + score.copysign(j - 1.5),
    ],
    ids=["identity", "an unused last step", "flat slopes"],
)
def test_gradients_of_plain_functions(tensor, score_mod):
    check(operands(tensor, "float32", 1, 1, 1, 3, 4, 4, 2), score_mod=score_mod)


@emulated
def test_gradients_of_a_row_that_is_filled_with_a_huge_score(tensor):
    inputs = operands(tensor, "float16", 1, 1, 1, 3, 70, 64, 64)
    options = {"score_mod": lambda score, b, h, i, j: score.masked_fill(j >= i, -1e30)}
    got, want = ops.attention(*inputs, **options), reference(*inputs, **options)[0]
    for ours, exact in zip(*(torch.autograd.grad(each.sum(), inputs) for each in (got, want))):
        torch.testing.assert_close(ours, exact, rtol=0, atol=5e-3)
