"""Options, flags and annotations that can change a result are honoured, or refused."""

import numpy as np
import pytest
from support import call, poison

import pytile
import pytile.language as T
from pytile.api.pass_configs import options_from
from pytile.core.options import Options

PROBE = """
#ifndef SCALE
#define SCALE 1
#endif
#ifndef SHIFT
#define SHIFT(v) v
#endif
__device__ int probe() {
#ifdef NDEBUG
  assert(false);
  return -1;
#endif
  return SHIFT(10 * SCALE) + 1000 * (__cplusplus > 201703L);
}
"""
runs_cuda = pytest.mark.parametrize("backend", ["emulate", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def probe(y):
    with T.Kernel(1, threads=1, prelude=PROBE):
        SCALE = T.call_extern("int32", "probe")  # a variable may have a macro's name
        y[0] = SCALE


@runs_cuda
@pytest.mark.parametrize(
    "options, want",
    [
        ({"compile_flags": "-O3 -Wno-deprecated-declarations --ptxas-options=-v,--register-usage-level=10"}, 10),
        ({"compile_flags": ["-D", "SCALE=3", "'-DSHIFT(v)=(v + 1)'", "-std=c++20"]}, 1031),
        ({"compile_flags": "-DSCALE=3 -USCALE"}, 10),
        ({"compile_flags": "-DNDEBUG"}, -1),
        ({"pass_configs": {"tl.device_compile_flags": ["-DSCALE=3"]}}, 30),
    ],
)
def test_flags_reach_the_programs_own_c(backend, options, want):
    kernel, y = pytile.kernel(**options)(probe), poison(1, dtype="int32")
    assert call(kernel, y) == want
    assert f"{want};" in kernel.compile(y).get_ptx()


@pytest.mark.parametrize(
    "flags",
    [
        "--fmad=never",
        "--ptxas-options=-v,--fmad=false",
        "-Xptxas -dlcm=cg",
        "-std=c++14",
        "-Wp,-DX",
        "-D",
        "-I",
        "-rdc=true",
        '"',
    ],
)
def test_flags_that_cannot_be_honoured(flags):
    with pytest.raises(pytile.CompileError, match="compile_flags"):
        pytile.kernel(compile_flags=flags)
    with pytest.raises(pytile.CompileError, match="tl.device_compile_flags"):
        pytile.kernel(pass_configs={"tl.device_compile_flags": flags})


@pytest.mark.parametrize("configs", [{"tl.config_index_bitwidth": 16}, {"tirx.add_lower_pass": [(1, print)]}])
def test_pass_configs_that_cannot_be_honoured(configs):
    with pytest.raises(pytile.CompileError, match=min(configs)):
        pytile.kernel(pass_configs=configs)


def test_an_index_bitwidth_of_64_is_the_wide_variant():
    def fill(y):
        with T.Kernel(4) as block:
            y[block] = 1

    for bits in 32, 64:
        kernel = pytile.kernel(pass_configs={"tl.config_index_bitwidth": bits})(fill).compile(poison(4))
        assert kernel._usual().variant.wide == (bits == 64)


def test_stated_options_go_over_others_even_with_their_default_values():
    weaker = options_from({"tl.enable_fast_math": True, "tl.disable_wgmma": True}, compile_flags="-DA")
    merged = options_from({"tl.enable_fast_math": False}, compile_flags="-UA").over(weaker)
    assert merged == merged.over(weaker) == Options(wgmma=False, directives="#undef A\n#define A 1\n#undef A\n")


def test_an_annotation_that_is_no_hint():
    @pytile.kernel
    def greatest(x, annotations):
        with T.Kernel(1):
            T.reduce_max(x, x[0], annotations=annotations)

    greatest.compile(poison(4), {"enable_fadd2": False})
    with pytest.raises(pytile.CompileError, match="'nan_propagate' would change the result.*nan_propagate=True"):
        greatest.compile(poison(4), {"nan_propagate": True})


@pytest.mark.parametrize("backend", ["emulate", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_device_function_sees_a_tile_in_its_layout(backend):
    @pytile.kernel
    def second(x, y, layout):
        with T.Kernel(1, threads=1, prelude="__device__ float second(const float* p) { return p[1]; }"):
            tile = T.alloc_shared((2, 4), x.dtype)
            T.annotate_layout({tile: T.Layout((2, 4), layout)})
            T.copy(x, tile)
            y[0] = T.call_extern("float32", "second", T.access_ptr(tile, "r"))

    x, y = np.arange(8, dtype="float32").reshape(2, 4), poison(1)
    for layout, neighbour in (lambda i, j: (i, j), 1), (lambda i, j: i * 5 + j, 1), (lambda i, j: (j, i), 4):
        second(x, y, layout)
        assert y[0] == neighbour
