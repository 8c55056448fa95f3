"""Extents that vary between calls are read at launch, unless the kernel needs them constant."""

import math
import pickle
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ints, normal

import pytile
import pytile.language as T
from benchmarks import shape_kernels
from pytile.api.jit import JITFunction
from pytile.backends.specialisation import Specialisation
from pytile.frontend import reloading

CONSTANT = {"pytile.disable_launch_sizes": True}


@pytest.fixture
def lowered(monkeypatch):
    """A list that grows with each compilation."""
    calls, make = [], Specialisation.__init__
    monkeypatch.setattr(Specialisation, "__init__", lambda *args: calls.append(None) or make(*args))
    return calls


def notes(kernel):
    return [(remark.id, remark.loc.text.strip(), remark.text) for remark in kernel.remarks if "size-" in remark.id]


def halves(*shapes):
    return [np.empty(shape, "float16") for shape in shapes]


@pytest.mark.parametrize(
    ("function", "shapes", "counts"),
    [
        (shape_kernels.softmax, lambda n: [(n, 16384)], random.Random(0).sample(range(1, 400), 12)),
        (shape_kernels.layer_norm, lambda n: [(n, 64), 64, 64], [*range(192, 1400, 192), *range(1, 800, 161)]),
        (shape_kernels.add, lambda n: [n, n], [2048 * 600, 2048 * 500, 1024, *range(1, 800_000, 8_249)]),
        (shape_kernels.matmul, lambda n: [(n, 64), (64, 2048)], [128, 256, 4096, *range(1, 3000, 301)]),
    ],
    ids=["softmax", "layer_norm", "add", "matmul"],
)
def test_many_counts_take_at_most_four_compilations(interpret, lowered, function, shapes, counts):
    kernel = pytile.kernel(function)
    for count in counts:
        kernel.compile(*halves(*shapes(count)))
    assert 2 <= len(lowered) <= 4


@pytest.mark.parametrize(
    ("function", "shapes", "statics"),
    [
        (shape_kernels.softmax, lambda n: [(n, 100)], {}),
        (shape_kernels.layer_norm, lambda n: [(n, 72), 72, 72], {"threads": 64}),
        (shape_kernels.attention, lambda n: [(1, 1, n, 16)] * 3, {"bm": 16, "bn": 16, "threads": 32, "causal": True}),
    ],
    ids=["softmax", "layer_norm", "attention"],
)
def test_the_same_bits_as_with_constant_sizes(backend, function, shapes, statics):
    varying, constant = pytile.kernel(function), pytile.kernel(function, pass_configs=CONSTANT)
    varying.compile(*halves(*shapes(40)), **statics)
    arrays = [normal(*np.atleast_1d(shape), dtype="float16") for shape in shapes(21)]
    assert notes(varying.compile(*arrays, **statics))[0][0] == "size-read"
    assert_array_equal(varying(*arrays, **statics), constant(*arrays, **statics))


def test_a_version_launches_the_threads_of_the_constant_kernel(interpret):
    """They decide the order of a sum."""
    varying, constant = (pytile.kernel(shape_kernels.softmax, pass_configs=each) for each in (None, CONSTANT))
    counts = [
        [each.compile(*halves((n, 16384)))._usual().functions[0].threads for n in (1000, 900, 200, 100)]
        for each in (varying, constant)
    ]
    assert counts[0] == counts[1] and len(set(counts[0])) == 3


def through(helper):
    @pytile.kernel
    def fill(x):
        n = len(x)
        y = T.empty((n,), "float32")
        with T.Kernel(T.ceildiv(n, 8)) as bx:
            for i in T.Parallel(8):
                y[bx * 8 + i] = x[bx * 8 + i] + helper(n)
        return y

    return fill


@pytest.mark.parametrize(
    ("helper", "reason"),
    [
        (lambda n: 1 if n > 20 else 2, "compares it"),
        (lambda n: 1 if n % 2 else 2, "tests it"),
        (lambda n: int(n), "converts it to a Python int"),
        (lambda n: 1 / n, "makes a float"),
        (lambda n: n, "converts it to float32"),
        (lambda n: math.log2(n), "cannot follow"),
        (lambda n: len(f"{n}"), "makes text"),
        (lambda n: {7: 1}.get(n, 2), "makes it a key"),
        (lambda n: n.bit_length(), "looks at its bits"),
        (lambda n: sum(range(n)), "cannot follow"),
        (lambda n: 0.5 * n, "cannot follow"),
        (lambda n: 1 if type(n) is int else 2, "cannot follow"),
    ],
)
def test_a_size_that_python_looks_at_stays_constant(interpret, helper, reason):
    fill = through(helper)
    for n in (16, 7, 101, 32):
        assert_array_equal(fill(np.zeros(n, "float32")), np.full(n, helper(n), "float32"))
    ((id, line, text),) = notes(fill.compile(np.zeros(32, "float32")))
    assert id == "size-constant" and "helper(n)" in line and reason in text


def test_a_look_that_is_not_seen_costs_only_a_compilation(interpret):
    fill = through(lambda n: math.isqrt(n) // 10)
    for n in (16, 17, 18, 100, 101, 19):
        assert_array_equal(fill(np.zeros(n, "float32")), np.full(n, n >= 100, "float32"))


def test_explain_names_the_sizes_and_the_line(interpret, capsys):
    @pytile.kernel
    def spread(x, weights):
        print("tracing", x.shape)
        assert x.shape[0] == weights.shape[0] and x.shape[0] < 1000
        y = T.empty(x.shape, x.dtype)
        with T.Kernel(x.shape[0]) as row:
            tile = T.alloc_fragment(x.shape[1:], x.dtype)
            T.copy(x[row, :], tile)
            y[row, :] = tile * weights[row]
        return y

    for shape in (3, 8), (3, 9), (5, 9):
        kernel = spread.compile(ints(*shape), ints(shape[0]))
    assert capsys.readouterr().out.count("tracing") == 3
    text = kernel.explain()
    assert "`x.shape[0]` = `weights.shape[0]` is read at launch" in text and "grid           x.shape[0]" in text
    assert "T.alloc_fragment(x.shape[1:], x.dtype)\n  fallback: `x.shape[1]` stays constant" in text
    assert "read at launch" in kernel._repr_html_()
    for shapes in [(7, 9), 6], [(1000, 9), 1000]:
        with pytest.raises(pytile.CompileError, match="assertion failed"):
            spread(ints(*shapes[0]), ints(shapes[1]))


def test_a_compiled_kernel_keeps_to_its_shape(interpret):
    add = pytile.kernel(shape_kernels.add)
    add(ints(5), ints(5))
    a = ints(9)
    kernel = add.compile(a, a)
    for each in kernel, pickle.loads(pickle.dumps(kernel)):
        assert_array_equal(each(a, a), 2 * a)
        with pytest.raises(pytile.ArgumentError, match=r"`a` must have shape \(9,\), not \(10,\)"):
            each(ints(10), ints(10))
    assert_array_equal(add(a, a[:4]), a + np.pad(a[:4], (0, 5)))  # extents that had been equal


def test_a_size_wraps_with_data_as_a_python_int_does(backend):
    @pytile.kernel
    def hashed(keys):
        n = len(keys)
        out = T.empty((n,), "int64")
        with T.Kernel(T.ceildiv(n, 32)) as bx:
            at = bx * 32 + T.arange(32)
            out[bx * 32 : bx * 32 + 32] = (keys[at] + n * 3) // 5 + at * n * 100_000_000
        return out

    hashed.compile(np.zeros(5, "int32"))
    keys = np.full(40, 2**31 - 1, "int32")
    assert notes(hashed.compile(keys))[0][0] == "size-read"
    assert_array_equal(hashed(keys), (keys + np.int32(120)) // 5 + np.arange(40) * 4_000_000_000)


def test_arithmetic_that_passes_64_bits_is_left_to_python(interpret):
    @pytile.kernel
    def seeded(x):
        y = T.empty(x.shape, "int32")
        with T.Kernel(len(x)) as i:
            y[i] = x[i] + math.prod([len(x)] * 14) % 97
        return y

    for n in 12, 13, 33, 34, 11:
        assert_array_equal(seeded(np.zeros(n, "int32")), np.full(n, n**14 % 97))


def test_a_refusal_that_depends_on_the_size_comes_all_the_same(interpret):
    @pytile.kernel
    def count(x, total):
        with T.Kernel(T.ceildiv(len(x), 100), threads=1):
            total[0] += 1

    for n in (10, 20):
        count(ints(n), ints(1))
    with pytest.raises(pytile.CompileError, match="blocks have no order"):
        count(ints(200), ints(1))


def test_strides_that_follow_the_count(interpret, lowered):
    @pytile.kernel
    def heads(x):
        y = T.empty(x.shape, x.dtype)
        with T.Kernel(x.shape[2], x.shape[1], x.shape[0]) as (token, head, batch):
            y[batch, head, token, :] = x[batch, head, token, :]
        return y

    for n in range(2, 8):
        x = ints(2, n, 3, 8).transpose(0, 2, 1, 3)
        assert_array_equal(heads(x), x)
    assert len(lowered) == 2


def test_a_changed_global_is_not_blamed_on_a_size(interpret):
    state = {"step": 1}
    fill = through(lambda n: state["step"])
    for n, state["step"] in (8, 1), (9, 2), (10, 2), (11, 3):
        assert_array_equal(fill(np.zeros(n, "float32")), np.full(n, state["step"]))
        assert all(id == "size-read" for id, *_ in notes(fill.compile(np.zeros(n, "float32"))))


@pytest.mark.parametrize("gpu", ["fake_gpu", pytest.param("cuda_torch", marks=pytest.mark.gpu)])
def test_repeats_are_quick_and_right(request, torch, monkeypatch, gpu):
    getattr(request.getfixturevalue(gpu), "pretend_torch_has_cuda", id)(torch)
    thorough, run = [], pytile.JITKernel._run
    monkeypatch.setattr(pytile.JITKernel, "_run", lambda *args: thorough.append(None) or run(*args))
    add = pytile.kernel(shape_kernels.add)
    for n in (100, 3001, 77, 77, 3001, 3001, 100, 77):
        a = torch.empty(n, device="cuda:0").copy_(torch.arange(n))
        assert add(a, a).tolist() == list(range(0, 2 * n, 2))
    assert len(thorough) == 3


@pytest.mark.parametrize("gpu", ["fake_gpu", pytest.param("cuda_torch", marks=pytest.mark.gpu)])
def test_shapes_in_turn_find_their_shortcuts(request, torch, monkeypatch, gpu):
    """A parameter may have any name, such as one that the generated code uses."""
    getattr(request.getfixturevalue(gpu), "pretend_torch_has_cuda", id)(torch)
    resolved, resolve = [], JITFunction._resolve
    monkeypatch.setattr(JITFunction, "_resolve", lambda *args: resolved.append(None) or resolve(*args))

    @pytile.kernel
    def scaled(stream, *, config=2):
        with T.Kernel(len(stream), threads=1) as at:
            stream[at] *= config

    arrays = [torch.empty(n, device="cuda:0").fill_(1) for n in (3, 4, 5)]
    for _ in range(5):
        for array in arrays:
            scaled(array)
    assert len(resolved) == 9
    scaled(arrays[0], config=3)
    assert [array.tolist() for array in arrays] == [[96] * 3, [32] * 4, [32] * 5]


@pytest.mark.parametrize("hidden", [(), ("a", "b")])
def test_each_configuration_of_a_tuned_function_shares_its_code(interpret, lowered, hidden):
    configs = [{"block": 32}, {"block": 64}]
    tune = pytile.autotune(configs=configs, warmup=0, rep=1, progress=False, do_not_specialize=hidden)
    add = tune(pytile.kernel(shape_kernels.add))
    for n in range(33, 45, 2):
        assert_array_equal(add(a := ints(n), a), 2 * a)
    assert len(lowered) == 2 * len(configs)


def test_a_reload_leaves_no_shortcut_to_the_old_kernel(fake_gpu, torch):
    fake_gpu.pretend_torch_has_cuda(torch)
    old, x = through(lambda n: 1), torch.zeros(8, device="cuda:0")
    assert old(x)[0] == old(x)[0] == 1
    reloading._take_over(old, through(lambda n: 2))
    assert old(x)[0] == 2


def test_a_stride_that_would_change_the_order_of_a_sum_stays_constant(interpret):
    @pytile.kernel
    def running(x):
        y = T.empty(x.shape, x.dtype)
        with T.Kernel(x.shape[0]) as row:
            y[row, :] = x[row, :].cumsum()
        return y

    scans = [
        [remark.text for remark in each.compile(np.asfortranarray(ints(n, 8))).remarks if remark.id == "scan"]
        for each in (running, pytile.kernel(running.__wrapped__, pass_configs=CONSTANT))
        for n in (40, 96, 16)
    ]
    assert scans[:3] == scans[3:]
