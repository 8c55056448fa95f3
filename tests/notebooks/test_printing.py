"""T.print reaches sys.stdout before the call returns, and a failed assertion is a located fault, on every back end."""

import contextlib
import ctypes
import threading

import numpy as np
import pytest
from support import ints, run_python

import pytile
import pytile.language as T
from pytile.runtime import print_buffer


@pytest.fixture(params=["interpret", "emulate", "fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def anywhere(request, monkeypatch):
    """Each back end, and the GPU's path through a mock of the driver."""
    monkeypatch.setenv("PYTILE_BACKEND", "cuda" if request.param == "fake" else request.param)
    if request.param == "fake":
        add_print_buffers(request.getfixturevalue("fake_gpu"))
    return request.param


on_a_gpu = pytest.mark.parametrize("anywhere", ["fake", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def add_print_buffers(gpu):
    """Let the mock's launches end quietly when a thread stops, as the GPU's do."""
    launch, gpu.pinned = gpu.cuLaunchKernelEx, []

    def allocate(address, size, flags):
        gpu.pinned.append(ctypes.create_string_buffer(b"\xcd" * size.value))
        address._obj.value = ctypes.addressof(gpu.pinned[-1])
        return 0

    def launch_quietly(*args):
        with contextlib.suppress(pytile.KernelFault):
            return launch(*args)
        return 0

    gpu.cuMemHostAlloc, gpu.cuLaunchKernelEx, gpu.cuStreamIsCapturing = allocate, launch_quietly, lambda *_: 0


def test_values_of_every_kind_print_alike(anywhere, capsys):
    @pytile.kernel
    def kernel(x, n: T.int64):
        T.print(n > 0, msg="host")
        with T.Kernel(3, threads=1) as block:
            T.print(x[block], msg="50% é")
            T.print(x[block] > 1)
            T.print(n * block)
            T.print(T.cast(n, "uint64"))
            T.print(T.cast(-block, "int8"))
            T.print(msg="end")

    values = np.float16([0.5, np.inf, -3])
    expected = ["host False"]
    for block, x in enumerate(values):
        expected += [f"50% é {x:g}", str(x > 1), str(-(2**40) * block), str(2**64 - 2**40), str(-block), "end"]
    for _ in range(2):
        kernel(values, -(2**40))
        assert capsys.readouterr().out.splitlines() == expected


def test_tiles_print_in_order_block_by_block(anywhere, capsys):
    @pytile.kernel
    def kernel(x):
        with T.Kernel(5, threads=96) as block:
            tile = T.alloc_fragment((3, 50), "int32")
            T.copy(x[block, :, :], tile)
            T.print(tile)

    x = ints(5, 3, 50, dtype="int32")
    kernel(x)
    assert capsys.readouterr().out == "".join(f"tile[{i}, {j}] = {v}\n" for (_, i, j), v in np.ndenumerate(x))


@pytile.kernel
def gather(index, y):
    with T.Kernel(2, 3, threads=100) as (bx, by):
        table, picked = T.alloc_shared((100,), "int32"), T.alloc_shared((100,), "int32")
        t = T.get_thread_binding()
        table[t] = t * 2
        at = index[by, bx, t]
        T.device_assert(0 <= at < 100, "a bad index")
        picked[t] = table[at] // 2
        y[by, bx, t] = table[picked[99 - t]]


def test_a_failed_assertion_is_located_and_the_next_call_works(anywhere):
    index, y = ints(3, 2, 100, dtype="int32", low=0, high=100), np.zeros((3, 2, 100), "int32")
    bad = index.copy()
    bad[2, 1, 70] = 1 << 28
    for _ in range(2):
        with pytest.raises(pytile.KernelFault, match=r"assertion failed: a bad index.*block \(?1, 2") as caught:
            gather(bad, y)
        assert "T.device_assert" in caught.value.loc.text
        assert anywhere == "interpret" or "70" in caught.value.message
        gather(index, y)
        np.testing.assert_array_equal(y, index[..., ::-1] * 2)


def test_what_was_printed_before_a_failure_is_shown_and_no_later_launch_runs(anywhere, capsys):
    @pytile.kernel
    def kernel(n: T.int32):
        with T.Kernel(1, threads=1):
            T.print(n, msg="before")
            assert n > 0
            T.print(n, msg="after")
        with T.Kernel(1, threads=1):
            T.print(n, msg="later")

    with pytest.raises(pytile.KernelFault, match="n > 0"):
        kernel(0)
    kernel(1)
    assert capsys.readouterr().out.splitlines() == ["before 0", "before 1", "after 1", "later 1"]


@on_a_gpu
def test_too_much_output_is_cut_with_a_note(anywhere, capsys, monkeypatch):
    monkeypatch.setattr(print_buffer, "CAPACITY", 8 + 3 * 10)
    monkeypatch.setattr(print_buffer, "_idle", {})

    @pytile.kernel
    def kernel(n: T.int32):
        with T.Kernel(1, threads=1):
            for i in range(n):
                T.print(i)

    kernel(500)
    *lines, note = capsys.readouterr().out.splitlines()
    assert lines == list(map(str, range(10))) and "more than these 10 lines" in note
    kernel(10)
    assert capsys.readouterr().out.splitlines() == lines


@on_a_gpu
def test_each_python_thread_gets_its_own_fault(anywhere):
    @pytile.kernel
    def kernel(n: T.int32):
        with T.Kernel(1, threads=32):
            assert n % 2 == 0

    def work(n):
        for _ in range(10):
            try:
                kernel(n)
            except pytile.KernelFault:
                faults[n] += 1

    faults = [0] * 4
    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert faults == [0, 10, 0, 10]


@pytest.mark.gpu
def test_blocks_that_wait_for_one_that_has_failed_end_too(monkeypatch):
    monkeypatch.setenv("PYTILE_BACKEND", "cuda")

    @pytile.kernel
    def relay(flags, failing: T.int32):
        with T.Kernel(8, threads=64) as block:
            if T.get_thread_binding() == 0:
                while T.atomic_load(flags[block], memory_order="acquire") == 0:
                    pass
                assert block != failing
                T.atomic_store(flags[block + 1], 1, memory_order="release")
            T.sync_threads()

    flags = np.eye(1, 9, dtype="int32")[0]
    with pytest.raises(pytile.KernelFault, match=r"thread 0 of block 3\)\n"):
        relay(flags, 3)
    relay(flags, -1)
    assert flags.all()


@pytest.mark.gpu
@pytest.mark.parametrize("hopper_paths", [False, True])
def test_a_failure_among_tensor_core_gemms(monkeypatch, hopper_paths):
    monkeypatch.setenv("PYTILE_BACKEND", "cuda")

    @pytile.kernel(pass_configs={"pytile.disable_wgmma": not hopper_paths, "pytile.disable_tma": not hopper_paths})
    def matmul(a, b, failing: T.int32):
        c = T.empty((512, 512), "float32")
        with T.Kernel(4, 4, threads=128) as (bx, by):
            T.use_swizzle(2)
            left, right = T.alloc_shared((128, 64), a.dtype), T.alloc_shared((64, 128), b.dtype)
            total = T.alloc_fragment((128, 128), "float32")
            T.clear(total)
            for k in T.Pipelined(8, num_stages=3):
                T.copy(a[by * 128, k * 64], left)
                T.copy(b[k * 64, bx * 128], right)
                assert bx != 3 or by != 1 or k != 2 or T.get_thread_binding() != failing
                T.gemm(left, right, total)
            T.copy(total, c[by * 128, bx * 128])
        return c

    a, b = ints(512, 512, dtype="float16"), ints(512, 512, dtype="float16")
    with pytest.raises(pytile.KernelFault, match=r"thread 37 of block 3, 1\)\n"):
        matmul(a, b, 37)
    np.testing.assert_array_equal(matmul(a, b, -1), a.astype("float32") @ b.astype("float32"))


@pytest.mark.gpu
def test_torchs_streams(cuda_torch, capsys):
    @pytile.kernel
    def kernel(x):
        with T.Kernel(1, threads=1):
            T.print(x[0])
            assert x[0] < 3

    with cuda_torch.cuda.stream(cuda_torch.cuda.Stream()):
        x = cuda_torch.zeros(1, device="cuda")
        for expected in "12":
            kernel(x.add_(1))
            assert capsys.readouterr().out == expected + "\n"
        with pytest.raises(pytile.KernelFault):
            kernel(x.add_(1))
        assert x.item() == 3


@pytest.mark.gpu
def test_a_graph_prints_and_fails_as_cuda_does(cuda_torch, tmp_path):
    script = """
        import torch, pytile, pytile.language as T

        @pytile.kernel
        def count(x):
            with T.Kernel(1, threads=1):
                T.print(x[0], msg="count")
                assert x[0] < 2
                x[0] += 1

        x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        count(x)
        with torch.cuda.graph(graph):
            count(x)
        for _ in range(2):
            graph.replay()
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                print("stopped", flush=True)
    """
    lines = run_python(tmp_path, script).splitlines()
    assert {"count 0", "count 1", "stopped"} <= set(lines) and lines.count("stopped") == 1


@pytest.mark.gpu
def test_what_was_printed_before_a_crash_is_shown(tmp_path):
    script = """
        import pytile, pytile.language as T

        @pytile.kernel
        def crash(n: T.int32):
            with T.Kernel(1, threads=1):
                tile = T.alloc_shared((4,), "int32")
                T.print(n, msg="index")
                tile[n] = 1
                T.print(tile[1])

        try:
            crash(1 << 20)
        except pytile.KernelFault as fault:
            print(fault)
    """
    first, second = run_python(tmp_path, script, PYTILE_BACKEND="cuda").splitlines()
    assert first == "index 1048576" and "has failed on the GPU" in second
