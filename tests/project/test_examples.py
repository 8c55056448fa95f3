"""The examples check themselves. They are also what users copy, so they must be on the fast paths."""

import runpy

import pytest
from inspection import fallbacks
from support import ROOT

EXAMPLES = {
    "matmul_epilogue": ("linear_relu", {"m": 4096, "n": 4096, "k": 4096}),
    "split_k": ("split_k_matmul", {"m": 64, "n": 128, "k": 32768}),
    "flash_attention": ("flash_attention", {"heads": 32, "length": 4096, "size": 128, "causal": True}),
    "top_p": ("top_p", {"rows": 64, "count": 128256}),
    "selective_scan": ("selective_scan", {"batch": 8, "channels": 1536, "length": 4096, "states": 16}),
}
# These need torch, and are tiled for Hopper. Each is named for its kernel.
WORKLOADS = {
    "layer_norm": {"m": 16384, "n": 4096},
    "layer_norm_backward": {"m": 16384, "n": 4096},
    "gemv": {"n": 14336, "k": 8192},
    "int4_gemm": {"m": 1024, "n": 8192, "k": 8192, "pairs": 4096, "groups": 64},
    "fp8_gemm": {"m": 4096, "n": 4096, "k": 7168, "steps": 56, "panels": 32},
    "stream_k": {"m": 2560, "n": 2048, "k": 16384},
    "grouped_gemm": {"tokens": 16384, "experts": 8, "n": 4096, "k": 4096},
    "attention_backward": {"heads": 32, "length": 4096, "size": 128},
    "varlen_attention": {"heads": 16, "size": 128, "longest": 3000},
    "split_kv_decoding": {"batch": 8, "capacity": 16384, "heads": 8, "group": 8, "size": 128},
    "linear_attention": {"heads": 128, "length": 2048, "size": 128, "width": 128},
    "top_k": {"m": 131072, "n": 256, "k": 8},
    "convolution": {"batch": 64, "height": 56, "width": 56, "channels": 256, "side": 3, "features": 256},
}


@pytest.fixture
def load(torch, monkeypatch):
    """Run a file of examples/ as a script there would be run, and return its names."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    return lambda name, **how: runpy.run_path(str(ROOT / "examples" / f"{name}.py"), **how)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_checks_itself(backend, capsys, name):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("match NumPy.\n")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_neither_falls_back_nor_spills_at_full_size(interpret, monkeypatch, name):
    monkeypatch.setenv("PYTILE_ARCH", "sm_80")
    function, sizes = EXAMPLES[name]
    kernel = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))[function].compile(**sizes)
    assert not fallbacks(kernel)
    assert not any(used.spill_store_bytes for used in kernel.resources().values())


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_checks_itself(backend, load, capsys, name):
    load(name, run_name="__main__")
    assert capsys.readouterr().out.endswith("match torch.\n")


@pytest.mark.parametrize("wrong", [1.002, float("nan"), float("inf")])
def test_one_element_beyond_its_bound_fails_a_workload(load, torch, wrong):
    compare, want = load("checking")["compare"], torch.ones(100, 100, dtype=torch.float64)
    got = want.half()
    got[0, 0] = 1.001
    assert 0.5 < compare(got, (want, 0.001)) < 1
    got[7, 9] = wrong
    with pytest.raises(AssertionError, match=r"1 elements .* at \(7, 9\)"):
        compare(got, (want, 0.001))


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_neither_falls_back_nor_spills_at_full_size(interpret, load, monkeypatch, name):
    monkeypatch.setenv("PYTILE_ARCH", "sm_90a")
    kernel = load(name)[name].compile(**WORKLOADS[name])
    assert not fallbacks(kernel)
    assert not any(used.spill_store_bytes or used.warnings for used in kernel.resources().values())


@pytest.mark.parametrize("backend", ["interpret", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_the_transformer_trains_and_decodes_as_torch_does(backend, load, capsys):
    load("transformer", run_name="__main__")
    assert capsys.readouterr().out.endswith("match torch.\n")


def test_a_nan_stays_in_its_own_sequence(backend, load, torch):
    example = load("varlen_attention")
    q, k, v, starts, longest = example["inputs"]([5, 20], 1, 32)
    want = example["varlen_attention"](q, k, v, starts, longest)[:5]
    k[5:] = v[5:] = torch.nan
    assert torch.equal(example["varlen_attention"](q, k, v, starts, longest)[:5], want)


def test_a_nan_past_a_caches_length_is_not_seen(backend, load, torch):
    example = load("split_kv_decoding")
    q, k, v, lengths = example["inputs"]([70, 7], 1, 2, 64)
    want = example["split_kv_decoding"](q, k, v, lengths, 2)
    k[1, 7:] = v[1, 7:] = torch.nan
    torch.testing.assert_close(example["split_kv_decoding"](q, k, v, lengths, 2), want, rtol=0, atol=0)
