"""A tuned function chooses for the GPU of its arrays."""

import sys

import pytile
import pytile.language as T


def test_a_choice_for_one_gpu_is_not_used_on_another(timed_gpu, torch, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)  # the real one has no stream for a GPU of the mock
    timed_gpu.capability, timed_gpu.second, timed_gpu.execute = (8, 6), (9, 0), False
    timed_gpu.cost = lambda launch: 1e6 / launch.shared_bytes
    timed_gpu.pretend_torch_has_cuda(torch)

    @pytile.autotune(configs=[{"size": 40_000}, {"size": 64}], skip_check=True)
    @pytile.kernel
    def mirror(x, size):
        with T.Kernel(1):
            tile = T.alloc_shared(size, x.dtype)
            T.copy(x[0], tile)
            for i in T.Parallel(size):
                x[i] = tile[size - 1 - i]

    for device, size in [(1, 40_000), (0, 64), (1, 40_000), (0, 64)]:
        mirror(torch.zeros(40_000, device=f"cuda:{device}"))
        assert (timed_gpu.launches[-1].device, timed_gpu.launches[-1].shared_bytes) == (device, 4 * size)
