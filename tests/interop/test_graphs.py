"""CUDA graphs. Each is replayed twice, on new data."""

import pytest
from support import run_python

import pytile
import pytile.language as T
from pytile import ops

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch(cuda_torch):
    return cuda_torch


@pytest.fixture
def replay(torch):
    """Capture a function with no call beforehand, and hold its replays to a reference."""

    def replay(function, reference, *shapes, dtype=torch.float32, **tolerance):
        inputs, graph = [torch.zeros(shape, device="cuda", dtype=dtype) for shape in shapes], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [function(*inputs) for _ in range(2)]  # by the thorough path, then by the quick one
        for _ in range(2):
            for each in inputs:
                each.copy_(torch.randint(-2, 3, each.shape))
            graph.replay()
            expected = reference(*(each.double() for each in inputs))
            for result in results:
                torch.testing.assert_close(result.double(), expected, **(tolerance or {"rtol": 0, "atol": 0}))

    return replay


def test_scratch_between_two_launches(replay):
    @pytile.kernel
    def reversed_twice_over(x):
        n = x.shape[0]
        scratch, y = T.alloc_global((n,), x.dtype), T.empty((n,), x.dtype)
        with T.Kernel(n, threads=1) as i:
            scratch[n - 1 - i] = x[i]
        with T.Kernel(n, threads=1) as i:
            y[i] = scratch[i] * 2
        return y

    replay(reversed_twice_over, lambda x: x.flip(0) * 2, (1000,))


def test_the_look_back_scan(replay):
    replay(lambda x: ops.cumsum(x, 0), lambda x: x.cumsum(0), (3_000_017,))


def test_kernels_with_tensor_maps_and_clusters(torch, replay):
    replay(ops.matmul, torch.matmul, (512, 256), (256, 1024), dtype=torch.float16)
    attention, shape = torch.nn.functional.scaled_dot_product_attention, (2, 2, 256, 64)
    replay(ops.attention, attention, shape, shape, shape, dtype=torch.float16, rtol=0, atol=1e-2)
    replay(pytile.fuse(lambda x: x.T + 1, tma=True), lambda x: x.T + 1, (512, 768))


def test_a_kernel_that_prints_and_asserts(replay):
    @pytile.kernel
    def checked(x):
        y = T.empty(x.shape, x.dtype)
        with T.Kernel(x.shape[0], threads=1) as i:
            T.device_assert(x[i] < 3, "too large")
            if x[i] > 2:
                T.print(x[i])
            y[i] = x[i]
        return y

    replay(checked, lambda x: x, (64,))


def test_a_backward_pass(torch, replay):
    def gradient(softmax, rms_norm):
        def function(x, weight):
            x = x.detach().requires_grad_()
            return torch.autograd.grad(softmax(rms_norm(x, weight), -1).square().sum(), x)[0]

        return function

    theirs = gradient(torch.softmax, lambda x, weight: torch.rms_norm(x, weight.shape, weight, 1e-6))
    replay(gradient(ops.softmax, ops.rms_norm), theirs, (37, 200), (200,), rtol=0, atol=1e-5)


def test_the_graphs_of_torch_compile(torch):
    operator = pytile.torch.custom_op("tests::graphed", pytile.fuse(lambda x: x.T * 3))
    function = torch.compile(lambda x: ops.cumsum(operator(x + 1), 1), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = torch.randint(-2, 3, (50_000, 3), device="cuda").float()
        assert torch.equal(function(x), ((x + 1).T * 3).cumsum(1))


def test_a_process_whose_first_use_of_pytile_is_captured(torch, tmp_path):
    script = """
        import torch
        x, graph = torch.zeros(100_000, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            import pytile
            y = pytile.ops.cumsum(x, 0)
        for value in (1, 2):
            x.fill_(value)
            graph.replay()
            print(int(y[-1]))
    """
    assert run_python(tmp_path, script).split() == ["100000", "200000"]
