"""An operator's third call with like tensors repeats the second one's launches, and must do what the first did."""

import pytest

from pytile import ops
from pytile.runtime import replays


@pytest.fixture
def on_gpu(fake_gpu, torch):
    fake_gpu.pretend_torch_has_cuda(torch)
    return lambda x: torch.empty(x.shape, dtype=x.dtype, device="cuda:0").copy_(x)


def test_a_replay_reads_the_new_tensors_without_running_the_function(on_gpu, torch):
    def total(x, dim):
        runs.append(dim)
        return ops._scan.run_cumsum(x, ops._scan.Along(dim, False), None), None

    runs, replayed = [], replays.replayed(total)
    for dim, turned in [(1, False)] * 4 + [(1, True)] * 3:  # the second kind is copied first
        x = torch.randint(9, (6, 8), dtype=torch.float32)
        got, nothing = replayed(on_gpu(x.T).T if turned else on_gpu(x), dim)
        assert torch.equal(got, x.cumsum(dim)) and nothing is None
    assert len(runs) == 4


def test_a_replay_is_for_one_alignment_and_takes_the_present_stream(on_gpu, fake_gpu, torch):
    fake_gpu.execute = False
    replayed, memory = replays.replayed(ops._rows.run_softmax), on_gpu(torch.zeros(257))
    for fake_gpu.thread.stream, start in (0, 0), (0, 0), (5, 0), (5, 1):
        replayed(memory[start : start + 256].view(2, 128), 1)
    assert [launch.stream for launch in fake_gpu.launches] == [0, 0, 5, 5]
    first, _, third, shifted = (launch.code for launch in fake_gpu.launches)
    assert first is third and first is not shifted


@pytest.mark.gpu
def test_operators_repeat_their_results_and_gradients(cuda_torch):
    def step(x, weight, scale):
        y, x = ops.rms_norm(x, scale, residual=x)
        return (ops.matmul(y, weight.T) * x).sum()

    def results(seed):
        torch.manual_seed(seed)
        shapes = (2, 200, 128), (128, 128), (128,)
        inputs = [torch.randn(shape, device="cuda").bfloat16().requires_grad_() for shape in shapes]
        loss = step(*inputs)
        return loss, *torch.autograd.grad(loss, inputs)

    torch = cuda_torch
    first, _, _, replay = map(results, (0, 1, 2, 0))
    assert all(map(torch.equal, first, replay))
