"""PYTILE_GPU_ARCH: a GPU runs the code of an older architecture, under that one's limits."""

import kernels
import pytest
from numpy.testing import assert_array_equal
from support import ints, run_python, target_at_hand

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


READY_MADE = """
    import ml_dtypes, numpy as np, pytile
    from numpy.testing import assert_allclose, assert_array_equal
    from pytile import ops

    rng = np.random.default_rng(0)
    a, b = rng.integers(-2, 3, (100, 64)), rng.integers(-2, 3, (64, 80))
    for dtype in "float16", "bfloat16", "int8", "float8_e4m3fn":
        assert_array_equal(ops.matmul(a.astype(dtype), b.astype(dtype)).astype("float32"), a @ b)

    q, k, v = rng.normal(size=(3, 1, 1, 96, 128)).astype("float16")
    weights = np.exp(q[0, 0].astype(float) @ k[0, 0].T / 128**0.5) * np.tri(96)
    want = weights @ v[0, 0] / weights.sum(1, keepdims=True)
    assert_allclose(ops.attention(q, k, v, causal=True)[0, 0], want, atol=4e-3)
    pages = [each.reshape(6, 16, 1, 128) for each in (k, v)]
    last = ops.paged_attention(q[:, :, -1], *pages, np.arange(6, dtype="int32")[None], np.int32([96]))
    assert_allclose(last[0, 0], want[-1], atol=4e-3)

    x = rng.integers(-999, 999, 40_000).astype("int32")
    assert_array_equal(ops.cumsum(x, 0), x.cumsum())
    assert_array_equal(ops.topk(x, 9, 0).values, np.sort(x)[:-10:-1])
    print(pytile.device_properties().arch)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [75, 80, 86, 89])
def test_the_ready_made_kernels_of_an_older_gpu(tmp_path, capability):
    if target_at_hand().capability < capability:
        pytest.skip(f"needs an sm_{capability} GPU or a later one")
    arch = f"sm_{capability}"
    assert run_python(tmp_path, READY_MADE, PYTILE_BACKEND="cuda", PYTILE_GPU_ARCH=arch).split() == [arch]
