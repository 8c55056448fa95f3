"""Kernels inside jax.jit. Where JAX has a GPU, a CPU back end works on copies of XLA's buffers."""

import kernels
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ints, run_python

import pytile
import pytile.language as T

jax = pytest.importorskip("jax", minversion="0.10")
jnp = jax.numpy


@pytile.kernel
def scaled(x, factor: T.float32 = 2.0):
    n = T.dynamic("n")
    x: T.Tensor((n,), "float32")
    y, twice = T.empty((n,), "float32"), factor * 2
    with T.Kernel(T.ceildiv(n, 64), threads=32) as block:
        for i in T.Parallel(64):
            y[block * 64 + i] = x[block * 64 + i] * twice / 2
    return y


@pytile.kernel
def add_reversed(x, y):
    with T.Kernel(1, threads=1):
        for i in range(x.shape[0]):
            y[i] += x[x.shape[0] - 1 - i]


@pytile.kernel
def total_and_rest(x):
    """Two launches, with scratch of a dtype that JAX does not hold."""
    sums = T.alloc_global((2,), "int64")
    total, rest = T.empty((), "int32"), T.empty(x.shape, "int32")
    with T.Kernel(2, threads=32) as half:
        part = T.alloc_var("int64")
        for i in range(half, x.shape[0], 2):
            part += x[i]
        sums[half] = part
    with T.Kernel(1, threads=32):
        total[()] = sums[0] + sums[1]
        for i in T.Parallel(x.shape[0]):
            rest[i] = sums[0] + sums[1] - x[i]
    return total, rest


@pytile.kernel
def first(x, count: T.int32):
    y = T.empty((count,), x.dtype)
    with T.Kernel(count, threads=32) as block:
        y[block] = x[block]
    return y


@pytile.kernel
def head(x, count: int):
    return T.empty((count,), x.dtype)


def test_a_kernel_is_one_custom_call_among_xlas_own_work(backend):
    x, function = ints(100), jax.jit(lambda x: scaled(scaled(x + 1), 3.0) - 1)
    assert_array_equal(function(x), (x + 1) * 6 - 1)
    assert function.lower(x).as_text().count("custom_call @pytile") == 2
    assert jax.jit(scaled)(x[:0]).shape == (0,)


def test_traced_scalars_are_loaded_on_the_device(backend):
    x, function = ints(100), jax.jit(lambda x, factor: scaled(x, factor + 1))
    for factor in (0.5, 4, np.float16(2)):
        assert_array_equal(function(x, factor), x * (factor + 1))
    steps = jax.jit(lambda x: jax.lax.fori_loop(1, 5, lambda i, x: scaled(x, i), x))
    assert_array_equal(steps(x), x * 24)
    assert_array_equal(scaled(jnp.asarray(x), jnp.float32(3)), x * 3)


def test_written_arguments_are_refs(backend):
    def function(x):
        x = x * 2
        y = jax.new_ref(x)  # XLA must not give the two one buffer
        add_reversed(x, y)
        return y[...]

    x = ints(4096 if backend == "cuda" else 9)
    assert_array_equal(jax.jit(function)(x), 2 * (x + x[::-1]))
    assert_array_equal(function(jnp.asarray(x)), 2 * (x + x[::-1]))


def test_one_ref_for_two_parameters_is_one_array(backend):
    kernel = pytile.compile(kernels.write_then_read())
    expected = [ints(64, dtype="int32"), np.zeros(64, "int32")]
    refs = [jax.new_ref(jnp.asarray(each)) for each in expected]
    kernel(expected[0], *expected)
    jax.jit(lambda: kernel(refs[0], *refs))()
    assert_array_equal([ref[...] for ref in refs], expected)


def test_several_launches_and_scratch(backend):
    x = ints(7, dtype="int32")
    total, rest = jax.jit(total_and_rest)(x)
    assert total == x.sum() and (rest == x.sum() - x).all()


@pytest.fixture
def launches(monkeypatch):
    """The number of calls that XLA's handlers have made."""
    from pytile.xla import sites

    made, addresses = [], sites.Runner._addresses
    monkeypatch.setattr(sites.Runner, "_addresses", lambda *args: [made.append(0) or x for x in addresses(*args)])
    return made.__len__


def test_vmap_is_another_axis_of_the_grid(backend, launches):
    x, factors = ints(2, 3, 2, 7), ints(2)  # the third batch shares the grid's z
    function = jax.vmap(jax.vmap(jax.vmap(scaled, (0, 0)), (0, None)), (0, None))
    assert_array_equal(jax.jit(function)(x, factors), x * factors[:, None])
    whole = ints(3, 7, dtype="int32")
    assert_array_equal(jax.vmap(total_and_rest, 1)(jnp.asarray(whole.T))[1], whole.sum(1, keepdims=True) - whole)
    assert launches() == 2


def test_vmap_of_a_kernel_that_needs_the_whole_gpu(backend, launches):
    @pytile.kernel
    def centre(x, y):
        total = T.alloc_global((1,), "float32")
        with T.Kernel(2, threads=32) as block:
            for step in range(x.shape[0]):
                if block == 0:
                    total[0] = x[step]
                T.sync_grid()
                for i in T.Parallel(4):
                    y[block * 4 + i] -= total[0]
                T.sync_grid()

    def function(x, y):
        centre(x, y := jax.new_ref(y))
        return y[...]

    x, y = ints(2, 2), ints(3, 7)  # rows of 28 bytes need the unaligned variant
    got = jax.jit(jax.vmap(jax.vmap(function, (None, 0)), (0, None)))(x, y)
    assert_array_equal(got, y - x.sum(1)[:, None, None])
    assert launches() == 6


def test_many_calls_in_a_row(backend):
    """Enough for XLA to make a CUDA graph of them, and to replay it on other buffers."""

    @jax.jit
    def function(x, factor):
        for _ in range(6):
            x = scaled(x, factor) + 1
        return x

    inputs = [jnp.full(100, value, "float32") for value in range(4)]
    results = [function(x, 2.0) for x in inputs * 2]
    assert [y.tolist() for y in results] == [[value * 64 + 63] * 100 for value in range(4)] * 2


def test_constants_beside_tracers(interpret):
    x, kernel = ints(6, 4), pytile.compile(kernels.strided_copy())

    @jax.jit
    def function(y, constant=jnp.asarray(x[0])):  # noqa: B008
        kernel(x[::-2].T, ref := jax.new_ref(y))
        return ref[...], scaled(constant)

    copied, doubled = function(np.zeros((4, 3), "float32"))
    assert_array_equal(copied, x[::-2].T)
    assert_array_equal(doubled, x[0] * 2)


def test_a_tuned_kernel_searches_on_made_up_arrays(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTILE_TUNING_DIR", str(tmp_path))

    @pytile.autotune([{"block": 16}, {"block": 32}], ref_prog=lambda x, factor: jnp.multiply(x, factor), rep=1)
    @pytile.kernel
    def tuned(x, factor: T.float32, block=16):
        y = T.empty(x.shape, x.dtype)
        with T.Kernel(2, threads=32) as bx:  # which is too few for the smaller block
            for i in T.Parallel(block):
                y[bx * block + i] = x[bx * block + i] * factor
        return y

    x = ints(64)
    assert_array_equal(jax.jit(lambda x, factor: tuned(x, factor=factor))(x, 3.0), x * 3)


def test_a_users_own_gradient(backend):
    @jax.custom_vjp
    def times(x, factor):
        return scaled(x, factor)

    times.defvjp(lambda x, factor: (times(x, factor), (x, factor)), lambda own, d: (scaled(d, own[1]), d @ own[0]))
    x, factors = ints(3, 8), ints(3)
    dx, dfactors = jax.jit(jax.vmap(jax.grad(lambda *args: times(*args).sum(), (0, 1))))(x, factors)
    assert_array_equal(dx, np.broadcast_to(factors[:, None], x.shape))
    assert_allclose(dfactors, x.sum(1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: add_reversed(x, x), r"`y` is immutable .* jax.new_ref\(y\)"),
        (lambda x: first(x, x.argmax()), "tracing `count`, but the host needs .*static_argnames"),
        (lambda x: first(x, x[0]), "`count` has type int32, which may not hold the float32"),
        (lambda x: head(x, x.argmax()), "`count` is a static argument, but JAX is tracing it"),
        (lambda x: scaled(x, x), "`factor` is a scalar"),
        (lambda x: scaled(x.astype("float16")), "`x` must have dtype float32"),
        (lambda x: add_reversed(np.ones(4), jax.new_ref(x)), "`x` has dtype float64.*jax_enable_x64"),
        (jax.grad(lambda x: scaled(x).sum()), "(?s)differentiating the kernel scaled.*custom_vjp.*def scaled"),
    ],
)
def test_what_cannot_work_is_refused_while_tracing(interpret, function, message):
    with pytest.raises(pytile.ArgumentError, match=message):
        jax.eval_shape(function, ints(4))


def test_no_gradient_is_asked_of_a_kernel_that_none_passes(interpret):
    def function(x):
        return (scaled(jax.lax.stop_gradient(x)) * x).sum() * total_and_rest(x)[0]

    assert_array_equal(jax.grad(function)(jnp.ones(4)), [8] * 4)


def test_prints_and_faults(backend, capsys):
    @pytile.kernel
    def check(x):
        with T.Kernel(1, threads=1):
            T.print(x[0], msg="first")
            T.device_assert(x[1] > 0, "not positive")

    function = jax.jit(lambda x: check(x) or x + 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="(?s)KernelFault.*not positive.*T.device_assert"):
        function(np.array([6, 0], "int32")).block_until_ready()
    function(np.array([7, 1], "int32"))
    jax.effects_barrier()
    assert "7" in capsys.readouterr().out


_LATER = """
import pathlib, sys
import jax, numpy as np, pytile, pytile.language as T

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", __file__ + ".cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: event.endswith("cache_hits") and print("hit"))

@pytile.kernel
def plus(x, y, amount):
    z = T.empty(x.shape, x.dtype)
    with T.Kernel(x.shape[0]) as block:
        z[block] = x[block] + y[0] + amount
    return z

x, saved = np.arange(4, dtype="float32"), pathlib.Path(__file__ + ".key")
function = jax.jit(lambda x: plus(x, x, 1))
if saved.exists():
    plus(jax.new_ref(x), x, 2)
    foreign = jax.jit(lambda x: jax.ffi.ffi_call("pytile", x)(x, kernel=saved.read_text()))
    try:
        foreign(x).block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        print("refused" if "plus, which this process has not lowered" in str(error) else error)
    print(function(x), foreign(x))
else:
    saved.write_text(function.lower(x).as_text().split('kernel = "')[1].split('"')[0])
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    parts = jax.shard_map(lambda x, y: plus(x, y, 1), mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i"))
    print(function(x), jax.jit(parts)(x, x + 10))
    function(jax.numpy.ones(4000))  # which is still running as the process ends
"""


def test_executables_of_other_processes_and_several_devices(interpret, tmp_path):
    assert run_python(tmp_path, _LATER) == "[1. 2. 3. 4.] [11. 12. 13. 14.]\n"
    assert run_python(tmp_path, _LATER).endswith("refused\nhit\n[1. 2. 3. 4.] [1. 2. 3. 4.]\n")
