"""Tuning results on disk: what finds them again, what does not, and what a bad file costs."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import pytile
from pytile.support import cache
from pytile.testing import assert_close

FORMAT_1 = Path(__file__).parent / "format1"
SOURCE = (FORMAT_1 / "stored_kernel.py").read_text()
X = np.arange(50, dtype="float32")


@pytest.fixture
def tune(timed_gpu, tmp_path):
    """Tune a fresh copy of the kernel, after an edit. Gives the kernel, and whether anything had to run."""
    timed_gpu.cost = lambda launch: 96 / launch.block[0]

    def tune(x=X, edit=("", ""), arguments=(), **options):
        path = tmp_path / f"copy{len(list(tmp_path.iterdir()))}.py"
        path.write_text(SOURCE.replace(*edit))
        timed_gpu.launches.clear()
        return runpy.run_path(str(path))["tuned"](**options).compile(x, *arguments), bool(timed_gpu.launches)

    return tune


def test_format_1_still_opens(tune, results, timed_gpu):
    """The sample does not say what check its winner passed, so that is run once, and nothing is timed."""
    shutil.copytree(FORMAT_1 / "v1", results / "v1")
    kernel, _ = tune()
    assert [launch.block[0] for launch in timed_gpu.launches] == [64] and not tune()[1]
    assert (kernel.config, kernel.latency) == ({"threads": 64}, 1.5) and kernel.ref_latency > 0
    assert [trial.latency for trial in kernel.trials] == [3, 1.5, None] and "1024" in kernel.trials[2].reason
    assert_close(kernel(X), X + 1)


def test_format_1_keys_do_not_follow_pytiles_modules_or_classes(results, interpret, monkeypatch):
    """The first release stored this result. Its key holds dtypes, enums, macros, dataclasses and annotations."""
    shutil.copytree(FORMAT_1 / "v1", results / "v1")
    monkeypatch.setenv("PYTILE_ARCH", "sm_90a")
    (path,), sample = results.glob("v1/mix-*"), runpy.run_path(str(FORMAT_1 / "stored_statics.py"))
    kernel = sample["tuned"]().compile(X, others=(sample["Tensor"], sample["ceildiv"]))
    assert [trial.latency for trial in kernel.trials] == [
        row["latency"] for row in json.loads(path.read_text())["trials"]
    ]


def test_a_winner_of_a_weaker_check_is_not_trusted(tune, results):
    """64 threads are the fastest, and leave the last element out."""
    edit = "T.Parallel(x.shape[0])", "T.Parallel(x.shape[0] - threads // 64)"
    assert tune(edit=edit, ref_prog=None, skip_check=True)[0].config == {"threads": 64}
    assert tune(edit=edit, ref_prog=None)[0].config == {"threads": 32}

    before = set(results.glob("v1/*"))
    assert tune(edit=edit)[0].config == {"threads": 32}
    (path,) = set(results.glob("v1/*")) - before
    record = json.loads(path.read_text())
    del record["checked"]
    path.write_text(json.dumps(record | {"best": 1, "trials": [{"latency": 1, "reason": ""}] * 3}))
    assert tune(edit=edit)[0].config == {"threads": 32}


def test_a_result_that_no_reference_checked_keeps_its_times_if_the_configurations_agree(tune, timed_gpu):
    unchecked, _ = tune(ref_prog=None, skip_check=True)
    assert tune(ref_prog=None)[0].trials == unchecked.trials and len(timed_gpu.launches) == 2
    assert not tune(ref_prog=None)[1] and not tune(ref_prog=None, skip_check=True)[1]


def test_another_process_finds_the_result(tmp_path, interpret):
    script = """
        import runpy, sys, numpy
        kernel = runpy.run_path(sys.argv[1])["tuned"]().compile(numpy.ones(9, "float32"))
        print(kernel.config, kernel.latency, kernel.trials)
    """
    first, second = (run_python(tmp_path, script, FORMAT_1 / "stored_kernel.py", PYTHONHASHSEED=n) for n in "12")
    assert first == second


def test_what_the_key_holds(tune, timed_gpu, monkeypatch):
    timed_gpu.execute = False
    assert tune(skip_check=True)[1]
    for same in {"x": X + 1}, {"edit": ("import pytile\n", "\n\nimport pytile\n")}, {"rep": 2}:
        assert not tune(skip_check=True, **same)[1]
    for other in [
        {"x": X[:40]},
        {"x": X.astype("float16")},
        {"x": np.repeat(X, 2)[::2]},
        {"arguments": ["float16"]},
        {"threads": (32, 64)},
        {"supply_prog": lambda params: [X]},
        {"edit": ("shifted(x[i])", "shifted(-x[i])")},
        {"edit": ("value + OFFSET", "value - OFFSET")},
        {"edit": ("OFFSET = 1", "OFFSET = 2")},
        {"edit": ("@pytile.kernel", "@pytile.kernel(compile_flags='--use_fast_math')")},
    ]:
        assert tune(skip_check=True, **other)[1], other
    timed_gpu.execute = True
    assert tune()[1] and tune(atol=0)[1] and tune(edit=("x + 1", "1 + x"))[1] and not tune()[1]
    monkeypatch.setattr("pytile.runtime.driver.Device.name", property(lambda device: "Another GPU"))
    assert tune()[1]
    monkeypatch.setenv("PYTILE_RETUNE", "1")
    assert tune()[1]


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff\xfe\0", b'{"format": 1, "pro', b"[]", b"[" * 5000]
    + [{"best": best} for best in (2, 3, -2, True, "1", None)]
    + [{"format": 2}, {"problem": {}}, {"trials": []}, {"trials": [1, 2, 3]}, {"ref_latency": "fast"}]
    + [{"trials": [{"latency": latency, "reason": ""}] * 3} for latency in (float("nan"), -1, 10**400)]
    + [{"best": 2, "trials": [{"latency": 1, "reason": ""}] * 3}],  # sound, but it no longer compiles
    ids=lambda damage: str(damage)[:30],
)
def test_a_bad_file_is_replaced(tune, results, damage):
    shutil.copytree(FORMAT_1 / "v1", results / "v1")
    (path,), before = results.glob("v1/shift-*"), set(results.glob("v1/*"))
    path.write_bytes(
        damage if isinstance(damage, bytes) else json.dumps(json.loads(path.read_text()) | damage).encode()
    )
    kernel, searched = tune()
    assert searched and kernel.config == {"threads": 64}
    assert json.loads(path.read_text())["best"] == 1 and set(results.glob("v1/*")) == before


def test_a_failed_write_keeps_the_old_file_and_says_so(tune, results, monkeypatch, caplog):
    tune()
    (path,) = results.glob("v1/*")
    before = path.read_bytes()

    def full(*paths):
        raise OSError("No space left on device")

    monkeypatch.setenv("PYTILE_RETUNE", "1")
    monkeypatch.setattr("os.replace", full)
    assert tune()[0].config == {"threads": 64} and "cannot be kept: No space left" in caplog.text
    assert path.read_bytes() == before and list(results.glob("v1/*")) == [path]


def test_results_outlive_the_compiled_code(tune, cold_cache, monkeypatch):
    monkeypatch.delenv("PYTILE_TUNING_DIR")
    tune()
    monkeypatch.setenv("PYTILE_CACHE_MAX_BYTES", "4000")
    for number in range(200):
        cache.store(cache.key(str(number)), {"part": bytes(100)})
    monkeypatch.setenv("PYTILE_CACHE_MAX_BYTES", "0")
    assert len(list(cold_cache.glob("tuning/v1/shift-*.json"))) == 1 and not tune()[1]


def test_format_2_still_opens(interpret, results):
    """The sample's winner is not the configuration that a search on the CPU would take."""
    shutil.copytree(FORMAT_1.with_name("format2") / "v2", results / "v2")
    stored = runpy.run_path(str(FORMAT_1 / "stored_kernel.py"))
    vary = {"threads": None, "dtype": ["float64", "float32"]}
    kernel = pytile.autotune(vary=vary, budget=5, ref_prog=stored["reference"])(stored["shift"]).compile(X)
    assert (kernel.config, kernel.latency) == ({"threads": 64, "dtype": "float64"}, 0.25)
