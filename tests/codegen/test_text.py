"""Text in and text out: the user's strings and names never become code, and explain() tells what was chosen."""

import runpy
import textwrap

import numpy as np
import pytest
from inspection import portable, remarks
from numpy.testing import assert_array_equal
from support import poison, run

import pytile
import pytile.language as T
from benchmarks import workloads

AWKWARD = ['"); pt::fail("', "%s %n %d 100%", "back\\slash\\", "??/ */ // {0}", "two\n#error lines", "naïve 形\x017"]
on_the_cpu = pytest.mark.parametrize("backend", ["interpret", "emulate"], indirect=True)


def load(path, source):
    path.write_text("import pytile.language as T\n" + textwrap.dedent(source), encoding="utf-8")
    return runpy.run_path(str(path))["main"]


def talker():
    @T.prim_func
    def main(failing: T.int32):
        with T.Kernel(1, threads=1):
            for number, text in enumerate(AWKWARD):
                T.device_assert(failing != number, text)
                T.print(failing, msg=text)

    return main


@on_the_cpu
def test_messages_come_out_as_they_went_in(backend, capsys):
    kernel = pytile.compile(talker())
    kernel(-1)
    printed = capsys.readouterr().out
    for number, text in enumerate(AWKWARD):
        assert text in printed
        with pytest.raises(pytile.KernelFault) as fault:
            kernel(number)
        assert text in str(fault.value)


def test_messages_reach_the_ptx_as_data():
    ptx = pytile.compile(talker(), arch="sm_80").get_ptx()
    assert all(", ".join(map(str, text.encode())) in ptx for text in AWKWARD)


@pytest.mark.parametrize("name", ['a"b\\', "two\n#error lines", "%s ??) naïve 形"])
def test_a_file_name_stays_text(backend, posix, tmp_path, name):
    source = """
        @T.prim_func
        def main(y: T.Tensor((4,), "int32")):
            with T.Kernel(1, threads=4):
                assert y[0] > 0
                y[T.get_thread_binding()] = 1
    """
    program = load(tmp_path / f"{name}.py", source)
    assert_array_equal(run(program, poison(4, dtype="int32")), 1)
    assert ".entry main_kernel" in pytile.compile(program, arch="sm_80").get_ptx()


NAMES = """
    int float this pt tid threadIdx blockIdx warpSize __global__ _ __ x_1 x__1 _x_1 X NULL NAN M_PI PT_DEVICE printf
    sync expf fmaf uint4 half main main_kernel defined read write größe 形 状 cudaSuccess CUDART_VERSION linux L u8
    i j v turn block_x shared_pool memcpy size_t dim3 stdout sinf erff rsqrtf nearbyintf rintf truncf
""".split()


@pytest.mark.parametrize("role", ["parameter", "variable", "tile"])
def test_any_python_name_is_safe_in_c(backend, tmp_path, role):
    parameters = "".join(f", {name}: T.float32" for name in NAMES if role == "parameter")
    declaration = {
        "parameter": "pass",
        "variable": "{} = out[{}]",
        "tile": "{0} = T.alloc_local(1, 'float32'); {0}[0] = out[{1}]",
    }
    lines = [declaration[role].format(name, number) for number, name in enumerate(NAMES)]
    for number, name in enumerate(NAMES):
        value = f"{name}[0]" if role == "tile" else name
        lines.append(f"out[{number}] = T.round(T.fma(T.exp({value} * 0), T.trunc({value}), T.sin({value} * 0) + 1))")
    source = f"""
        @T.prim_func
        def 形(out: T.Tensor({len(NAMES)}, "float32"){parameters}):
            with T.Kernel(1, threads=1):
                {"; ".join(lines)}
        main = 形
    """
    program, x = load(tmp_path / "names.py", source), np.arange(len(NAMES), dtype="float32")
    assert_array_equal(run(program, x, *(x if role == "parameter" else ())), x + 1)
    assert ".entry" in pytile.compile(program, arch="sm_80").get_ptx()


def explained(kernel):
    """The paragraphs of explain(), by the source text that heads each."""
    return {part.split("\n")[0].partition(": ")[2]: part for part in kernel.explain().split("\n\n")}


def test_explain_gives_each_lines_path_layout_and_width():
    parts = explained(portable(workloads.matmul(256, 256, 256), arch="sm_80"))
    assert "shared memory  98304 bytes" in parts[""] and "spills         none" in parts[""]
    assert "mma.sync m16n8k16 on 2 x 2 warps" in parts["T.gemm(a_tile, b_tile, acc)"]
    assert "8 at a time" in parts["T.copy(a[by * bm, step * bk], a_tile)"]
    assert "threads (4 on axis 1" in parts['acc = T.alloc_fragment((bm, bn), "float32")']
    assert "swizzled" in parts["c_tile = T.alloc_shared((bm, bn), dtype)"]


def test_explain_gives_each_fallback_at_its_line():
    kernel = portable(workloads.matmul(64, 64, 53, 64, 64, 32), arch="sm_80")
    parts, (text,) = explained(kernel), remarks(kernel, "copy-synchronous").splitlines()
    assert f"fallback: {text}" in parts["T.copy(a[by * bm, step * bk], a_tile)"]
    assert "fallback" not in parts["T.copy(b[step * bk, bx * bn], b_tile)"]


def test_a_swizzle_must_save_more_than_its_arithmetic_costs():
    def walk(columns, by_rows):
        @T.prim_func
        def main(x: T.Tensor((64, columns), "float32"), y: T.Tensor((64,), "float32")):
            with T.Kernel(1, threads=64):
                tile, total, thread = T.alloc_shared(x.shape, "float32"), T.alloc_var("float32"), T.get_thread_binding()
                T.copy(x, tile)
                for k in T.serial(8):
                    total += tile[thread, k] if by_rows else tile[thread // 20 * 8 + k, thread % 20]
                y[thread] = total

        return remarks(pytile.compile(main, arch="sm_80"), "shared-layout")

    assert "dense" in walk(20, by_rows=False) and "swizzled" in walk(48, by_rows=True)
