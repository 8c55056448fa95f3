"""autotune(vary=...): the values that it tries, what it prunes, what it finds, and what it stores."""

import json
import math
import pickle

import numpy as np
import pytest
from support import ints

import pytile
import pytile.language as T
from pytile import target
from pytile.autotuner import _search, _workers
from pytile.autotuner._footprint import Footprint
from pytile.autotuner._guide import Guide
from pytile.autotuner._space import Axis, Marks, Space
from pytile.core.options import Variant
from pytile.testing import assert_close


def product(size=4096, p=128, q=128, r=64, s=3, t=128, warps=None, flag=False):
    """No name says what its argument does."""

    @T.prim_func
    def main(a: T.Tensor((size, size), "float16"), c: T.Tensor((size, size), "float32")):
        with T.Kernel(T.ceildiv(size, q), T.ceildiv(size, p), threads=32 * warps if warps else t) as (x, y):
            left, right = T.alloc_shared((p, r), "float16"), T.alloc_shared((r, q), "float16")
            sums = T.alloc_fragment((p, q), "float32")
            T.clear(sums)
            for step in T.Pipelined(T.ceildiv(size, r), num_stages=s):
                T.copy(a[y * p, step * r], left)
                T.copy(a[step * r, x * q], right)
                T.gemm(left, right, sums)
            T.copy(sums, c[y * p, x * q])

    return main


@pytile.kernel
def double(x, threads=64, spare=1, stop=50, idle=0, mode="add"):
    assert threads != 96, "not that many"
    y = T.empty(x.shape, x.dtype)
    with T.Kernel(1, threads=threads):
        tile = T.alloc_shared((spare,), "float32")
        T.clear(tile)
        for i in T.Parallel(stop):
            y[i] = (x[i] + x[i] if mode == "add" else x[i] * 2) + tile[i % spare]
    return y


def tune(vary, **options):
    return pytile.autotune(vary=vary, **{"budget": 600, "rep": 3, "progress": False, **options})(double)


@pytest.fixture
def alone(monkeypatch):
    """No worker starts, so the caller does it all."""
    monkeypatch.setattr(_workers.sys, "executable", "")


def ladders(arch, **start):
    space = Space.of(Marks(start, {}, 1), lambda config: product(**config).program, target.named(arch))
    assert space.config(space.start) == start
    assert [axis.name for axis in space.axes if axis.is_minor] == ["s"] * ("s" in start)
    return {axis.name: axis.values for axis in space.axes}


def test_values_suit_what_an_argument_does():
    found = ladders("sm_90a", p=128, r=48, s=3, t=128, flag=False)
    assert found["p"] == (8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
    assert {24, 48, 64, 96} <= set(found["r"]) and found["flag"] == (False, True)
    assert found["s"] == (1, 2, 3, 4, 5, 6, 8) and found["t"] == (128, 256, 384, 512)
    assert ladders("sm_90a", warps=8)["warps"] == (4, 8, 12, 16)
    assert ladders("sm_80", warps=8)["warps"] == (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


@pytest.mark.parametrize(
    "arch, config, why",
    [
        ("sm_90a", dict(p=128, q=256, s=4, t=256), ""),
        ("sm_90a", dict(p=128, q=256, s=5, t=256), "245,760 bytes of shared memory"),
        ("sm_86", dict(s=4), "131,072 bytes of shared memory"),
        ("sm_90a", dict(p=256, q=256, t=512), "128 registers"),
        ("sm_90a", dict(p=128, q=256), ""),  # lowering adds a warpgroup
        ("sm_80", dict(p=128, q=256), "256 registers"),
        ("sm_80", dict(p=32, q=32, r=256, t=32), "would hold 1 warps"),
        ("sm_90a", dict(size=512), "16 blocks"),
    ],
)
def test_pruning(arch, config, why):
    gpu = target.named(arch)
    best, other = (Footprint.of(product(**each).program, gpu) for each in ({}, config))
    objection = other.objection(best, gpu, 132)
    assert why in objection and bool(why) == bool(objection)
    assert not other.objection(other, gpu, 132)


def test_the_guide_follows_a_ridge_that_no_single_step_stays_on():
    axes = tuple(Axis(name, tuple(1 << step for step in range(9))) for name in "abcde")

    def cost(a, b, c, d, e):
        return math.exp(0.3 * abs(a - b) + 0.08 * abs(a - 6) + 0.1 * abs(c - 2) + 0.03 * abs(d - 5)) if e < 6 else None

    guide, flying, times = Guide(Space(axes, (4,) * 5)), [], []
    while len(times) < 240:
        while len(flying) < 16 and (point := guide.propose()):
            guide.begin(point)
            flying.append(point)
        guide.tell(point := flying.pop(0), cost(*point))
        times.append(cost(*point) or math.inf)
    assert min(times) == 1


def test_the_guide_learns_what_is_refused_and_finds_an_island_among_it():
    rows, threads = (32, 64, 96, 128, 192, 256), (128, 256, 384, 512)
    axes = Axis("a", rows), Axis("b", rows), Axis("c", (1, 2, 3, 4, 5, 6), True), Axis("d", threads)
    guide, found, refused = Guide(Space(axes, (3, 3, 1, 1))), [], 0
    while len(found) < 40:
        a, b, c, d = point = guide.propose()
        if 2 * rows[a] % threads[d]:
            guide.refuse(point)
            refused += 1
        else:
            guide.begin(point)
            found.append((0.9 if threads[d] == 384 else 1) + 0.1 * abs(b - 3))
            guide.tell(point, found[-1])
    assert min(found) == 0.9 and refused < 60  # two points in three are


@pytest.mark.parametrize("slowdown, timed", [(2, 3), (1.1, 5)])
def test_a_fallback_gets_two_chances(timed_gpu, alone, slowdown, timed):
    timed_gpu.execute, timed_gpu.cost = False, lambda launch: 1 if "wgmma" in launch.code.source.lower() else slowdown
    tuned = pytile.autotune(
        vary={"r": [16], "t": [128, 32, 64, 96, 192]}, budget=600, skip_check=True, rep=3, progress=False
    )
    kernel = tuned(pytile.kernel(product))(256, 64, 16)
    assert kernel.config["t"] == 128 and sum(trial.latency is not None for trial in kernel.trials) == timed
    assert all("`wgmma-declined`" in trial.reason for trial in kernel.trials if trial.latency is None)


def test_a_search_finds_the_fastest_and_says_why_it_left_the_others(timed_gpu, alone, caplog):
    timed_gpu.cost = lambda launch: {32: 3, 64: 2}.get(launch.block[0], 1) + launch.shared_bytes / 1e6
    vary = {"threads": [96, 64, 32], "spare": [1, 1 << 20], "stop": [50, 40], "idle": [0, 1]}
    kernel = tune(vary, ref_prog=lambda x: x * 2).compile(x := ints(50))
    assert kernel.config == dict(threads=64, spare=1, stop=50, idle=0) == kernel.trials[0].config
    assert_close(kernel(x), x * 2)
    reasons = "\n".join(trial.reason for trial in kernel.trials)
    assert all(why in reasons for why in ("not that many", "its tiles need", "never written", "same code as"))
    assert len(kernel.trials) == 24 and sum(trial.latency is not None for trial in kernel.trials) == 2
    assert "never written" in caplog.text and "shared" not in caplog.text and "same code" not in caplog.text


def test_without_a_reference_one_that_does_less_does_not_win(timed_gpu, alone):
    timed_gpu.cost = lambda launch: 2 - ("40" in launch.code.source.partition("__global__")[2].replace("#line 40", ""))
    kernel = tune({"stop": [40, 50]}).compile(ints(50))
    assert kernel.config == {"stop": 50} and "never written" in kernel.trials[1].reason


def test_workers_lower_and_compile(timed_gpu, monkeypatch):
    monkeypatch.setattr(_search, "_threads", lambda: 1)
    lowered, lower = [], pytile.lower.lower
    monkeypatch.setattr(pytile.lower, "lower", lambda *args: lowered.append(args[2]) or lower(*args))
    timed_gpu.cost = lambda launch: launch.block[0]
    x = timed_gpu.allocate(256).view("float32")[1:51]
    x[:] = ints(50)
    tuned = tune({"threads": [64, 32, 2000], "idle": [0, 1]}, ref_prog=lambda x: x * 2)
    assert_close(tuned(x), x * 2)
    kernel = tuned.compile(x)
    assert kernel.config["threads"] == 32 and len(lowered) == len(set(lowered))  # of the first configuration alone
    assert kernel.get_kernel_source() == double.compile(x, **kernel.config).get_kernel_source()


def test_a_worker_that_dies_leaves_its_work_to_the_caller():
    workers = _workers.Workers(1)
    workers._ask(b"no job")
    workers._processes[0].kill()
    kernel = pytile.compile(product(64, 64, 64))
    assert workers.order(kernel, target.DEFAULT, Variant()).collect() == ""
    workers.close()


def test_the_budget_ends_a_search_once_something_works(timed_gpu, alone):
    kernel = tune({"threads": [96, 128], "idle": None}, budget=1e-9).compile(ints(50))
    assert kernel.config["threads"] == 128 and sum(trial.latency is not None for trial in kernel.trials) == 1


def test_the_cpu_takes_the_first_that_works(interpret):
    tuned, x = tune(["threads", "spare"]), ints(50)
    assert_close(tuned(x), x * 2)
    assert [trial.config for trial in tuned.compile(x).trials] == [{"threads": 64, "spare": 1}]
    assert tuned.compile(x, threads=32).config is None
    assert pickle.loads(pickle.dumps(tuned)).compile(x).config == {"threads": 64, "spare": 1}


def test_when_nothing_works_the_error_says_why(interpret):
    with pytest.raises(pytile.CompileError, match="(?s)no configuration of double works.*differ"):
        tune({"stop": [50], "mode": ["add", "times"]}, ref_prog=lambda x: x + 1)(ints(50))
    with pytest.raises(pytile.CompileError, match="not that many"):
        tune({"threads": [96], "idle": None})(ints(50))


def test_results_are_stored(interpret, results, monkeypatch):
    vary, x = {"threads": None, "mode": ["times", "other"], "pass_configs": [{}, {"tl.disable_wgmma": True}]}, ints(50)
    first = tune(vary).compile(x)
    (path,) = (results / "v2").iterdir()
    record = json.loads(path.read_text())
    assert record["format"] == 2 and record["trials"][0]["values"] == [64, 0, 0]
    assert record["problem"]["vary"][:2] == [["threads", "64", []], ["mode", "'times'", ["'times'", "'other'"]]]
    record["trials"][0]["values"] = [32, 1, 1]
    path.write_text(json.dumps(record))
    again = tune(vary).compile(x)
    assert again.config == {"threads": 32, "mode": "other", "pass_configs": {"tl.disable_wgmma": True}}
    assert again.latency == first.latency
    for damaged in [32, 2, 0], [32, -1, 0], [True, 0, 0], ["32", 0, 0], [32, 0], [4096, 0, 0], None:
        record["trials"][0]["values"] = damaged
        path.write_text(json.dumps(record))
        assert tune(vary).compile(x).config == first.config


@pytest.mark.parametrize(
    "options, error, text",
    [
        (dict(), pytile.CompileError, "configurations or arguments to vary"),
        (dict(vary=["threads"], configs=[{}]), pytile.CompileError, "not both"),
        (dict(vary=[]), TypeError, "one or more arguments"),
        (dict(vary=[{"threads": 32}]), TypeError, "one or more arguments"),
        (dict(vary={"threads": 32}), TypeError, "`threads` a list"),
        (dict(vary={"mode": "add"}), TypeError, "`mode` a list"),
        (dict(vary="treads"), pytile.CompileError, "`treads`, which is not a static parameter"),
        (dict(vary=["mode"]), pytile.CompileError, "what values `mode` may take"),
        (dict(vary={"pass_configs": [{"nothing": 1}]}), pytile.CompileError, "nothing"),
        (dict(vary=["threads"], budget=0), ValueError, "budget"),
        (dict(vary=["threads"], budget=math.nan), ValueError, "budget"),
    ],
)
def test_mistakes(options, error, text):
    with pytest.raises(error, match=text):
        pytile.autotune(**options)(double)


@pytest.mark.gpu
def test_a_real_search(monkeypatch):
    monkeypatch.setattr(_search, "_threads", lambda: 2)
    a = np.random.default_rng(0).uniform(-1, 1, (512, 512)).astype("float16")
    want = a.astype("float32") @ a.astype("float32")
    tuned = pytile.autotune(vary=list("pqrst"), budget=6, ref_prog=lambda a: want, supply_prog=lambda _: [a])
    kernel = tuned(pytile.kernel(out_idx=-1)(product))(512)
    assert not any("differ" in trial.reason for trial in kernel.trials)
    assert_close(kernel(a), want, rtol=1e-3, atol=1e-3)
