"""pytile.autotune: what it chooses, what it skips, and what it leaves untouched."""

import copy
import pickle
import threading

import numpy as np
import pytest
from support import ints, poison, run_python

import pytile
import pytile.language as T
from pytile.autotuner import get_autotune_inputs, set_autotune_inputs
from pytile.runtime import nvrtc
from pytile.testing import assert_close

THREADS = [{"threads": 32}, {"threads": 64}, {"threads": 96}]
FACTOR = 2


@pytile.kernel
def scale(x, threads=8, stop=None, spare=1):
    y = T.empty(x.shape, x.dtype)
    with T.Kernel(1, threads=threads):
        tile = T.alloc_shared((spare,), "float32")
        T.clear(tile)
        for i in T.Parallel(stop or x.shape[0]):
            y[i] = x[i] * FACTOR + tile[i % spare]
    return y


@pytile.kernel
def add_to(total, x, weight: T.float32, threads=8):
    with T.Kernel(1, threads=threads):
        for i in T.Parallel(x.shape[0]):
            total[i] += x[i] * weight


@pytile.kernel
def make_scale(n, threads, pad=0):
    assert threads != 7, "seven is unlucky"

    @T.prim_func
    def main(x: T.Tensor((n + pad,), "float32"), y: T.Tensor((n + pad,), "float32")):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(n + pad):
                y[i] = x[i] * 2

    return main


def tune(function, configs=THREADS, **options):
    return pytile.autotune(configs, **{"warmup": 1, "rep": 3, "progress": False, **options})(function)


def by_threads(gpu, costs):
    gpu.cost = lambda launch: costs[launch.block[0]]


def test_a_call_tunes_and_then_runs(backend):
    tuned, x = tune(scale, ref_prog=lambda x: x * 2), ints(50)
    assert_close(tuned(x), x * 2)
    kernel = tuned.compile(x)
    assert [trial.config for trial in kernel.trials] == THREADS and kernel.ref_latency > 0
    assert (kernel.config, kernel.latency, "") in kernel.trials
    assert_close(kernel(x), x * 2)


def test_a_factory_gives_the_tuned_kernel(backend):
    tuned, x, y = tune(make_scale, ref_prog=lambda x: x * 2), ints(50), poison(50)
    kernel = tuned(50)
    kernel(x, y)
    assert_close(y, x * 2)
    assert kernel.config in THREADS and kernel.latency > 0 and tuned(50) is kernel


def test_the_fastest_wins_and_slow_ones_get_few_runs(timed_gpu):
    by_threads(timed_gpu, {32: 3, 64: 2, 96: 5})
    tuned, x = tune(scale, warmup=2, rep=10), ints(50)
    kernel = tuned.compile(x)
    assert (kernel.config, kernel.latency, [t.latency for t in kernel.trials]) == ({"threads": 64}, 2, [3, 2, 5])
    assert [sum(each.block[0] == threads for each in timed_gpu.launches) for threads in (32, 64, 96)] == [17, 17, 5]
    timed_gpu.launches.clear()
    tuned(x)
    assert [launch.block[0] for launch in timed_gpu.launches] == [64]
    assert not timed_gpu.memory


@pytest.mark.parametrize("n", [None, T.dynamic("n")], ids=["fixed", "dynamic"])
def test_repeated_calls_keep_to_the_choice_for_their_shape(timed_gpu, torch, monkeypatch, n):
    @pytile.kernel
    def fill(y, value=1, threads=8):
        y: T.Tensor((y.shape[0] if n is None else n,), "float32")
        with T.Kernel(1, threads=threads):
            T.fill(y, value * FACTOR)

    timed_gpu.pretend_torch_has_cuda(torch)
    tuned, tensors = tune(fill), {size: torch.zeros(size, device="cuda:0") for size in (32, 64)}
    for size, value, factor in [(32, (), 2), (64, (), 2), (32, (), 2), (32, (3,), 2), (32, (3,), 5), (32, (), 5)]:
        timed_gpu.cost = lambda launch: 1 + abs(launch.block[0] - size)
        monkeypatch.setitem(globals(), "FACTOR", factor)
        for _ in range(3):
            tuned(tensors[size].zero_(), *value)
            assert timed_gpu.launches[-1].block[0] == size
            assert set(tensors[size].tolist()) == {factor * (*value, 1)[0]}
    if n is None:
        monkeypatch.delattr(tuned.__class__, "_choose")
        tuned(tensors[32])


def test_a_close_race_is_run_again_in_turns(timed_gpu):
    """The first configuration meets a cool GPU."""
    timed_gpu.cost = lambda launch: {32: 101, 64: 100, 96: 300}[launch.block[0]] + 3 * (len(timed_gpu.launches) > 9)
    assert tune(scale).compile(ints(50)).config == {"threads": 64}


def test_the_timeout_cuts_runs_short(timed_gpu):
    by_threads(timed_gpu, {32: 2000, 64: 250})
    trials = tune(scale, THREADS[:2], timeout=1, warmup=0, rep=1000).compile(ints(50)).trials
    assert "longer than the timeout" in trials[0].reason and trials[1].latency == 250
    assert len(timed_gpu.launches) == 5 + 5 + 4


def test_configurations_compile_at_the_same_time(timed_gpu, monkeypatch):
    monkeypatch.setattr("pytile.autotuner._search._threads", lambda: 3)
    everyone, compile = threading.Barrier(3, timeout=60), nvrtc.compile
    monkeypatch.setattr(nvrtc, "compile", lambda *args: (everyone.wait(), compile(*args))[1])
    assert all(trial.latency for trial in tune(scale).compile(ints(50)).trials)


def test_those_that_do_not_fit_or_are_wrong_are_skipped_with_the_reason(backend, caplog):
    configs = [{"threads": 32}, {"spare": 1 << 20}, {"stop": 40}, {"threads": 2000}]
    kernel = tune(scale, configs, ref_prog=lambda x: x * 2).compile(ints(50))
    assert kernel.config == configs[0] and [trial.latency for trial in kernel.trials[1:]] == [None] * 3
    reasons = ["shared memory", "axis 0: 40:50 of 50", "1024 threads"]
    assert all(why in trial.reason and why in caplog.text for why, trial in zip(reasons, kernel.trials[1:]))
    assert "skipped 3 of 4" in caplog.text and "test_autotune.py, line" in caplog.text


def test_results_left_in_reused_memory_do_not_pass_for_a_kernels_own(timed_gpu, monkeypatch):
    x, allocate = np.ones(50, "float32"), timed_gpu.allocate

    def used(*args):
        block = allocate(*args)
        block[: block.size // 4 * 4].view("float32")[...] = 2
        return block

    monkeypatch.setattr(timed_gpu, "allocate", used)
    assert "40:50" in tune(scale, [{}, {"stop": 40}], ref_prog=lambda x: x * 2).compile(x).trials[1].reason


def test_when_none_works(interpret):
    with pytest.raises(pytile.CompileError, match=r"no configuration of make_scale works(.|\n)*unlucky(.|\n)*2000"):
        tune(make_scale, [{"threads": 7}, {"threads": 2000}])(50)
    with pytest.raises(pytile.CompileError, match=r"threads=32 \(and 2 more\)\n.*50 of 50"):
        tune(scale, ref_prog=lambda x: x + 99)(ints(50))
    with pytest.raises(pytile.ArgumentError, match="`total` is read-only"):
        tune(add_to)(np.broadcast_to(np.float32(0), 5), ints(5), 1.0)
    with pytest.raises(AssertionError, match="mine"):
        tune(scale, ref_prog=lambda x: np.testing.assert_(False, "mine"))(ints(50))


@pytest.mark.parametrize("backend", ["emulate"], indirect=True)
def test_a_race_only_costs_its_configuration_on_the_emulator(backend):
    @pytile.kernel
    def store(y, threads):
        with T.Kernel(1, threads=threads):
            y[0] = T.get_thread_binding()

    kernel = tune(store, [{"threads": 64}, {"threads": 1}]).compile(ints(1))
    assert kernel.config == {"threads": 1} and "race" in kernel.trials[0].reason


def test_a_failed_assertion_only_costs_its_configuration(backend):
    @pytile.kernel
    def count(y, limit):
        with T.Kernel(1, threads=1):
            y[0] += 1
            T.device_assert(y[0] < limit, "too many")

    tuned, y = tune(count, [{"limit": 0}, {"limit": 2}]), np.zeros(1, "int32")
    tuned(y)
    assert y[0] == 1 and "too many" in tuned.compile(y).trials[0].reason


def test_a_fault_that_ends_cuda_names_its_configuration(timed_gpu):
    def cost(launch):
        timed_gpu.sync_status |= 700 * (launch.block[0] == 64)
        return 1

    timed_gpu.cost = cost
    with pytest.raises(pytile.KernelFault, match="The configuration in hand was threads=64"):
        tune(scale, ref_prog=lambda x: x * 2)(ints(50))


def test_a_call_that_tunes_writes_once(backend):
    memory, x = ints(100), ints(50)
    want = memory.copy()
    want[::-2] += 3 * x
    tune(add_to, ref_prog=lambda total, x, weight: total + x * weight)(memory[::-2], x, 3.0)
    assert_close(memory, want)


def test_an_interrupted_search_restores_its_inputs(interpret):
    def reference(total, x, weight):
        total += 1
        raise KeyboardInterrupt

    total = np.zeros(50, "float32")
    with pytest.raises(KeyboardInterrupt):
        tune(add_to, ref_prog=reference)(total, ints(50), 3.0)
    assert_close(total, 0)


@pytest.fixture
def searches(monkeypatch, interpret):
    """Counts the searches."""
    from pytile.autotuner._search import Search

    count, run = [], Search.run
    monkeypatch.setattr(Search, "run", lambda search: count.append(1) or run(search))
    return count


def test_what_calls_for_tuning_again(searches, monkeypatch):
    tuned = tune(add_to)
    for n, weight in (50, 1.0), (50, 2.0), (60, 2.0), (50, 3.0):
        tuned(ints(n), ints(n), weight)
    assert len(searches) == 2
    tuned, x = tune(scale), ints(50)
    tuned(x)
    monkeypatch.setitem(globals(), "FACTOR", 5)
    assert_close(tuned(x), x * 5)
    assert len(searches) == 4


def test_do_not_specialize_reuses_the_choice_and_not_the_kernel(searches):
    tuned, x, y = tune(make_scale, do_not_specialize=["n"]), ints(70), poison(70)
    assert tuned(50).config == tuned(70).config and len(searches) == 1
    tuned(70)(x, y)
    assert_close(y, x * 2)


@pytile.kernel
def whole_blocks(x, threads=8, n=None):
    x: T.Tensor((x.shape[0] if n is None else n,), "float32")
    y = T.empty(x.shape, x.dtype)
    with T.Kernel(x.shape[0] // threads, threads=threads) as block:
        for i in T.Parallel(threads):
            y[block * threads + i] = x[block * threads + i] * 2
    return y


@pytest.mark.parametrize("n", [None, T.dynamic("n")], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("reference", [None, lambda x: x * 2], ids=["jury", "reference"])
def test_a_reused_winner_is_checked_once_for_each_shape(timed_gpu, results, reference, n):
    by_threads(timed_gpu, {32: 3, 64: 2})
    for _ in ("searches", "finds the stored results"):
        tuned = tune(whole_blocks, THREADS[:2], ref_prog=reference, do_not_specialize="x")
        for length, threads in [(64, 64), (96, 32), (128, 64)]:
            x = ints(length)
            assert_close(tuned(x, n=n), x * 2)
            timed_gpu.launches.clear()
            tuned(x, n=n)
            assert [launch.block[0] for launch in timed_gpu.launches] == [threads]
        assert len(list(results.glob("v1/*"))) == 2


def test_a_winner_is_reused_without_a_store_and_unchecked_on_request(timed_gpu, monkeypatch):
    monkeypatch.setenv("PYTILE_RETUNE", "1")
    for options, runs in ({"skip_check": True}, 0), ({"ref_prog": lambda x: x * 2}, 1):
        tuned = tune(scale, do_not_specialize="x", **options)
        tuned.compile(ints(50))
        timed_gpu.launches.clear()
        tuned.compile(ints(70))
        assert len(timed_gpu.launches) == runs


def test_a_reused_winner_needs_no_inputs_that_fit(interpret, caplog):
    @pytile.kernel
    def make_fill(n, threads):
        @T.prim_func
        def main(y: T.Tensor((n,), "float32"), value: T.float32):
            with T.Kernel(1, threads=threads):
                T.fill(y, value)

        return main

    tuned = tune(make_fill, do_not_specialize="n")
    with set_autotune_inputs(ints(50), 1.0):
        assert tuned(50).config == tuned(70).config and "reused unchecked" in caplog.text


def test_passing_a_tunable_skips_tuning(searches):
    x = ints(50)
    assert_close(tune(scale)(x, 16), x * 2)
    assert tune(make_scale)(50, threads=16) is make_scale(50, 16)
    assert tune(make_scale, [{"threads": 32, "pad": 2}])(50, pad=1) is make_scale(50, 32, 1)
    assert not searches and make_scale(50, 16).config is None


def test_configs_may_be_a_function_of_the_arguments(interpret):
    assert tune(make_scale, lambda n: [{"threads": n}])(50).config == {"threads": 50}
    assert tune(make_scale, lambda size, more=1: [{"threads": size + more}])(50).config == {"threads": 51}
    assert tune(scale, lambda: [{"threads": 5}]).compile(ints(9)).config == {"threads": 5}
    assert tune(scale, lambda x: [{"threads": len(x)}]).compile(ints(9)).config == {"threads": 9}


def test_pass_configs_are_tuned_over_the_functions_own(interpret):
    function = pytile.kernel(pass_configs={"tl.enable_fast_math": True})(scale.__wrapped__)
    options = tune(function, [{"pass_configs": {"pytile.disable_vectorize": True}}]).compile(ints(8))._options
    assert options.fast_math and not options.vectorize


def test_where_inputs_come_from(interpret):
    seen, x, y = [], ints(50), poison(50)
    reference = {"ref_prog": lambda x, y: seen.append(x) or x * 2}
    with set_autotune_inputs(x, y):
        assert get_autotune_inputs()[0] is x
        tune(make_scale, **reference)(50)
        assert_close(tune(scale)(x[:7]), x[:7] * 2)  # they do not fit this kernel, which has its own
    assert all(each is x for each in seen) and get_autotune_inputs() is None
    assert_close(y, poison(50))
    seen.clear()
    supply = lambda params: [np.full(param.shape, 9, param.dtype) for param in params]  # noqa: E731
    tune(make_scale, [{"threads": 32, "pad": pad} for pad in (0, 0, 6)], supply_prog=supply, **reference)(50)
    assert [each.tolist() for each in seen[:2]] == [[9] * 50, [9] * 56]
    with pytest.raises(pytile.ArgumentError, match="scalar `weight`; supply inputs with .*set_autotune_inputs"):
        tune(add_to).compile(x, x)


def test_sizes_by_name_and_a_check_by_hand(interpret):
    @pytile.kernel
    def fill(y, value=0):
        n = T.const("n")
        y: T.Tensor((n,), "int32")
        with T.Kernel(1):
            T.fill(y, value)

    def check(got, want):
        assert got[0].tolist() == want[0] == [4] * 5

    tuned = tune(fill, [{"value": 3}, {"value": 4}], ref_prog=lambda y: [[4] * 5], manual_check_prog=check)
    assert tuned.compile(n=5).config == {"value": 4}


@pytest.mark.parametrize(
    "mistake, said",
    [
        (lambda: pytile.autotune(scale), "needs configurations"),
        (lambda: tune(scale.__wrapped__), "goes above @pytile.kernel"),
        (lambda: tune(scale, []), "one or more dicts"),
        (lambda: tune(scale, {"threads": [32]}), "one or more dicts"),
        (lambda: tune(scale, [{"thread": 32}]), "sets `thread`, which is not a static parameter"),
        (lambda: tune(add_to, [{"weight": 1}]), "sets `weight`"),
        (lambda: tune(scale, [{"pass_configs": {"tl.fast": True}}]), "not a key of pass_configs"),
        (lambda: tune(scale, do_not_specialize=["n"]), "names `n`"),
        (lambda: tune(scale, rep=0), "rep must be 1 or more"),
        (lambda: tune(scale)(), "scale is missing `x`"),
        (lambda: tune(scale)(ints(3), width=3), "unexpected keyword argument 'width'"),
    ],
)
def test_mistakes(mistake, said):
    with pytest.raises((pytile.Error, ValueError), match=said):
        mistake()


def test_a_bar_shows_progress_and_torch_is_not_needed(tmp_path):
    script = """
        import sys
        sys.modules["torch"], sys.stderr = None, sys.stdout
        import pytile, pytile.language as T

        @pytile.autotune(configs=[{"threads": 32}, {"threads": 64}], ref_prog=lambda x: x.astype(float))
        @pytile.kernel(out_idx=1)
        def copier(n, threads):
            @T.prim_func
            def main(x: T.Tensor(n, "float16"), y: T.Tensor(n, "float32")):
                with T.Kernel(1, threads=threads):
                    T.copy(x, y)
            return main

        assert copier(100).get_profiler().do_bench(warmup=1, rep=1) > 0
    """
    output = run_python(tmp_path, script)
    assert "Tuning copier: 100%" in output and "2/2" in output and "ms with threads=" in output


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_gpu_arrays_are_tuned_in_place(cuda_torch, library):
    module = pytest.importorskip(library)
    total, x = ints(50), ints(50)
    on_gpu = [module.asarray(each, **({"device": "cuda"} if library == "torch" else {})) for each in (total, x)]
    tune(add_to, ref_prog=lambda total, x, weight: total + x * weight)(*on_gpu, 3.0)
    assert_close(on_gpu[0], total + 3 * x)
    trials = tune(scale, [{}, {"stop": 40}], ref_prog=lambda x: x * 2).compile(on_gpu[1]).trials
    assert trials[0].latency > 0 and "40:50" in trials[1].reason


def test_a_scalar_that_is_left_to_its_default_is_an_input(interpret):
    @pytile.autotune(THREADS, ref_prog=lambda x, factor: x * factor, timeout=None, progress=False)
    @pytile.kernel
    def times(x, factor: T.float32 = 3, threads=8):
        y = T.empty(x.shape, x.dtype)
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(x.shape[0]):
                y[i] = x[i] * factor
        return y

    x = ints(50)
    assert_close(times(x), x * 3)
    kernel = times.compile(x)
    assert len(kernel.trials) == 3 and pickle.loads(pickle.dumps(kernel)).trials == kernel.trials
    model = [times, times._inner, pytile.fuse(lambda x: x + 1)]
    assert copy.deepcopy(model) == model
    assert_close(copy.deepcopy(kernel)(x, 2), x * 2)


@pytest.mark.parametrize(
    "options", [{"warmup": "3"}, {"rtol": "1"}, {"ref_prog": 3}, {"supply_prog": []}, {"supply_prog": lambda _: None}]
)
def test_an_option_of_the_wrong_type_is_named(interpret, options):
    with pytest.raises((TypeError, ValueError, pytile.CompileError), match=f"{min(options)} must"):
        pytile.autotune(THREADS, progress=False, **options)(scale)(ints(9))
