"""Fusions and pytile.ops inside JAX's transformations, against the same functions written in jax.numpy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ints, normal

import pytile
import pytile.language as T
from pytile import ops

jax = pytest.importorskip("jax", minversion="0.10")
jnp, lax = jax.numpy, jax.lax

QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
OFFSETS, LABELS = np.array([0, 2, 5], "int32"), np.array([1, -100, 4], "int32")


@pytest.fixture(autouse=True, params=["interpret", pytest.param("cuda", marks=pytest.mark.gpu)])
def _backend(request, monkeypatch):
    """The emulator and the verifier would only repeat the tests of these kernels."""
    monkeypatch.setenv("PYTILE_VERIFY", "0")
    monkeypatch.setenv("PYTILE_BACKEND", request.param)
    with jax.default_matmul_precision("highest"):
        yield


@pytile.fuse
def gated(x, bias):
    return T.if_then_else(x > 0, T.sqrt(x) * bias, T.tanh(x + bias)).T


def plain_gated(x, bias):
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)) * bias, jnp.tanh(x + bias)).T


def plain_norm(x, weight, bias, residual):
    x = x + residual
    return jax.nn.standardize(x, epsilon=1e-5, algorithm="stable") * weight + bias, x


def plain_loss(x):
    return -jax.nn.log_softmax(x)[[0, 2], [1, 4]].mean()


def plain_recurrence(a, b):
    return lax.scan(lambda h, step: (step[0] * h + step[1],) * 2, jnp.zeros(a.shape[1:]), (a, b))[1]


def plain_attention(q, k, v, slopes):
    scores = q @ k.mT / q.shape[-1] ** 0.5 * slopes[:, None, None]
    return jax.nn.softmax(jnp.where(np.tri(q.shape[2], dtype=bool), scores, -jnp.inf)) @ v


def attention(q, k, v, slopes):
    return ops.attention(q, k, v, True, score_mod=lambda score, b, h, i, j: score * slopes[h])


def in_parts(function, x):
    return jnp.concatenate([function(x[:, :2], 1), function(x[:, 2:], 1)], 1)


# Ours, the reference, and the arguments' shapes.
CASES = {
    "fusion": (gated, plain_gated, [(3, 5), (5,)]),
    "cumsum": (lambda x: ops.cumsum(x, -1, True), lambda x: lax.cumsum(x, 1, True), [(3, 5)]),
    "cumprod": (lambda x: ops.cumprod(x, 1, offsets=OFFSETS), lambda x: in_parts(jnp.cumprod, x), [(3, 5)]),
    "cummax": (lambda x: ops.cummax(x, 1), lambda x: lax.cummax(x, 1), [(3, 5)]),
    "logcumsumexp": (lambda x: ops.logcumsumexp(x, 0), lambda x: jnp.log(jnp.exp(x).cumsum()), [(5,)]),
    "recurrence": (lambda a, b: ops.linear_recurrence(a, b, 0), plain_recurrence, [(5,)] * 2),
    "softmax": (lambda x: ops.softmax(x, 0), lambda x: jax.nn.softmax(x, 0), [(3, 5)]),
    "norm": (lambda x, w, b, r: ops.layer_norm(x, w, b, residual=r), plain_norm, [(3, 5), (5,), (5,), (3, 5)]),
    "loss": (lambda x: ops.cross_entropy(x, LABELS), plain_loss, [(3, 5)]),
    "topk": (lambda x: ops.topk(x, 2).values, lambda x: lax.top_k(x, 2)[0], [(3, 5)]),
    "matmul": (
        lambda a, b, bias: ops.matmul(a, b.T, bias=bias, epilogue=T.tanh),
        lambda a, b, bias: jnp.tanh(a @ b.T + bias),
        [(3, 4), (5, 4), (5,)],
    ),
    "scaled": (lambda a, b, s: ops.matmul(a, b, scale_a=s), lambda a, b, s: a * s @ b, [(3, 4), (4, 5), (3, 1)]),
    "grouped": (
        lambda a, b: ops.grouped_matmul(a, b, OFFSETS),
        lambda a, b: jnp.concatenate([a[:2] @ b[0], a[2:] @ b[1]]),
        [(5, 4), (2, 4, 3)],
    ),
    "attention": (attention, plain_attention, [*[(1, 2, 4, 16)] * 3, (2,)]),
}


def energy(function):
    return lambda *args: sum(jnp.sin(each).sum() for each in jax.tree.leaves(function(*args)))


def gradients(function):
    return lambda *args: jax.value_and_grad(energy(function), range(len(args)))(*args)


def compare(transform, ours, theirs, args):
    got, expected = (
        jax.tree.leaves(jax.jit(transform(each), compiler_options=QUICKLY)(*args)) for each in (ours, theirs)
    )
    for a, b in zip(got, expected, strict=True):
        assert a.dtype == b.dtype
        assert_allclose(a, b, rtol=2e-4, atol=2e-4)


def arguments(shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, "float32") for shape in shapes]


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_of_a_batch(name, request):
    """Only the first argument has the batch, at its end."""
    if name in ("logcumsumexp", "recurrence", "softmax", "grouped") and not request.node.get_closest_marker("gpu"):
        pytest.skip("it asks nothing of JAX that the others do not")
    ours, theirs, (first, *others) = CASES[name]
    axes = -1, *[None] * len(others)
    compare(lambda f: gradients(jax.vmap(f, axes)), ours, theirs, arguments([(*first, 2), *others]))


@pytest.mark.parametrize("name", ["scaled"])
def test_a_batch_of_gradients(name):
    ours, theirs, shapes = CASES[name]
    compare(lambda f: jax.vmap(gradients(f)), ours, theirs, arguments([(2, *shape) for shape in shapes]))


@pytest.mark.parametrize("name", ["fusion", "loss"])
def test_second_derivatives(name):
    ours, theirs, shapes = CASES[name]
    compare(lambda f: gradients(gradients(f)), ours, theirs, arguments(shapes))


def test_a_fusion_has_forward_mode_and_works_outside_jit():
    x, bias = map(jnp.asarray, arguments([(3, 5), (5,)]))
    assert_allclose(*(jax.jacfwd(f, 1)(x, bias) for f in (gated, plain_gated)), atol=1e-5)


def test_a_batch_is_one_launch_and_a_transposed_weight_is_read_in_place():
    x, weight = ints(6, 4), ints(5, 4)
    function = jax.jit(jax.grad(lambda w, x: jax.vmap(lambda row: ops.matmul(row, w.T))(x).var(), (0, 1)))
    text = function.lower(weight, x).compile().as_text()
    assert text.count('custom_call_target="pytile"') == 3
    assert "f32[6,4,5]" not in text and "f32[4,5]" not in text


def test_those_without_a_gradient():
    x, pages = ints(2, 8), normal(2, 4, 1, 16)
    table, lengths = np.array([[1, 0]], "int32"), np.array([6], "int32")

    def function(x, pages):
        sums, peaks = ops.associative_scan((x, x), 1, lambda s, p, t, q: (s + t, T.max(p, q)))
        return sums, peaks, ops.paged_attention(pages[0, :1], pages, pages, table, lengths)

    for got, expected in zip(jax.jit(function)(x, pages), function(x, pages), strict=True):
        assert_allclose(got, expected, atol=1e-6)
    sparse = np.tile(np.array([0, 1, 2, 0], "float16"), (2, 4))
    assert_array_equal(jax.jit(ops.compress_sparse)(sparse)[0], [[1, 2] * 4] * 2)
    assert_array_equal(jax.grad(lambda x: function(x, pages)[0].sum())(x), [range(8, 0, -1)] * 2)
    with pytest.raises(pytile.ArgumentError, match="paged_attention has no gradient.*stop_gradient"):
        jax.grad(lambda pages: function(x, pages)[2].sum())(pages)
    with pytest.raises(pytile.ArgumentError, match="`weight` of cross_entropy has no gradient"):
        jax.eval_shape(jax.grad(lambda w: ops.cross_entropy(x, LABELS[:2], w)), x[0])


def test_sums_of_integers_cannot_be_checked_for_overflow():
    x = ints(9, dtype="int32")
    assert_array_equal(jax.jit(lambda x: ops.cumsum(x > 0, 0))(x), (x > 0).cumsum())
    assert_array_equal(jax.jit(lambda x: ops.cumsum(x, 0, dtype=x.dtype))(x), x.cumsum())
    with pytest.raises(pytile.ArgumentError, match='may overflow int32.*dtype="int32"'):
        jax.eval_shape(lambda x: ops.cumsum(x, 0), x)
    constant = jnp.asarray(x)
    assert_array_equal(jax.jit(lambda: ops.cumsum(constant, 0))(), x.cumsum())


@pytest.mark.parametrize("_backend", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_training_step_on_tensor_cores():
    def model(matmul, attend):
        def layer(x, weight):
            q = matmul(x, weight.T).reshape(2, 128, 2, 64)
            return attend(q, q, q)

        return jax.jit(gradients(layer))

    x, weight = (jnp.asarray(each * 0.3, "bfloat16") for each in arguments([(256, 128), (128, 128)]))
    ours = model(ops.matmul, lambda *qkv: ops.attention(*qkv, True, layout="bshd"))(x, weight / 4)
    plain = model(jnp.matmul, lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True))
    with jax.default_device(jax.devices("cpu")[0]):  # where XLA does not stop to tune its GEMMs
        theirs = plain(np.asarray(x, "float32"), np.asarray(weight, "float32") / 4)
    for a, b in zip(*jax.device_get([ours[1], theirs[1]]), strict=True):
        assert a.dtype == x.dtype and np.linalg.norm(a - b) < 0.03 * np.linalg.norm(b)

    a, b, bias = ints(3, 256, 128, dtype="float16"), ints(128, 256, dtype="float16"), ints(3, 256)
    products = jax.vmap(lambda a, bias: ops.matmul(a, b, bias=bias, out_dtype="float32"))  # one more axis of its grid
    assert_array_equal(jax.jit(products)(a, bias), a.astype("float32") @ b + bias[:, None])
