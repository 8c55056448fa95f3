"""do_bench and the Profiler: which runs are made, on which inputs, and what is said of them."""

import time

import numpy as np
import pytest
from support import ints

import pytile
import pytile.language as T
from pytile.profiler import TensorSupplyType, do_bench
from pytile.testing import assert_close


@pytile.kernel(out_idx=-1)
def double(n, dtype="float32"):
    @T.prim_func
    def main(x: T.Tensor((n,), dtype), y: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, 64), threads=32) as bx:
            for i in T.Parallel(64):
                y[bx * 64 + i] = x[bx * 64 + i] * 2

    return main


@pytile.kernel
def accumulate(total, x):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(x.shape[0]):
            total[i] += x[i]


def test_the_wall_clock_gives_milliseconds(interpret, monkeypatch):
    now, durations = [0.0], iter([9, 9, 9, 9, 9, 9, 1, 2, 3, 10])
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def work():
        now[0] += next(durations) / 1e3

    assert do_bench(work, warmup=20, rep=40, return_mode="all") == pytest.approx([1, 2, 3, 10])


@pytest.mark.parametrize(
    "options, want",
    [
        ({}, 4),
        ({"return_mode": "median"}, 2.5),
        ({"return_mode": "min"}, 1),
        ({"return_mode": "max"}, 10),
        ({"quantiles": [0.5, 0, 1]}, [2.5, 1, 10]),
        ({"quantiles": [0.5]}, 2.5),
        ({"early_stop_baseline": 5}, 9),
    ],
)
def test_events_time_each_run_after_a_flush(timed_gpu, options, want):
    kernel, x, durations = double(64), ints(64), iter([9] * 6 + [1, 2, 3, 10])
    timed_gpu.cost = lambda launch: next(durations)
    assert do_bench(lambda: kernel(x), _n_warmup=2, _n_repeat=4, **options) == pytest.approx(want)
    assert timed_gpu.flushes == len(timed_gpu.launches)
    assert not timed_gpu.memory and set(timed_gpu.events) == {"destroyed"}


def test_the_flush_may_be_any_size(timed_gpu):
    kernel, x = double(64), ints(64)
    assert do_bench(lambda: kernel(x), _n_warmup=1, _n_repeat=1, cache_size=1.5) == pytest.approx(1)
    assert timed_gpu.flushes == len(timed_gpu.launches)


def test_nothing_is_timed_during_a_capture(timed_gpu):
    timed_gpu.capturing.add(0)
    with pytest.raises(pytile.BackendError, match="while a CUDA graph is captured"):
        do_bench(lambda: None)


@pytest.mark.parametrize(
    "options",
    [
        {"return_mode": "best"},
        {"backend": "npu"},
        {"quantiles": [50]},
        {"rep": -1},
        {"device": "mps"},
        {"quantiles": 0.5},
        {"rep": "3"},
    ],
)
def test_bad_options_are_refused_before_any_run(options):
    with pytest.raises(ValueError, match=min(options)):
        do_bench(lambda: 1 / 0, **options)


def test_a_kernel_is_checked_and_timed_on_random_inputs(backend):
    profiler = double(100).get_profiler()
    profiler.assert_allclose(lambda x: x * 2)
    profiler.assert_consistent(2)
    assert profiler.do_bench(warmup=0, rep=1) > 0 and profiler.do_bench(lambda x: x * 2, warmup=0, rep=1) >= 0
    assert profiler.run_once().shape == (100,)
    with pytest.raises(AssertionError, match=r"the result: \d+ of 100 elements"):
        profiler.assert_allclose(lambda x: x * 3)
    with pytest.raises(pytile.ArgumentError, match="reference returns 2 values, but the kernel returns 1"):
        profiler.assert_allclose(lambda x: (x, x))


def test_mismatches_that_are_allowed_are_not_silent(interpret, caplog):
    profiler = double(200).get_profiler()
    with pytest.raises(AssertionError, match="1 of 200"):
        profiler.assert_allclose(lambda x: x * 2 + (np.arange(200) == 7))
    profiler.assert_allclose(lambda x: x * 2 + (np.arange(200) == 7), max_mismatched_ratio=0.01)
    assert "1 elements of the result differ" in caplog.text


def test_a_kernel_that_writes_in_place_leaves_its_inputs_alone(backend):
    total, x = ints(40), ints(40, low=1)
    before, profiler = total.copy(), accumulate.compile(total, x).get_profiler()
    profiler.assert_allclose(lambda total, x: total + x, [total, x])
    profiler.assert_allclose(lambda total, x: np.copyto(total, total + x), [total, x])
    with pytest.raises(AssertionError, match="`total`: 40 of 40"):
        profiler.assert_allclose(lambda total, x: None, [total, x])
    profiler.do_bench(input_tensors=[total, x], n_warmup=1, n_repeat=2)
    assert_close(total, before, 0, 0)


def test_host_arrays_are_uploaded_once_and_reset_for_each_run(timed_gpu):
    total, x, seen = np.zeros(8, "float32"), np.ones(8, "float32"), []

    def cost(launch):
        blocks = [block for block in timed_gpu.memory.values() if block.size < 100]
        seen.append((*(block.ctypes.data for block in blocks), max(block[-4:].view("float32")[0] for block in blocks)))
        return 2

    timed_gpu.cost = cost
    assert accumulate.compile(total, x).get_profiler().do_bench(input_tensors=[total, x], warmup=0, rep=6) == 2
    assert len(seen) == 7 and len(set(seen)) == 1 and seen[0][-1] == 1


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int8", "uint8"])
def test_what_each_supply_type_holds(request, interpret, library, dtype):
    module = request.getfixturevalue("torch") if library == "torch" else np
    reader = eval("lambda x: x", {"module": module})  # a reference gets the library that its module imports
    for kind in TensorSupplyType:
        x = double(4000, dtype).get_profiler(kind).run_once(reader)
        assert type(x).__module__ == library and str(x.dtype).endswith(dtype)
        x = x.astype(float) if module is np else x.double().numpy()
        if kind.name in ("Zero", "One"):
            assert set(x) == {kind.name == "One"}
        elif kind.name == "Integer" or "int" in dtype:
            assert set(x) == set(range(0 if dtype == "uint8" else -2, 3))
        else:
            mean, deviation = {"Normal": (-1, 1), "Randn": (0, 1)}.get(kind.name, (0, 3**-0.5))
            assert (x.mean(), x.std()) == pytest.approx((mean, deviation), abs=0.06)


def test_dynamic_sizes_strides_and_scalars(interpret):
    m, pitch = T.dynamic("m"), T.dynamic("pitch")

    @T.prim_func
    def first(x: T.StridedTensor((m, 3), (pitch, 2), "int32"), y: T.Tensor((m * 2,), "int32")):
        with T.Kernel(m) as row:
            y[row] = x[row, 0]

    profiler, seen = pytile.compile(first).get_profiler(), []
    profiler.do_bench(warmup=0, rep=0, dynamic_symbolic_constraints={"m": 5})
    profiler.do_bench(lambda x, y: seen.append((x, y)), 0, 0, dynamic_symbolic_constraints={"m": 5})
    assert (seen[0][0].shape, seen[0][0].strides, seen[0][1].shape) == ((5, 3), (24, 8), (10,))
    with pytest.raises(pytile.ArgumentError, match="`x` depends on m, which is dynamic; give input_tensors"):
        profiler.do_bench()
    with pytest.raises(pytile.ArgumentError, match="no dynamic size `n`"):
        profiler.do_bench(dynamic_symbolic_constraints={"n": 5})
    with pytest.raises(pytile.ArgumentError, match="`y` must be a NumPy array"):
        profiler.do_bench(input_tensors=[seen[0][0], 3])


@pytest.mark.gpu
@pytest.mark.parametrize("clock", ["event", "cupti", "cudagraph", "wall"])
def test_each_clock_gives_one_time_for_each_run(cuda_torch, clock):
    total, x = cuda_torch.zeros(2, 1000, device="cuda")
    x += 1
    with cuda_torch.cuda.stream(stream := cuda_torch.cuda.Stream()):
        stream.wait_stream(cuda_torch.cuda.default_stream())
        profiler = accumulate.compile(total, x).get_profiler()
        times = profiler.do_bench(input_tensors=[total, x], n_repeat=7, backend=clock, return_mode="all")
        assert len(times) == 7 and min(times) > 0
        assert_close(total, 0)
