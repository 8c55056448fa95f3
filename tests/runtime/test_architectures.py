"""Each architecture is known with its own limits, and the ready-made kernels and the examples fit within them."""

import runpy

import kernels
import numpy as np
import pytest
from support import ROOT

import pytile
from pytile import backends, ops, target
from pytile.ops import _gradients
from pytile.runtime import nvrtc


@pytest.fixture
def code_of(monkeypatch):
    """The code that a call would launch on an architecture. Nothing runs."""

    def find(arch, function, *args, **kwargs):
        found = []
        monkeypatch.setenv("PYTILE_BACKEND", "emulate")
        monkeypatch.setenv("PYTILE_ARCH", arch)
        monkeypatch.setattr(backends, "run", lambda signature, call, backend, code: found.append(code))
        function(*args, **kwargs)
        return found[-1]

    return find


def shared_bytes(code):
    return max(function.shared_bytes for function in code.functions)


def test_each_architecture_of_nvrtc_up_to_sm_121_is_known():
    listed = {each for each in nvrtc._bindings().nvrtcGetSupportedArchs()[1] if 75 <= each <= 121} - {101}  # now 110
    assert listed | {88, 107} <= {each.capability for each in target.TARGETS.values()}


@pytest.mark.parametrize(("arch", "kib"), [("sm_88", 99), ("sm_107", 227), ("sm_107a", 227)])
def test_a_recent_architecture_needs_an_nvrtc_that_has_it(interpret, monkeypatch, arch, kib):
    monkeypatch.setenv("PYTILE_ARCH", arch)
    assert pytile.device_properties().shared_bytes == kib * 1024
    status, listed = nvrtc._bindings().nvrtcGetSupportedArchs()
    if target.named(arch).capability in listed:
        assert f".target {arch}" in pytile.compile(kernels.add(8), arch=arch).get_ptx()
    monkeypatch.setattr(nvrtc._bindings(), "nvrtcGetSupportedArchs", lambda: (status, [80, 90]))
    with pytest.raises(pytile.BackendError, match=f"cannot compile for {arch}; install a newer NVRTC"):
        pytile.compile(kernels.add(8), arch=arch)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_120"])
@pytest.mark.parametrize(("shape", "dim"), [((64, 100_000), 1), ((4096, 1024), 0), ((1 << 18, 16), 0)])
def test_four_blocks_of_a_scan_share_an_sm(code_of, arch, shape, dim):
    code = code_of(arch, ops.cumsum, np.empty(shape, "float32"), dim)
    assert code.target.blocks_with(shared_bytes(code)) >= 4


@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_120"])
def test_the_largest_plans_fit_the_smallest_gpus(code_of, arch):
    head, matrix = np.empty((1, 1, 256, 256), "float16"), np.empty((2048, 2048), "float16")
    lines = np.empty((2, 511, 31), "float32")
    pages, table = np.empty((4, 16, 1, 512), "float16"), np.zeros((1, 4), "int32")
    for function, *args in [
        (ops.paged_attention, np.empty((1, 64, 512), "float16"), pages, pages, table, table[:, 0]),
        (ops.attention, head, head, head),
        (ops.attention, *[head.astype("float64")] * 3),
        (ops.matmul, matrix, matrix),
        (ops.softmax, lines, 1),
        (_gradients.softmax_backward, lines[:, :255], lines[:, :255], 1),
    ]:
        assert shared_bytes(code_of(arch, function, *args)) <= target.named(arch).shared_bytes


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_the_gradients_of_the_widest_heads_fit_64_kb(code_of, torch, dtype):
    head = torch.empty((1, 1, 64, 512 // np.dtype(dtype).itemsize), dtype=getattr(torch, dtype), requires_grad=True)
    code = code_of("sm_75", lambda: ops.attention(head, head, head).sum().backward())
    assert "backward" in code.program.name and shared_bytes(code) <= 64 * 1024


@pytest.mark.parametrize("arch", ["sm_86", "sm_120"])
@pytest.mark.parametrize("name", ["attention_backward", "linear_attention"])
def test_the_largest_examples_take_tiles_that_fit_99_kb(interpret, torch, monkeypatch, capsys, name, arch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("PYTILE_ARCH", arch)
    example = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("match torch.\n")
    assert not [remark.text for remark in example[name].compile(**example["FULL"]).remarks if remark.fallback]
