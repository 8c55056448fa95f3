"""The files that the user's C includes, and the flags that go to NVRTC."""

import pytest
from support import call, poison

import pytile
import pytile.language as T


def probing(prelude="", threads=1, **options):
    @T.prim_func
    def main(y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=threads, prelude=prelude):
            T.atomic_max(y[0], T.call_extern("int32", "probe"))

    return pytile.compile(main, **options)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/base.h").write_text('#pragma once\n#include "../probe.h"\nconstexpr int base = 100;\n')
    (tmp_path / "probe.h").write_text(
        '#ifndef PROBE\n#define PROBE\n#include <cuda_fp16.h>\n#include "more/base.h"\n#include "more/base.h"\n'
        '#if 0\n#include "absent.h"\n#endif\n__device__ int probe() { return base + ONES; }\n#endif\n'
    )
    return tmp_path


@pytest.mark.parametrize(
    "prelude, flags",
    [
        ("", "-include {0}/probe.h -DONES=1"),
        ("", "--pre-include=probe.h -include cuda_bf16.h -D ONES -I {0}"),
        ("#define ONES 1\n#include <probe.h>", "-I/absent -I{0}"),
        ('#include "{0}/probe.h"\n// #include "{0}/more/base.h"', "-DONES=1"),
    ],
)
def test_an_included_file_is_part_of_the_program(backend, folder, prelude, flags):
    if backend == "interpret":
        pytest.skip("the interpreter runs no C")
    for base in 100, 200:  # which the caches must tell apart
        (path := folder / "more/base.h").write_text(path.read_text().replace("100", str(base)))
        kernel = probing(prelude.format(folder), compile_flags=flags.format(folder))
        assert call(kernel, poison(1, dtype="int32")) == base + 1 and f" {base + 1};" in kernel.get_ptx()


def test_its_built_in_indices_are_the_kernels_own(cxx, monkeypatch, folder):
    monkeypatch.setenv("PYTILE_BACKEND", "emulate")
    (folder / "probe.h").write_text("__device__ int probe() { return 100 * blockDim.y + threadIdx.y; }")
    kernel = probing(threads=(2, 3), compile_flags=["-include", str(folder / "probe.h")])
    (folder / "probe.h").unlink()  # it has been read, for every variant
    assert call(kernel, poison(1, dtype="int32")) == 302


def test_an_error_is_at_its_line_of_the_file(folder):
    with pytest.raises(pytile.CompileError, match="ONES") as caught:
        probing(compile_flags=f"-include {folder}/probe.h", arch="sm_80")
    assert (caught.value.loc.file, caught.value.loc.line) == (str(folder / "probe.h"), 9)


def test_a_file_that_is_not_there():
    with pytest.raises(pytile.CompileError, match="-include names 'absent.h'"):
        probing(compile_flags="-include absent.h")


@pytest.mark.parametrize(
    "flags, instruction",
    [
        ("-gencode arch=compute_90a,code=sm_90a -Xcompiler -fPIC -lcuda -maxrregcount=64 -G", "fma.rn.f32"),
        ("--fmad=false", "mul.rn.f32"),
        ("-ftz true", "fma.rn.ftz.f32"),
        ("--prec-div=true --prec-div=false", "div.full.f32"),
        ("--use_fast_math --prec-div=true --ftz=false", "div.rn.f32"),
    ],
)
def test_flags_for_floats(flags, instruction):
    @T.prim_func
    def main(x: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=1):
            x[0] = (x[0] * x[1] + x[2]) / x[3]

    assert instruction in pytile.compile(main, arch="sm_80", compile_flags=flags).get_ptx()
