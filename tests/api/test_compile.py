"""pytile.compile: its options, NVRTC and its caches, and looking at the result."""

from concurrent.futures import ThreadPoolExecutor

import kernels
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ints, start_python

import pytile
import pytile.language as T
from pytile import PassConfigKey, target
from pytile.api.pass_configs import options_from
from pytile.core.options import Options
from pytile.runtime import nvrtc
from pytile.support import headers

SOURCE = 'extern "C" __global__ void k(float* x) { x[0] = x[1] / x[2]; }'


@pytest.fixture
def nvrtc_runs(cold_cache, monkeypatch):
    """The sources that NVRTC is run on, starting from empty caches."""
    runs, run = [], nvrtc._run
    monkeypatch.setattr(nvrtc, "_run", lambda source, flags: runs.append(source) or run(source, flags))
    nvrtc._cached.cache_clear()
    yield runs
    nvrtc._cached.cache_clear()


def test_nvrtc_runs_only_when_its_output_is_needed(nvrtc_runs, interpret):
    kernel = pytile.compile(kernels.add(64), out_idx=-1)
    kernel(ints(64), ints(64))
    assert "__global__" in kernel.get_kernel_source()
    assert not nvrtc_runs
    assert ".entry" in kernel.get_ptx()
    pytile.compile(kernels.add(64), arch="sm_80")
    assert len(nvrtc_runs) == 2


def test_both_caches_give_what_nvrtc_gave(nvrtc_runs):
    first = nvrtc.compile(SOURCE, target.DEFAULT, Options())
    assert nvrtc.compile(SOURCE, target.DEFAULT, Options()) is first
    nvrtc._cached.cache_clear()
    assert nvrtc.compile(SOURCE, target.DEFAULT, Options()) == first
    assert len(nvrtc_runs) == 1


@pytest.mark.parametrize("change", ["source", "arch", "options", "header", "pytile", "nvrtc", "damage"])
def test_any_single_change_recompiles(nvrtc_runs, cold_cache, monkeypatch, change):
    nvrtc.compile(SOURCE, target.DEFAULT, Options())
    nvrtc._cached.cache_clear()
    if change == "header":
        changed = {name: text + "\n" for name, text in headers.sources().items()}
        monkeypatch.setattr(headers, "sources", lambda: changed)
    elif change == "pytile":
        monkeypatch.setattr(nvrtc, "VERSION", "99")
    elif change == "nvrtc":
        monkeypatch.setattr(nvrtc, "_version_text", lambda: "99.0")
    elif change == "damage":
        (entry,) = cold_cache.glob("*/*/*")
        entry.write_bytes(entry.read_bytes()[:-1])
    source = SOURCE + " " * (change == "source")
    arch = target.named("sm_80") if change == "arch" else target.DEFAULT
    assert nvrtc.compile(source, arch, Options(fast_math=change == "options")).cubin.startswith(b"\x7fELF")
    assert len(nvrtc_runs) == 2


def test_threads_share_one_compilation(nvrtc_runs):
    with ThreadPoolExecutor(8) as pool:
        binaries = list(pool.map(lambda n: nvrtc.compile(SOURCE + " " * (n % 2), target.DEFAULT, Options()), range(8)))
    assert len(nvrtc_runs) == 2
    assert all(binary is binaries[n % 2] for n, binary in enumerate(binaries))


def test_eight_processes_on_one_cold_cache(cold_cache, tmp_path):
    script = """
        import kernels, pytile
        print(pytile.compile(kernels.add(100), arch="sm_80").get_ptx())
    """
    processes = [start_python(tmp_path, script) for _ in range(8)]
    outputs = {process.communicate() for process in processes}
    assert outputs == {(pytile.compile(kernels.add(100), arch="sm_80").get_ptx() + "\n", "")}
    assert len(list(cold_cache.glob("*/*/*"))) == 1


def test_an_nvrtc_error_is_our_bug_and_shows_the_log():
    with pytest.raises(pytile.InternalError, match='"missing" is undefined'):
        nvrtc.compile("__global__ void k() { missing(); }", target.DEFAULT, Options())


def test_spills_are_read_from_the_log():
    source = """
    extern "C" __global__ void k(float* x) { x[0] = 1; }
    extern "C" __global__ void __launch_bounds__(1024, 2) k_2(volatile float* x) {
      float held[64];
      _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = x[i];
      _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
    }"""
    used = nvrtc.compile(source, target.DEFAULT, Options()).resources()
    assert used["k"].registers < 32 and used["k"][1:] == (0, 0, 0, ())
    assert used["k_2"].registers == 32 and min(used["k_2"][1:4]) > 0


def test_ptxas_warnings_reach_resources_and_explain(monkeypatch):
    source = r"""
    extern "C" __global__ void plain_kernel(float* x) { x[0] = 1; }
    extern "C" __global__ void main_kernel(float* x, unsigned long long tile) {
      float a = x[0], b = x[1], c = x[2], d = x[3];
      asm volatile("wgmma.fence.sync.aligned;");
      for (int i = 0; i < 2; ++i) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                     : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "l"(tile));
        x[8 + i] = a;
      }
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
      x[0] = a + b + c + d;
    }"""
    binary = nvrtc.compile(source, target.DEFAULT, Options())
    (warning,) = [line for line in binary.resources()["main_kernel"].warnings if "serialized" in line]
    assert binary.resources()["plain_kernel"].warnings == ()
    monkeypatch.setattr(nvrtc, "compile", lambda *_: binary)
    assert f"  warning        {warning}" in pytile.compile(kernels.add(8), arch="sm_90a").explain()


def test_an_ignored_setmaxnreg_is_a_warning():
    source = 'extern "C" __global__ void k(float* x) { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); x[0] = 1; }'
    (warning,) = nvrtc.compile(source, target.DEFAULT, Options()).resources()["k"].warnings
    assert "'setmaxnreg' ignored" in warning


def test_the_architecture_comes_from_arch_then_the_environment(interpret, monkeypatch):
    kernel = pytile.compile(kernels.add(8))
    assert ".target sm_90a" in kernel.get_ptx()
    monkeypatch.setenv("PYTILE_ARCH", "sm_86")
    assert ".target sm_86" in kernel.get_ptx()
    assert ".target sm_120" in pytile.compile(kernels.add(8), arch="sm_120").get_ptx()
    assert ".target sm_89" in pytile.compile(kernels.add(8), target="cuda -arch=sm_89").get_ptx()


@pytest.mark.parametrize("name", ["PYTILE_BACKEND", "PYTILE_ARCH"])
def test_an_unknown_setting_is_named(interpret, monkeypatch, name):
    kernel = pytile.compile(kernels.add(8), out_idx=2)
    monkeypatch.setenv(name, "tpu")
    with pytest.raises(pytile.BackendError, match=f"{name} is 'tpu'; set it to"):
        kernel(ints(8), ints(8))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"arch": "sm_70"}, "sm_75"),
        ({"target": "hip"}, "cuda"),
        ({"target": "cuda -arch=sm_80", "arch": "sm_89"}, "different"),
        ({"out_idx": 3}, "has 3 parameters"),
        ({"out_idx": [2, -1]}, "twice"),
        ({"out_idx": "c"}, "an int"),
        ({"pass_configs": {"tl.enable_fastmath": True}}, "nearest is 'tl.enable_fast_math'"),
        ({"pass_configs": {"tl.enable_fast_math": "no"}}, "True or False"),
        ({"pass_configs": ["tl.enable_fast_math"]}, "dict"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(pytile.CompileError, match=message):
        pytile.compile(kernels.add(8), **options)


def test_what_cannot_be_an_output():
    with pytest.raises(pytile.CompileError, match="`value` is not a contiguous tensor"):
        pytile.compile(kernels.store_scalar("int32"), out_idx=0)
    with pytest.raises(pytile.CompileError, match="`y` is not a contiguous tensor"):
        pytile.compile(kernels.strided_copy(), out_idx=1)
    with pytest.raises(pytile.CompileError, match="gives the size n"):
        pytile.compile(kernels.add(T.dynamic("n")), out_idx=[0, 1, 2])
    with pytest.raises(pytile.CompileError, match="T.prim_func"):
        pytile.compile(kernels.add)


def test_several_outputs_come_back_in_the_order_asked_for(backend):
    x = ints(64, dtype="int32")
    z, y = pytile.compile(kernels.write_then_read(), out_idx=[-1, np.int64(1)])(x)
    assert_array_equal(z, x)
    assert_array_equal(y, 1)


@pytest.mark.parametrize(
    "configs, options",
    [
        ({PassConfigKey.TL_ENABLE_FAST_MATH: True}, Options(fast_math=True)),
        ({"tl.disable_fast_math": True, "tl.enable_fast_math": True}, Options(fast_math=False)),
        ({"tl.disable_thread_storage_sync": True}, Options(barriers=False)),
        ({"tirx.disable_vectorize": True, "pytile.disable_vectorize": False}, Options(vectorize=False)),
        ({"tl.enable_async_copy": False}, Options(async_copy=False)),
        ({"pytile.disable_async_copy": True}, Options(async_copy=False)),
        ({"pytile.disable_swizzle": 1, "pytile.disable_tensor_cores": 1}, Options(swizzle=False, tensor_cores=False)),
        ({"tl.disable_tma_lower": True, "pytile.disable_wgmma": True}, Options(tma=False, wgmma=False)),
        ({"pytile.disable_tma": True, "tl.disable_warp_specialized": 1}, Options(tma=False, warp_specialize=False)),
        ({"tl.disable_wgmma": True, "pytile.disable_warp_specialize": 1}, Options(wgmma=False, warp_specialize=False)),
        ({"tl.disable_vectorize_256": True, "tl.config_index_bitwidth": 32, "tl.enable_fast_math": False}, Options()),
    ],
)
def test_pass_configs(configs, options):
    assert options_from(configs) == options


def test_fast_math_reaches_nvrtc():
    assert "div.rn" in nvrtc.compile(SOURCE, target.DEFAULT, Options()).ptx
    assert "div.approx" in nvrtc.compile(SOURCE, target.DEFAULT, Options(fast_math=True)).ptx


def test_explain(capsys):
    kernel = pytile.compile(kernels.reverse_through_shared(1024), arch="sm_80")
    text = kernel.explain()
    assert capsys.readouterr().out == text + "\n"
    (used,) = kernel.resources().values()
    for fact in ("sm_80", "threads        128", "4096 bytes", f"{used.registers} per thread", "spills         none"):
        assert fact in text
    assert kernel.remarks and "T.copy(x, tile)" in text
    for remark in kernel.remarks:
        assert f"kernels.py:{remark.loc.line}" in text
        assert f"  {'fallback: ' * remark.fallback}{remark.text}" in text
    assert "\n" not in repr(text)


def test_explain_shows_a_dynamic_grid_as_it_was_written():
    assert "grid           m, n // 128" in pytile.compile(kernels.doubled_rows(), arch="sm_80").explain()


def test_constant_shapes_past_32_bits_show_the_wide_code():
    assert "64-bit indices" in pytile.compile(kernels.add(2**31, "int8"), arch="sm_80").explain()
    assert "64-bit indices" not in pytile.compile(kernels.add(2**30, "int8"), arch="sm_80").explain()


def test_the_other_keywords_of_tilelang():
    def copier():
        @T.prim_func
        def main(x: T.Tensor((8,), "float32"), y: T.Tensor((8,), "float32")):
            with T.Kernel(1):
                T.copy(x, y)

        return main

    idle = {"execution_backend": "cython", "verbose": True, "target_host": None, "compile_flags": ["-O3", "-DNDEBUG"]}
    for kernel in (pytile.compile(copier(), 1, **idle), pytile.jit(out_idx=1, **idle)(copier)()):
        assert_array_equal(kernel(np.arange(8, dtype="float32")), np.arange(8))
    assert options_from(None, compile_flags="-O3 --use_fast_math") == Options(fast_math=True)
    with pytest.raises(pytile.CompileError, match="'-rdc=true', which pytile cannot honour"):
        pytile.compile(copier(), compile_flags=["-rdc=true"])
    with pytest.raises(pytile.CompileError, match="`outidx` is not an option"):
        pytile.jit(outidx=1)
