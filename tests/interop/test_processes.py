"""Kernels in other processes: pickles, spawned workers, and the ranks of torchrun."""

import copy
import json
import linecache
import pickle
from pathlib import Path

import kernels
import pytest
from numpy.testing import assert_array_equal
from support import ints, run_python

import pytile
import pytile.language as T


def plain(x, y):
    with T.Kernel(1, threads=32):
        T.copy(x, y)


@pytile.kernel
def named(x, y):
    with T.Kernel(1, threads=32):
        T.copy(x, y)


renamed = pytile.fuse(lambda x: x + 1)
tuned = pytile.autotune(configs=[{}])(named)


class Holder:
    @staticmethod
    @pytile.kernel
    def factory(n):
        return kernels.add(n)


def test_what_a_module_holds_goes_by_name():
    for each in (named, renamed, tuned, Holder.factory):
        assert pickle.loads(pickle.dumps(each)) is each


def test_options_and_programs_survive(interpret):
    options = {"arch": "sm_80", "pass_configs": {"pytile.disable_vectorize": True}}
    x, function = ints(64), pytile.kernel(**options)(plain)
    compiled = pytile.compile(kernels.add(T.dynamic("n")), out_idx=[2], **options)
    for duplicate in (copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))):
        assert duplicate(function).compile(x, x).get_ptx() == function.compile(x, x).get_ptx()
        assert duplicate(compiled).get_ptx() == compiled.get_ptx()
        assert_array_equal(duplicate(compiled)(x, x), x * 2)


def test_spawned_workers(tmp_path):
    script = """
        import multiprocessing, numpy as np, kernels, pytile, pytile.language as T
        from concurrent.futures import ProcessPoolExecutor
        from pytile.ops._matmul_plain import Form, MatmulConfig, kernel_of, program

        @pytile.kernel
        def scaled(x, factor):
            y = T.empty(x.shape, x.dtype)
            with T.Kernel(1):
                for i, j in T.Parallel(*x.shape):
                    y[i, j] = x[i, j] * factor
            return y

        turned = pytile.fuse(lambda x: x.T)

        if __name__ == "__main__":
            x = np.arange(6, dtype="float32").reshape(2, 3)
            compiled = pytile.compile(kernels.doubled_rows(), out_idx=1)
            compiled(x)
            gemm = kernel_of(program, Form((T.float16,) * 2, T.float16, (False, False)), MatmulConfig(64, 64, 32, 128))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                assert (pool.submit(scaled, x, 3).result() == x * 3).all()
                assert (pool.submit(scaled.compile(x, 4), x).result() == x * 4).all()
                assert (pool.submit(compiled, x).result() == x * 2).all()
                assert (pool.submit(turned, x).result() == x.T).all()
                assert pool.submit(gemm.get_kernel_source).result() == gemm.get_kernel_source()
                print(repr(pool.submit(compiled, x[0]).exception()))
    """
    assert run_python(tmp_path, script).startswith("ArgumentError('`x` must be 2-dimensional")


def test_cloudpickle_sends_the_kernels_of_a_notebook(tmp_path, interpret):
    cloudpickle = pytest.importorskip("cloudpickle")
    cell = """
import pytile, pytile.language as T
SIZE = 5

@T.macro
def clipped(value):
    result = T.alloc_var(value.dtype, init=value)
    if value < 0:
        result = 0
    return result

@pytile.kernel
def relu(x):
    x: T.Tensor((SIZE,), "int64")
    y = T.empty(x.shape, x.dtype)
    with T.Kernel(x.shape[0], threads=1) as i:
        y[i] = clipped(x[i])
    return y
"""
    namespace, file = {"__name__": "a notebook"}, "<cell 1>"
    linecache.cache[file] = len(cell), None, cell.splitlines(True), file
    exec(compile(cell, file, "exec"), namespace)
    (tmp_path / "sent").write_bytes(cloudpickle.dumps(namespace["relu"]))
    script = """
        import numpy, pathlib, pickle, sys
        print(pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())(numpy.arange(5) - 2))
    """
    assert run_python(tmp_path, script, tmp_path / "sent") == "[0 0 0 1 2]\n"


RANK = """
    import json, os, sys, kernels, numpy as np, pytile
    from pytile.runtime import nvrtc

    folder, mode, rank = sys.argv[1], sys.argv[2], int(os.environ["LOCAL_RANK"])
    compilations, run = [], nvrtc._run
    nvrtc._run = lambda *args: compilations.append(None) or run(*args)
    if mode == "fake":
        import pytest
        from fake_gpu import FakeGpu
        sys.path.append(sys.argv[3])
        from arrays_like import Interface, upload
        gpu = FakeGpu(pytest.MonkeyPatch())
        gpu.execute, x = False, Interface(upload(gpu, np.zeros(77, "float32"), rank))
    else:
        import torch
        torch.cuda.set_device(rank % torch.cuda.device_count())
        x = torch.full((77,), float(rank), device="cuda")
    kernel = pytile.compile(kernels.add(77), out_idx=2)
    results = [kernel(x, x) for _ in range(2)]
    if mode == "fake":
        assert [launch.device for launch in gpu.launches] == [rank] * 2
    else:
        assert all(torch.equal(result, x * 2) for result in results)
    used = sorted(n for n, device in pytile.runtime.driver.get()._devices.items() if "_context" in vars(device))
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump({"contexts": used, "compilations": len(compilations)}, file)
"""


@pytest.mark.parametrize("mode", ["fake", pytest.param("real", marks=pytest.mark.gpu)])
def test_the_ranks_of_torchrun_keep_to_their_devices_and_share_a_cache(request, torch, tmp_path, cold_cache, mode):
    request.getfixturevalue("fake_gpu" if mode == "fake" else "cuda_torch")
    arguments = tmp_path, mode, Path(__file__).parent
    (tmp_path / "rank.py").write_text(f"if True:{RANK}")
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path / 'meeting'}", "--rdzv-conf=store_type=file"]
    options = ["--nproc-per-node=2", "--local-addr=127.0.0.1", *rendezvous, tmp_path / "rank.py"]
    torchrun = "from torch.distributed.run import main; main()"
    run_python(tmp_path, torchrun, *options, *arguments, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    for rank in range(2):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report["contexts"] == [rank if mode == "fake" else rank % torch.cuda.device_count()]
    assert len([path for path in cold_cache.rglob("*") if path.is_file()]) == 1
    run_python(tmp_path, "", *arguments, name="rank.py", LOCAL_RANK="1")
    assert json.loads((tmp_path / "1.json").read_text())["compilations"] == 0
