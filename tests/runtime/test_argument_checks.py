"""One list of checks serves the thorough call and the entries that repeat it."""

import functools
import random

import kernels
import pytest

import pytile
import pytile.language as T
from pytile.backends.specialisation import Specialisation
from pytile.runtime import checks, matcher
from pytile.runtime.fastpath import MISS
from pytile.runtime.hostcode import Launcher
from pytile.runtime.terms import Term, divides


@pytest.fixture
def empty(fake_gpu, torch):
    """Makes tensors on a mock GPU, which runs nothing."""
    fake_gpu.pretend_torch_has_cuda(torch)
    fake_gpu.execute = False
    return functools.partial(torch.empty, device="cuda:0")


def test_a_new_check_holds_on_a_cold_kernel_and_on_a_warm_one(empty, monkeypatch):
    def with_even_lengths(signature, call, usual=checks.of_memory):
        yield from usual(signature, call)
        for array in call.arrays.values():
            yield divides(2, array.shape[0]), lambda: pytile.ArgumentError("the length is odd")

    monkeypatch.setattr(checks, "of_memory", with_even_lengths)
    kernel = pytile.compile(kernels.add(T.dynamic("n")), out_idx=2)
    for _ in range(2):
        with pytest.raises(pytile.ArgumentError, match="the length is odd"):
            kernel(empty(7), empty(7))
        kernel(empty(8), empty(8))
    (entry,) = kernel._entries
    assert entry(empty(6), empty(6)).shape == (6,)


def test_a_check_cannot_branch_on_an_argument():
    with pytest.raises(TypeError, match="not known until the call"):
        bool(Term("n") > 1)


def viewed_in_pairs():
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((n, 2), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(n, threads=1) as i:
            y[i] = T.view(x, (n,), "float64")[i]

    return main


def shortened():
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n - 4,), "float32")):
        with T.Kernel(n - 4, threads=1) as i:
            y[i] = x[i]

    return main


# A program, its `out_idx`, and the shapes of its arguments for two sizes.
PROGRAMS = {
    "constant": (lambda: kernels.add(8), None, lambda m, n: [(8,)] * 3),
    "vectors": (lambda: kernels.add(T.dynamic("n")), None, lambda m, n: [(n,)] * 3),
    "rows": (kernels.doubled_rows, None, lambda m, n: [(m, n)] * 2),
    "rows out": (kernels.doubled_rows, 1, lambda m, n: [(m, n)]),
    "strided": (kernels.strided_copy, None, lambda m, n: [(m + 2, n + 2)] * 2),  # every stride addresses something
    "view": (viewed_in_pairs, None, lambda m, n: [(n, 2), (n,)]),
    "shortened": (shortened, 1, lambda m, n: [(n,)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_entry_takes_exactly_the_calls_that_the_thorough_path_gives_its_code(name, empty, torch, monkeypatch):
    program, out_idx, shapes = PROGRAMS[name]
    kernel, rng, pool = pytile.compile(program(), out_idx=out_idx), random.Random(name), empty(4096)
    monkeypatch.setattr(Specialisation, "launcher", lambda code, device: Launcher([None], lambda *args: 0))
    monkeypatch.setattr(pytile.backends, "run", lambda *args: None)

    def tensor(shape):
        oddity = rng.choice(["shape", "rank", "dtype", "device", "negated", "gaps", "broadcast", *[""] * 20])
        shape = (*shape[:-1], shape[-1] + 1) if oddity == "shape" else (*shape, 1) if oddity == "rank" else shape
        if oddity in ("dtype", "device"):
            return empty(shape, dtype=torch.int32) if oddity == "dtype" else torch.empty(shape)
        strides = [stride * {"gaps": 2, "broadcast": 0}.get(oddity, 1) for stride in torch.empty(shape).stride()]
        view = pool.as_strided(shape, strides, rng.choice([0, 8, 512, 1024, 2048]) + rng.choice([0, 0, 0, 0, 1, 2]))
        return torch._neg_view(view) if oddity == "negated" and view.numel() == 1 else view

    entries, outcomes = {}, set()
    for _ in range(400):
        args = list(map(tensor, shapes(rng.choice([0, 1, 2, 4]), rng.choice([0, 1, 2, 4, 6, 8]))))
        try:
            signature, call, backend, code = kernel._prepare(args)
        except pytile.ArgumentError:
            code = None
        if code and call.device is None:
            code = None  # which has no entry
        if code and code not in entries:
            kernel._run(signature, call, backend, code)
            entries[code] = kernel._entries[-1]
        assert [each for each, entry in entries.items() if entry(*args) is not MISS] == [code] * bool(code), args
        outcomes.add(code)
    assert None in outcomes and len(outcomes) > 2


def test_only_a_call_that_needs_wide_indices_takes_their_entry(empty):
    kernel, long = pytile.compile(first_of_many(), out_idx=1), empty(1).expand(2**31, 8)
    kernel(long), kernel(long[:8])
    wide, narrow = kernel._entries
    assert [entry(long[:-1]) is MISS for entry in (wide, narrow)] == [False, True]
    assert [entry(long[:9]) is MISS for entry in (wide, narrow)] == [True, False]


def first_of_many():
    n, pitch, step = map(T.dynamic, ["n", "pitch", "step"])

    @T.prim_func
    def main(x: T.StridedTensor((n, 8), (pitch, step), "float32"), y: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=1):
            y[0] = x[0, 0]

    return main


@pytest.mark.parametrize("blind_to", "nothing type dtype shape stride requires_grad is_neg device index".split())
def test_torchs_guards_are_used_only_if_they_see_every_difference(blind_to, torch, monkeypatch):
    def facts(x):
        known = {"dtype": x.dtype, "shape": x.shape, "stride": x.stride(), "requires_grad": x.requires_grad}
        known["type"] = type(x)
        return known | {"is_neg": x.is_neg(), "device": x.device.type, "index": x.device.index, blind_to: None}

    monkeypatch.setattr(matcher, "_tensor_guards", lambda x: lambda y: y is not None and facts(x) == facts(y))
    monkeypatch.setattr(matcher, "_guards_are_strict", matcher._guards_are_strict.__wrapped__)
    assert matcher.Matcher([torch.ones(4)]).matches(torch.ones(4)) == (blind_to == "nothing")


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_this_torchs_guards_are_trusted_in_any_mode(mode, torch):
    with getattr(torch, mode)():
        assert matcher._guards_are_strict.__wrapped__()
