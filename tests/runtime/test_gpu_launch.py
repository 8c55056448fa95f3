"""Launching on a real GPU: streams, threads, graphs, very large tensors, forks, faults and memory."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import kernels
import pytest
from support import run_python

import pytile
import pytile.language as T

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch(cuda_torch):
    return cuda_torch


def test_a_launch_follows_the_work_on_a_side_stream(torch):
    kernel, side = pytile.compile(kernels.add(4096), out_idx=2), torch.cuda.Stream()
    a = torch.zeros(4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for value in (1, 2, 3):
            torch.cuda._sleep(200_000_000)  # a launch on any other stream would overtake the fill
            a.fill_(value)
            assert (kernel(a, a) == 2 * value).all()


def test_worker_threads_with_streams_of_their_own(torch):
    shared = pytile.compile(kernels.add(1000))
    totals = [torch.zeros(1000, device="cuda") for _ in range(8)]
    steps = [torch.full((1000,), float(n), device="cuda") for n in range(8)]
    torch.cuda.synchronize()

    def work(n):
        own = pytile.compile(kernels.add(1000, block=32 * (n + 1)))
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(200):
                shared(totals[n], steps[n], totals[n])
                own(totals[n], steps[n], totals[n])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    torch.cuda.synchronize()
    assert [total.unique().tolist() for total in totals] == [[400 * n] for n in range(8)]


def test_a_warm_kernel_is_a_new_threads_first_use_of_cuda(torch):
    kernel = pytile.compile(kernels.add(64))
    a, b, c = (torch.ones(64, device="cuda") for _ in range(3))
    kernel(a, a, b)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernel, a, b, c).result()
    assert (c == 3).all()


def test_graph_capture_once_warm(torch):
    @pytile.kernel
    def shifted(x, amount: T.float32):
        y = T.empty(x.shape, x.dtype)
        with T.Kernel(1, threads=64):
            for i in T.Parallel(x.shape[0]):
                y[i] = x[i] + amount
        return y

    x, graph = torch.zeros(256, device="cuda"), torch.cuda.CUDAGraph()
    shifted(x, 0.0)
    with torch.cuda.graph(graph):
        y = shifted(shifted(x, 1.0), 10.0)
    for value in (5, 6):
        x.fill_(value)
        graph.replay()
        assert (y == value + 11).all()


def test_a_device_that_is_not_current(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    kernel = pytile.compile(kernels.add(64), out_idx=2)
    for device in ("cuda:0", "cuda:1") * 2:
        a = torch.ones(64, device=device)
        assert torch.equal(kernel(a, a), a * 2)
        assert torch.cuda.current_device() == 0


def require_memory(torch, gib):
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("n", [2**31 - 2**24 - 1, 2**31 - 1, 2**31 + 1027, 2**32 + 5])
def test_vectors_around_2_to_the_31(torch, n, dynamic):
    require_memory(torch, 24)
    kernel = pytile.compile(kernels.add(T.dynamic("n") if dynamic else n, "int8", block=4096), out_idx=2)
    a = torch.randint(-60, 60, (n,), dtype=torch.int8, device="cuda")
    for _ in range(2):
        assert torch.equal(kernel(a, a), a + a)
        a.neg_()
    del a
    torch.cuda.empty_cache()


def test_a_small_view_that_spans_more_than_2_to_the_31(torch):
    require_memory(torch, 8)
    kernel, whole = pytile.compile(kernels.strided_copy("int8")), torch.zeros(5, 2**30, dtype=torch.int8, device="cuda")
    for _ in range(2):
        x = torch.randint(1, 100, (5, 70), dtype=torch.int8, device="cuda")
        kernel(x, whole[:, -70:])
        assert torch.equal(whole[:, -70:], x)
    assert not whole[:, :-70].any()


def test_parameters_and_tensors_that_require_grad_are_used_in_place(torch):
    kernel = pytile.compile(kernels.add(64))
    a, c = torch.ones(64, device="cuda", requires_grad=True), torch.nn.Parameter(torch.zeros(64, device="cuda"))
    for _ in range(2):
        kernel(a, c, c)
    assert (c == 2).all()


def test_no_tensor_is_kept_and_memory_stays_flat_over_100000_launches(torch, posix):
    kernel, a = pytile.compile(kernels.add(64), out_idx=2), torch.ones(64, device="cuda")

    def memory_after(launches):
        for _ in range(launches):
            kernel(a, a)
        torch.cuda.synchronize()
        with open("/proc/self/statm") as status:
            return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE"), torch.cuda.memory_allocated()

    gc.collect()
    (host, device), (host_later, device_later) = memory_after(10_000), memory_after(100_000)
    assert host_later - host < 800_000 and device_later == device  # less than a pointer for each launch
    references = [weakref.ref(a), weakref.ref(kernel(a, a))]
    a = None
    assert [reference() for reference in references] == [None, None]


def test_host_arrays_need_no_torch_and_a_fork_is_explained(tmp_path, posix):
    script = """
        import os, sys, kernels, numpy, pytile
        kernel, a = pytile.compile(kernels.add(8), out_idx=2), numpy.ones(8, "float32")
        assert kernel(a, a).sum() == 16 and "torch" not in sys.modules
        if not os.fork():
            try:
                kernel(a, a)
            except pytile.BackendError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        assert kernel(a, a).sum() == 16
    """
    assert "forked after CUDA had started" in run_python(tmp_path, script, PYTILE_BACKEND="cuda")


def test_a_failed_device_assertion_is_a_kernel_fault(tmp_path):
    script = """
        import numpy, pytile, pytile.language as T

        @pytile.kernel
        def check(x):
            with T.Kernel(1, threads=1):
                T.device_assert(x[0] > 0, "not positive")

        try:
            check(numpy.zeros(1, "int32"))
        except pytile.KernelFault as error:
            print(error)
    """
    assert "assertion failed: not positive" in run_python(tmp_path, script, PYTILE_BACKEND="cuda")
