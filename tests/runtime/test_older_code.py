"""PYTILE_GPU_ARCH: a GPU runs the code of an older architecture, under that one's limits."""

import kernels
import pytest
from numpy.testing import assert_array_equal
from support import ints

import pytile
import pytile.language as T


@pytest.mark.parametrize(
    ("capability", "arch", "kib", "is_ptx"),
    [
        ((9, 0), "sm_75", 64, True),
        ((9, 0), "sm_89", 99, True),
        ((12, 0), "sm_80", 99, True),
        ((8, 6), "sm_80", 99, False),
    ],
)
def test_a_gpu_runs_older_code(fake_gpu, monkeypatch, capability, arch, kib, is_ptx):
    fake_gpu.capability = capability
    monkeypatch.setenv("PYTILE_GPU_ARCH", arch)
    found, a = pytile.device_properties(), ints(8)
    assert (found.arch, found.shared_bytes) == (arch, kib * 1024)
    assert_array_equal(pytile.compile(kernels.add(8), out_idx=2)(a, a), a * 2)
    (image,) = fake_gpu.images
    assert image.startswith(b"\x7fELF") != is_ptx and (not is_ptx or f".target {arch}\n".encode() in image)


def test_the_older_limits_hold(fake_gpu, monkeypatch):
    @T.prim_func
    def large(x: T.Tensor((20_000,), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((20_000,), "float32")
            T.copy(x, tile)
            T.copy(tile, x)

    monkeypatch.setenv("PYTILE_GPU_ARCH", "sm_75")
    with pytest.raises(pytile.CompileError, match="sm_75 has 65,536"):
        pytile.compile(large)
    with pytest.raises(pytile.BackendError, match="compiled for sm_90a, which GPU 0 .* cannot run"):
        pytile.compile(large, arch="sm_90a")(ints(20_000))


@pytest.mark.parametrize(("capability", "arch"), [((8, 6), "sm_89"), ((10, 0), "sm_90a"), ((9, 0), "turing")])
def test_code_that_the_gpu_cannot_run_is_refused(fake_gpu, monkeypatch, capability, arch):
    fake_gpu.capability = capability
    monkeypatch.setenv("PYTILE_GPU_ARCH", arch)
    with pytest.raises(pytile.BackendError, match=f"PYTILE_GPU_ARCH is '{arch}'.* one of sm_75, sm_80"):
        pytile.compile(kernels.add(8))
