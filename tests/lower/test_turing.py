"""sm_75: its own MMAs, pipelines through registers, and bfloat16 by way of float32."""

import re

import numpy as np
import pytest
from inspection import barriers, fallback_ids, fallbacks, remarks
from numpy.testing import assert_array_equal
from support import call, ints, poison, rng

import pytile
import pytile.language as T
from pytile import target
from pytile.runtime import driver


@pytest.fixture(params=["emulate", pytest.param("cuda", marks=pytest.mark.gpu)])
def turing(request, monkeypatch):
    """Code for sm_75 runs: on the emulator, or on any GPU as PTX."""
    monkeypatch.setenv("PYTILE_BACKEND", request.param)
    monkeypatch.setenv("PYTILE_ARCH", "sm_75")
    if request.param == "cuda":
        monkeypatch.setattr(driver.get().device(), "target", target.named("sm_75"))
    else:
        request.getfixturevalue("cxx")


def matmul(m, n, k, dtype, sums="float32", tile=(32, 32, 32)):
    rows, columns, depth = tile

    @T.prim_func
    def main(a: T.Tensor((m, k), dtype), b: T.Tensor((n, k), dtype), c: T.Tensor((m, n), sums)):
        with T.Kernel(T.ceildiv(m, rows), T.ceildiv(n, columns), threads=128) as (i, j):
            left, right = T.alloc_shared((rows, depth), dtype), T.alloc_shared((columns, depth), dtype)
            total = T.alloc_fragment((rows, columns), sums)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=3):
                T.copy(a[i * rows, step * depth], left)
                T.copy(b[j * columns, step * depth], right)
                T.gemm(left, right, total, transpose_B=True)
            T.copy(total, c[i * rows, j * columns])

    return main


@pytest.mark.parametrize(("dtype", "sums", "shape"), [("float16", "float32", "m16n8k8"), ("int8", "int32", "m8n8k16")])
def test_tensor_cores_behind_a_pipeline_of_one_barrier(turing, dtype, sums, shape):
    kernel, a, b = pytile.compile(matmul(50, 40, 112, dtype, sums)), ints(50, 112), ints(40, 112)
    assert_array_equal(call(kernel, a.astype(dtype), b.astype(dtype), poison(50, 40, dtype=sums)), a @ b.T)
    assert not fallbacks(kernel) and barriers(kernel) == 1
    assert set(re.findall(r"mma\.sync\.aligned\.(\w+)", kernel.get_ptx())) == {shape}


def test_nothing_touches_the_next_tiles_until_the_mmas_have_been_issued():
    ptx = pytile.compile(matmul(4000, 4096, 4096, "float16", tile=(128, 128, 32)), arch="sm_75").get_ptx()
    before, after = ptx.split("bar.sync")[:2]
    loads = before[before.rindex("st.shared") :]
    assert loads.count("ld.global") == 8 and after.count("mma.sync") == 128
    assert not re.search(r"\.[bu]16|prmt", loads)


def test_a_second_stage_costs_no_block_and_a_lack_of_registers_is_reported():
    def compiled(tile):
        return pytile.compile(matmul(4096, 4096, 4096, "float16", tile=tile), arch="sm_75")

    assert "two stages" in remarks(compiled((128, 128, 32)), "pipeline")
    assert "one stage" in remarks(compiled((128, 128, 64)), "pipeline")
    assert "no 64 registers to spare for the next `right`" in remarks(compiled((128, 128, 128)), "copy-synchronous")


def test_a_bfloat16_gemm_has_the_whole_range(turing):
    """Through float16, all of these would be zero or infinite."""
    scales = 2.0 ** rng().choice([-120, -60, 60, 120], 64)
    a, b = ints(32, 64), ints(32, 64)
    kernel = pytile.compile(matmul(32, 32, 64, "bfloat16"))
    got = call(kernel, (a * scales).astype("bfloat16"), (b / scales).astype("bfloat16"), poison(32, 32))
    assert_array_equal(got, a @ b.T)
    assert fallback_ids(kernel) == ["multiply-add"]


def test_bfloat16_rounds_and_computes_as_the_instructions_do(turing):
    @pytile.kernel
    def main(x, a, b):
        y = T.empty((5, 4096), "bfloat16")
        with T.Kernel(1):
            for i in T.Parallel(4096):
                y[0, i], y[1, i], y[2, i] = x[i], a[i] + b[i], a[i] * b[i]
                y[3, i], y[4, i] = T.max(a[i], b[i]), T.abs(a[i])
        return y

    ties = rng().integers(0, 2**16, 4096, "uint32") << 16 | rng().choice(np.uint32([0, 0x7FFF, 0x8000, 0x8001]), 4096)
    ties[:3] = 0x7F7F8000, 0x7F800001, 0x8000  # to infinity; a NaN in the bits that go; half of the least subnormal
    x, (a, b) = ties.view("float32"), rng().integers(0, 2**16, (2, 4096), "uint16").view("bfloat16")
    with np.errstate(all="ignore"):
        p, q = (np.where(np.isnan(each), np.nan, each).astype("float32") for each in (a, b))
        want = np.stack([x, p + q, p * q, np.fmax(p, q), abs(p)]).astype("bfloat16")
        assert_array_equal(main(x, a, b).astype("float32"), want.astype("float32"))


def test_an_instruction_of_sm_80_is_refused_at_its_line():
    @T.prim_func
    def main(c: T.Tensor((32, 4), "float32")):
        with T.Kernel(1, threads=32):
            a, b, sums = T.alloc_local(8, "float16"), T.alloc_local(4, "float16"), T.alloc_local(4, "float32")
            for each in a, b, sums:
                T.clear(each)
            T.mma(a, b, sums)
            T.copy(sums, c[T.get_thread_binding(), :])

    with pytest.raises(pytile.CompileError, match="m16n8k16 on float16 needs sm_80, and this is sm_75") as caught:
        pytile.compile(main, arch="sm_75")
    assert "T.mma" in caught.value.loc.text


def test_a_tile_of_one_stage_may_be_allocated_in_its_loop(turing):
    @T.prim_func
    def main(x: T.Tensor((3, 9216), "float32"), y: T.Tensor((3, 9216), "float32")):
        with T.Kernel(1, threads=256):
            for k in T.Pipelined(3, num_stages=2):
                tile = T.alloc_shared(9216, "float32")
                T.copy(x[k, :], tile)
                for i in T.Parallel(9216):
                    y[k, i] = tile[9215 - i]

    kernel, x = pytile.compile(main), ints(3, 9216)
    assert_array_equal(call(kernel, x, poison(3, 9216)), x[:, ::-1])
    assert "one stage" in remarks(kernel, "pipeline")
