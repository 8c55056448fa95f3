"""TileLang's Python surface: its helpers, the members of its objects, and the questions about a target."""

import importlib
import importlib.metadata
import inspect
import shutil

import numpy as np
import pytest
from support import ints

import pytile


def doubling(T, n=64):
    @T.prim_func
    def double(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(n):
                y[i] = x[i] * 2

    return double


def test_cdiv_takes_arrays(tilelang, torch):
    assert tilelang.cdiv(torch.tensor([0, 1, 64, 65]), 64).tolist() == [0, 1, 1, 2]
    assert tilelang.cdiv(np.array([7, 8]), 4).tolist() == [2, 2] and tilelang.cdiv(9, 4) == 3


def test_the_table_of_torchs_dtypes(tilelang, torch):
    from tilelang.language.dtypes import _TORCH_DTYPE_TO_STR, dtype

    assert dtype(_TORCH_DTYPE_TO_STR[torch.half]) is tilelang.language.float16
    assert torch.complex64 not in _TORCH_DTYPE_TO_STR


def test_every_way_to_ask_for_the_version(tilelang):
    assert tilelang.version.__version__ == importlib.metadata.version("tilelang") == tilelang.__version__ == "0.1.15"


@pytest.mark.parametrize(
    ("module", "name"),
    [("language.allocate", "alloc_shared"), ("cuda.language.random", "rng_init"), ("tileop.base", "GemmWarpPolicy")],
)
def test_a_name_can_be_imported_from_the_file_that_defines_it(T, module, name):
    assert getattr(importlib.import_module(f"tilelang.{module}"), name) is getattr(T, name)


def test_a_decorated_function_describes_itself(tilelang, T):
    @tilelang.jit(out_idx=[-1], pass_configs={"tl.enable_fast_math": True})
    def make(n, unused=2):
        return doubling(T, n)

    assert make.signature == inspect.signature(make.func) and list(make.signature.parameters) == ["n", "unused"]
    assert (make.out_idx, make.compile_flags, make.mode, make.is_lazy_mode()) == ([-1], None, "lazy", True)
    assert make.pass_configs == {"tl.enable_fast_math": True}
    tuned = tilelang.autotune(configs=[{"unused": 1}])(make)
    assert tuned.jit_impl is make and tuned.signature == make.signature and tuned.configs == [{"unused": 1}]
    assert [kernel is None for kernel in make.par_compile([(-1,), (8,)], ignore_error=True)] == [True, False]


def test_a_program_takes_attributes(tilelang, T, interpret):
    plain = doubling(T)
    program = plain.with_attr("global_symbol", "twice").with_attrs({"tilelang_out_idx": [1], "tir.noalias": True})
    assert (plain.attrs["global_symbol"], program.attrs["global_symbol"]) == ("double", "twice")
    assert "def twice(x):" in program.script() and "y[i] = x[i] * " in program.script()
    kernel = tilelang.compile(program, None, "cython", "cuda")
    assert "twice_kernel" in kernel.get_kernel_source() and np.array_equal(kernel(x := ints(64)), 2 * x)
    assert np.array_equal(tilelang.compile(kernel.prim_func).torch_function(x), 2 * x)
    with pytest.raises(pytile.CompileError, match="not a key of pass_configs"):
        plain.with_attr("tilelang_pass_configs", {"tl.nonsense": 1})
    with pytest.raises(pytile.CompileError, match="cannot honour the attribute 'calling_conv'"):
        plain.with_attr("calling_conv", 2)


def test_a_kernel_writes_out_its_code(tilelang, T, tmp_path):
    kernel = tilelang.compile(doubling(T), target="cuda -arch=sm_80")
    kernel.export_sources(kernel_path=tmp_path / "new/kernel.cu")
    assert (tmp_path / "new/kernel.cu").read_text() == kernel.get_kernel_source()
    with pytest.raises(ValueError, match="has not been tuned"):
        kernel.get_tuner_result()
    assert kernel.update_tuner_result(1.5, {"n": 1}, 2.0).get_tuner_result()["latency"] == 1.5
    if shutil.which("nvdisasm"):
        kernel.export_sass(tmp_path / "kernel.sass")
        assert "STG" in (tmp_path / "kernel.sass").read_text()


def test_questions_about_a_target(tilelang, T):
    from tilelang.carver import arch
    from tilelang.contrib import nvcc
    from tilelang.cuda.target import target_has_bulk_copy, target_is_ampere
    from tvm.target import Target

    with Target({"kind": "cuda", "arch": "sm_89"}) as ada:
        assert Target.current().arch == tilelang.compile(doubling(T)).target.arch == "sm_89"
        assert nvcc.get_target_compute_version() == "8.9" and arch.is_ada_arch(arch.CUDA("auto"))
    hopper = Target("cuda -arch=sm_90a")
    assert [(nvcc.is_hopper(t), target_has_bulk_copy(t), target_is_ampere(t)) for t in (ada, hopper)] == [
        (False, False, True),
        (True, True, False),
    ]
    assert (nvcc.have_fp8("8.6"), nvcc.have_fp8("8.9"), nvcc.get_target_arch((9, 0))) == (False, True, "90a")


def test_helpers_can_tell_what_they_were_given(tilelang, T):
    from tilelang.utils import is_fragment, is_global, is_shared, retrieve_shape
    from tvm import tirx

    def kinds(thing):
        return [isinstance(thing, kind) for kind in (tirx.Buffer, tirx.BufferRegion, tirx.BufferLoad)]

    @T.prim_func
    def main(x: T.Tensor((4, 8), "float32")):
        assert T.KernelLaunchFrame.Current() is None
        with T.Kernel(3, threads=(32, 2)):
            tile, frame = T.alloc_shared((4, 8), "float32"), T.KernelLaunchFrame.Current()
            assert kinds(x) + kinds(x[0, :]) + kinds(x[0, 0]) == list(np.eye(3).ravel())
            assert is_global(x[0, 0]) and is_shared(tile[1:, :]) and not is_fragment(tile)
            assert retrieve_shape(tile[1:, :]) == [3, 8] and (x.name, tile.name) == ("x", "tile")
            assert (frame.num_threads, frame.get_thread_extent(1), len(frame.blocks)) == (64, 2, 1)
            assert isinstance(T.int32(3), tirx.IntImm) and not isinstance(frame.threads[0], tirx.IntImm)
            assert x.same_as(x) and not x.same_as(tile)
            T.buffer_store(x, T.BufferLoad(x, [0, 1]), [0, 0])

    assert "x[0, 0] = x[0, 1]" in main.script()


def test_classes_serve_isinstance_and_annotations(tilelang, T):
    from tvm.tirx import Buffer, BufferRegion, Stmt

    assert isinstance(T.dtype(np.int8), T.dtype | int) and not isinstance("int8", tilelang.DataType)
    assert not isinstance(3, Buffer | BufferRegion) and Stmt | None is Stmt
    assert isinstance(n := T.dynamic("n"), T.Var) and n.name == "n" and n.same_as(T.dynamic("n"))


def tiled_gemm(T, m):
    @T.prim_func
    def gemm(a: T.Tensor((m, 96), "float16"), b: T.Tensor((96, 128), "float16"), c: T.Tensor((m, 128), "float32")):
        with T.Kernel(2, T.ceildiv(m, 64), threads=64) as (bx, by):
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            for k in T.Pipelined(3):
                T.copy(a[by * 64, k * 32], left)
                for i, j in T.Parallel(32, 64):
                    right[i, j] = b[k * 32 + i, bx * 64 + j]
                T.gemm(left, right, total, clear_accum=k == 0)
            T.copy(total, c[by * 64, bx * 64])
            row = by * 64 + T.get_thread_binding()
            c[row, bx * 64] = 0

    return gemm


def test_the_analyzer_counts_the_programs_work(tilelang, T, backend):
    from tilelang.carver.arch import CUDA
    from tilelang.tools import Analyzer

    result = Analyzer.analysis(tiled_gemm(T, 192), CUDA("cuda"))
    assert result.total_flops == 2 * 192 * 128 * 96
    assert result.total_global_bytes == 6 * (2 * 64 * 96 * 2 + 64 * 64 * 4 + 64 * 4)
    if backend == "cuda":
        assert 100 < result.expected_bandwidth_GBps < 20000
        assert result.estimated_time == pytest.approx(result.total_global_bytes / result.expected_bandwidth_GBps / 1e9)
    with pytest.raises(pytile.CompileError, match="known only at run time"):
        Analyzer.analysis(tiled_gemm(T, T.dynamic("m")), CUDA("cuda"))


def test_a_helper_can_read_a_slices_ranges(interpret, tilelang, T):
    @T.prim_func
    def main(x: T.Tensor((4, 64), "int32"), y: T.Tensor((4, 4), "int32")):
        with T.Kernel(4, threads=1) as bx:
            for axis, each in enumerate(x[bx, 8:24].region):
                y[bx, 2 * axis], y[bx, 2 * axis + 1] = each.min, each.extent

    y = tilelang.compile(main, out_idx=1)(np.zeros((4, 64), "int32"))
    assert y.tolist() == [[block, 1, 8, 16] for block in range(4)]


def test_a_schedule_of_warp_roles_changes_no_result(interpret, tilelang, T):
    @T.prim_func
    def main(x: T.Tensor((T.dynamic(name="n"), 64), "int32"), y: T.Tensor((64,), "int32")):
        with T.Kernel(1):
            tile = T.alloc_shared((64,), "int32")
            steps = {"load": [T.WSSync.producer_acquire("tile"), "in", T.WSSync.producer_commit("tile", stage=0)]}
            roles, scopes = [T.WSRole("load", warps_lo=0, warps_hi=1)], [T.WSScope(T.WSScope.ROOT, steps)]
            T.annotate_ws_schedule(T.WSSchedule(4, roles, [T.WSPipeline("tile", [tile], depth=2)], scopes))
            with T.ws_op("row"):
                row = len(x) - 1
            T.copy(x[row, :], tile, annotations={T.WSID: "in"})
            T.copy(tile, y)

    x = np.arange(128, dtype="int32").reshape(2, 64)
    assert np.array_equal(tilelang.compile(main, out_idx=1)(x), x[1])
