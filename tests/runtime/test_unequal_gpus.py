"""Every way of calling compiles for the GPU of its arrays. Here the current one is an sm_86, and the other an sm_90."""

import pytest
from fake_gpu import SM_COUNT, FakeGpu

import pytile
import pytile.language as T
from pytile import lower, ops

LARGE = 40_000  # float32s that fit the shared memory of only the second GPU


@pytest.fixture
def gpus(monkeypatch, torch):
    gpus = FakeGpu(monkeypatch, (8, 6), second=(9, 0))
    gpus.pretend_torch_has_cuda(torch)
    gpus.execute = False
    return gpus


@pytest.fixture
def on(gpus, torch):
    return lambda device, *shape, dtype=torch.float32: torch.empty(shape, dtype=dtype, device=f"cuda:{device}")


@pytest.fixture
def lowered(monkeypatch):
    """The architecture of each lowering."""
    archs, usual = [], lower.lower
    monkeypatch.setattr(lower, "lower", lambda *args: archs.append(args[1].arch) or usual(*args))
    return archs


def places(gpus):
    return [(launch.device, launch.code.target.arch) for launch in gpus.launches]


def mirror(x, size: int = LARGE):
    y = T.empty(x.shape, x.dtype)
    with T.Kernel(1):
        tile = T.alloc_shared(size, x.dtype)
        T.copy(x[0], tile)
        for i in T.Parallel(size):
            y[i] = tile[size - 1 - i]
    return y


def mirror_program(size):
    @T.prim_func
    def main(x: T.Tensor((size,), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared(size, "float32")
            T.copy(x, tile)
            for i in T.Parallel(size):
                x[i] = tile[size - 1 - i]

    return main


def test_properties_are_those_of_the_arrays_gpu(on):
    assert pytile.device_properties() == ("sm_86", SM_COUNT, 99 * 1024)
    assert pytile.device_properties(on(1, 4)) == ("sm_90a", 2 * SM_COUNT, 227 * 1024)


def test_a_decorated_function(gpus, on, lowered):
    kernel = pytile.kernel(mirror)
    kernel(on(1, LARGE))
    assert set(lowered) == {"sm_90a"}
    with pytest.raises(pytile.CompileError, match="sm_86 has 101,376"):
        kernel(on(0, LARGE))
    for device in (0, 1, 1, 0, 0):  # of which the repeats go through entries
        kernel(on(device, 64), 64)
    assert places(gpus) == [(device, ("sm_86", "sm_90a")[device]) for device in (1, 0, 1, 1, 0, 0)]
    for device, arch in enumerate(["sm_86", "sm_90a"]):
        assert f".target {arch}" in kernel.compile(on(device, 64), 64).get_ptx()


@pytest.mark.parametrize("make", [lambda size: pytile.compile(mirror_program(size)), pytile.jit(mirror_program)])
def test_a_program_without_arrays_must_suit_some_gpu(gpus, on, make):
    kernel = make(LARGE)
    kernel(on(1, LARGE))
    assert places(gpus) == [(1, "sm_90a")]
    with pytest.raises(pytile.CompileError, match="sm_86 has"):
        kernel(on(0, LARGE))
    with pytest.raises(pytile.CompileError, match="sm_86 has"):
        make(2 * LARGE)


def test_ready_made_kernels_take_their_plans_from_it(gpus, on, torch, lowered):
    a, q = on(1, 4096, 4096, dtype=torch.float16), on(1, 1, 64, 1024, 64, dtype=torch.float16)
    ops.matmul(a, a)
    ops.attention(q, q, q)
    assert all(SM_COUNT < launch.grid[0] <= 2 * SM_COUNT for launch in gpus.launches)
    ops.softmax(a)
    ops.cumsum(a, 0)
    assert set(places(gpus)) == {(1, "sm_90a")} and "sm_86" not in lowered
    assert gpus.launches[-1].shared_bytes > 50_000
    ops.cumsum(on(0, 4096, 4096, dtype=torch.float16), 0)
    assert gpus.launches[-1].shared_bytes < 25_000


def test_a_fusion(gpus, on, lowered):
    fused, x = pytile.fuse(lambda x: x.T + 1, tma=True), on(1, 256, 256)
    fused(x)
    assert set(lowered) == {"sm_90a"} and "cp.async.bulk.tensor" in fused.compile(x).get_ptx()
    fused(on(0, 256, 256))
    assert places(gpus) == [(1, "sm_90a"), (0, "sm_86")]


def test_an_operator(gpus, on):
    pytile.torch.custom_op("unequal::mirror", pytile.kernel(mirror))(on(1, LARGE))
    assert places(gpus) == [(1, "sm_90a")]
