"""The escape hatch: the user's own device functions."""

import re

import numpy as np
import pytest
import support
from inspection import barriers, remarks
from support import call, ints, poison, run
from tracing import assert_refused, device, host, run_cell

import pytile
import pytile.language as T


@pytest.fixture
def compiled(backend):
    if backend == "interpret":
        pytest.skip("the interpreter runs no C")


def test_the_manual(compiled):
    text = (support.ROOT / "docs/extern.md").read_text(encoding="utf-8")
    packed = ints(300, dtype="uint8", low=0, high=256)
    result = run_cell(re.search("```python\n(.*?)```", text, re.S)[1])["dequantise"](packed)
    assert np.array_equal(result, np.stack([packed & 15, packed >> 4], 1).ravel())


MIXED = """
#include <cuda_fp16.h>
#include <cstdint>
#define twice 2
namespace mine { template <int N> TL_DEVICE int64_t scaled(int64_t x) { return x * N * twice; } }
__device__ void count(int* counter, half step) { *counter += (int)step; }
__device__ __nv_bfloat16 mean(bfloat16_t a, float b) { return (a + b) / 2; }
template <class Word, class Half> __device__ void square(Word* from, Half* to) {
  half2 pairs[4];
  *(uint4*)pairs = *(const uint4*)from;
  for (int i = 0; i < 4; ++i) pairs[i] = __hfma2(pairs[i], pairs[i], __float2half2_rn(1));
  *(uint4*)to = *(uint4*)pairs;
  to[0] *= 2;
} // a comment that would swallow the next line \\"""


def test_scalars_locals_variables_and_names(compiled):
    @T.prim_func
    def main(x: T.Tensor((33, 8), "float16"), y: T.Tensor((33, 11), "float32")):
        with T.Kernel(1, threads=33, prelude=MIXED):
            T.import_source(MIXED)
            count = T.get_thread_binding()
            twice, square = T.alloc_local(4, "uint32"), T.alloc_local(8, "float16")
            counter = T.alloc_var("int32", 5)
            T.copy(x[count, :], T.view(twice, 8, "float16"))
            T.call_extern("square", T.access_ptr(twice, "r"), T.access_ptr(square, "w", 8), dtype="float16")
            T.copy(square, y[count, :8])
            T.call_extern("handle", "count", T.address_of(counter), x[count, 1])
            y[count, 8] = counter
            y[count, 9] = T.call_extern("int64", "mine::scaled<3>", count)
            y[count, 10] = T.call_pure_extern("bfloat16", "mean", T.bfloat16(count), 1.0)

    x, t = ints(33, 8, dtype="float16"), np.arange(33)
    squares = (x * x + 1) * [2, *[1] * 7]
    assert np.array_equal(run(main, x, poison(33, 11)), np.column_stack([squares, 5 + x[:, 1], 6 * t, (t + 1) / 2]))
    assert "fma.rn.f16" in pytile.compile(main, arch="sm_80").get_ptx()


def test_tiles_stay_dense_and_ordered_around_a_call(compiled):
    prelude = """
        __device__ void turn(const half_t* from, half_t* to, int row) {
          for (int j = 0; j < 64; ++j) to[row * 64 + j] = from[j * 64 + row];
        }
    """

    @T.prim_func
    def main(x: T.Tensor((3, 64, 64), "float16"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, prelude=prelude):
            a, b, c = *(T.alloc_shared((64, 64), "float16") for _ in "ab"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(x[k, :, :], a)
                if T.get_thread_binding() >= 64:
                    T.call_extern("void", "turn", T.access_ptr(a), T.access_ptr(b, "w"), T.get_thread_binding() - 64)
                T.gemm(a, b, c)
            T.copy(c, y)

    x, kernel = ints(3, 64, 64, dtype="float16"), pytile.compile(main)
    assert np.array_equal(call(kernel, x, poison(64, 64)), np.einsum("kij,klj->il", x, x, dtype="float32"))
    assert barriers(kernel) >= 2 and "swizzled in" not in remarks(kernel, "shared-layout")


def test_each_iteration_and_each_thread_calls_once(compiled):
    @pytile.kernel
    def main(x, calls):
        y = T.empty((5,), "int32")
        with T.Kernel(1, threads=97, prelude="__device__ int bump(int* p) { return ++*p; }"):
            tile, sums = T.alloc_fragment((5, 64), "int32"), T.alloc_fragment(5, "int32")
            T.copy(x, tile)
            T.reduce_sum(tile, sums)
            for i in T.Parallel(5):
                sums[i] += T.call_extern("int32", "bump", T.address_of(calls[i]))
            T.call_extern("handle", "bump", T.access_ptr(calls[5], "rw", offset=T.get_thread_binding()))
            T.copy(sums, y)
        return y

    x, calls = ints(5, 64, dtype="int32"), np.zeros(140, "int32")
    assert np.array_equal(main(x, calls), x.sum(1) + 1)
    assert calls.tolist() == [1] * 102 + [0] * 38


@pytest.mark.parametrize("is_late", [False, True], ids=["prelude", "imported after the call"])
def test_a_barrier_of_the_users_own(compiled, is_late):
    prelude = """
        __device__ void reverse(float* row, int t) {
          const float mine = row[t];
          __syncthreads();
          row[127 - t] = mine;
        }
    """

    @pytile.kernel
    def main(x, threads):
        y = T.empty((64, 64), "float32")
        with T.Kernel(1, threads=threads, prelude=None if is_late else prelude):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(x[k, :, :], a)
                T.gemm(a, a, c)
            T.copy(c, y)
            T.call_extern("handle", "reverse", y.data, T.get_thread_binding())
            T.import_source(prelude)
        return y

    x = ints(2, 64, 64, dtype="float16")
    expected = np.einsum("kij,kjl->il", x, x, dtype="float32")
    expected[:2] = expected[1::-1, ::-1].copy()
    assert np.array_equal(main(x, 128), expected)
    with pytest.raises(pytile.CompileError, match="multiple of 32 threads"):
        main(x, 100)


def test_an_output_that_only_the_function_writes(compiled):
    @pytile.kernel
    def main(n):
        first, second = T.empty((n,), "int32"), T.empty((n,), "int32")
        with T.Kernel(n, threads=1, prelude="__device__ void put(int* p, int i) { p[i] = 7 * i; }") as block:
            T.call_extern("handle", "put", first.data, block)
        with T.Kernel(1):
            T.copy(first[::-1], second)
        return second

    assert main(3).tolist() == [14, 7, 0]


NIBBLES = r"""
template <typename T1, typename T2> __device__ void nibbles(T1* packed, T2* values, const int N = 8) {
  uint* h = reinterpret_cast<uint*>(values);
  const uint32_t word = *reinterpret_cast<uint*>(packed);
  const uint bias = __pack_half2(T2(1024), T2(1024));
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    asm volatile("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;\n" : "=r"(h[i]) : "r"(word >> 4 * i), "r"(bias));
    asm volatile("sub.f16x2 %0, %0, %1;\n" : "+r"(h[i]) : "r"(__vsub4(bias, 0)));
  }
}
"""


@T.prim_func
def with_ptx(x: T.Tensor((32, 4), "int8"), y: T.Tensor((32, 8), "float16")):
    with T.Kernel(1, threads=32, prelude=NIBBLES):
        packed, values = T.alloc_local(4, "int8"), T.alloc_local(8, "float16")
        T.copy(x[T.get_thread_binding(), :], packed)
        T.call_extern("handle", "nibbles", T.access_ptr(packed, "r"), T.access_ptr(values, "w"))
        T.copy(values, y[T.get_thread_binding(), :])


def test_inline_ptx_compiles_and_stays_in_registers():
    kernel = pytile.compile(with_ptx, arch="sm_80")
    assert "lop3.b32" in kernel.get_ptx() and kernel.resources()["with_ptx_kernel"].stack_bytes == 0


def test_inline_ptx_in_imported_text(backend):
    x, y = ints(32, 4, dtype="int8", low=-128, high=128), poison(32, 8, dtype="float16")
    if backend != "interpret":
        assert np.array_equal(run(with_ptx, x, y), x.view("uint32") >> np.uint32([0, 16, 4, 20, 8, 24, 12, 28]) & 15)
        return
    with pytest.raises(pytile.BackendError, match="nibbles") as caught:
        run(with_ptx, x, y)
    assert caught.value.loc.file == __file__


@pytest.mark.skipif(not support.why_no_gpu(), reason="with a GPU, the interpreter is not the default")
def test_the_emulator_takes_over_from_the_default_interpreter():
    program = device("y[t] = T.call_extern('int32', '__popc', x[t])")
    x, y = np.arange(8, dtype="int32"), poison(8, dtype="int32")
    assert run(program, x, poison(4, 8), y, 0).tolist() == [0, 1, 1, 2, 1, 2, 2, 3]


BROKEN = """
__device__ int fine(int x) { return x; }
__device__ int broken(int x) { return x + missing; }
"""


@pytest.mark.parametrize(
    "source, name, words, file, line",
    [
        (BROKEN, "fine", "missing", "<imported source 1>", "return x + missing"),
        ("__device__ int f(int* p) { return *p; }", "f", "int *", "<cell", "T.call_extern"),
        ("", "absent", "absent", "<cell", "T.call_extern"),
        ('__device__ int f(int x) { asm volatile("nonsense;"); return x; }', "f", "nonsense", "<cell", "import_source"),
        ("__device__ int f(int x);", "f", "Unresolved", "<cell", "import_source"),
        ("#include <no/such.h>", "abs", "no/such.h", "<imported source 1>", "#include"),
    ],
)
def test_nvrtc_errors_are_the_users(source, name, words, file, line):
    program = device(f"T.import_source(c)\ny[t] = T.call_extern('int32', '{name}', x[t])", c=source)
    with pytest.raises(pytile.CompileError, match=re.escape(words)) as caught:
        pytile.compile(program, arch="sm_90a")
    assert caught.value.loc.file.startswith(file) and line in caught.value.loc.text


def test_an_error_is_at_its_line_of_the_python_file(compiled):
    @T.prim_func
    def main(x: T.Tensor((1,), "int32")):
        with T.Kernel(1, prelude=BROKEN):
            x[0] = 1

    with pytest.raises(pytile.CompileError, match="missing") as caught:
        run(main, poison(1, dtype="int32"))
    loc = caught.value.loc
    assert loc.text == support.Path(loc.file).read_text().splitlines()[loc.line - 1] == BROKEN.splitlines()[2]


def test_other_kernels_do_not_pay_for_the_prelude():
    assert "prelude" not in pytile.compile(device("y[t] = x[t]")).get_kernel_source()


@pytest.mark.parametrize(
    "body, words",
    [
        ("T.import_source(b'int x;')", "must be a string"),
        ("T.call_extern('int32')", "name of a C function"),
        ("T.call_extern('int32', 'f(); g')", "name of a C function"),
        ("T.call_extern('int33', 'f')", "not a dtype"),
        ("T.call_extern('int32', 'f', x)", "pointers from T.access_ptr"),
        ("T.call_pure_extern('int32', 'f', T.address_of(x[0]))", "cannot write"),
        ("T.access_ptr(x, 'x')", "access_type must be one of"),
        ("T.address_of(t + 1)", "must be a buffer"),
        ("T.address_of(T.alloc_fragment(8, 'int32')[0])", "has no address"),
        ("y[0] = T.address_of(T.alloc_shared(8, 'int32')[0])", "is no number"),
    ],
)
def test_refusals(body, words):
    assert_refused(device, body, words)


INDICES = """
__device__ int thread_place() { return threadIdx.x + 10 * threadIdx.y + 100 * threadIdx.z; }
__device__ int block_shape() { return blockDim.x + 10 * blockDim.y + 100 * blockDim.z; }
"""


@pytest.mark.parametrize("threads", [(5, 3, 2), (9, 1, 1)])
def test_the_built_ins_of_a_block_are_the_kernels_own(compiled, threads):
    @T.prim_func
    def main(y: T.Tensor((2, *threads), "int32")):
        with T.Kernel(1, threads=threads, prelude=INDICES):
            T.clear(y)  # for which the block is padded to a warp
            i, j, k = T.get_thread_bindings()
            y[0, i, j, k] = T.call_extern("int32", "thread_place")
            y[1, i, j, k] = T.call_extern("int32", "block_shape")

    places, shapes = run(main, np.zeros((2, *threads), "int32"))
    assert np.array_equal(places, np.tensordot([1, 10, 100], np.indices(threads), 1))
    assert (shapes == np.dot([1, 10, 100], threads)).all()
    assert pytile.compile(main, arch="sm_80").get_ptx()


def test_block_indices_are_the_kernels_own(compiled):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(y: T.Tensor((rows, 5), "int32")):
        with T.Kernel(5, rows, threads=1, prelude="__device__ int at() { return blockIdx.y * 5 + blockIdx.x; }") as b:
            T.use_swizzle(2)
            y[b[1], b[0]] = T.call_extern("int32", "at")

    assert np.array_equal(run(main, np.zeros((3, 5), "int32")).ravel(), np.arange(15))
    with pytest.raises(pytile.Error, match="put the long extent first"):
        run(main, np.zeros((65536, 5), "int32"))


CALL = "    y[0] = T.call_extern('int32', 'f')"


@pytest.mark.parametrize(
    "value, body, words",
    [
        ("gridDim.x", f"with T.Kernel(1, 70000):  #!\n{CALL}", "long extent first"),
        ("blockDim.x", f"with T.Kernel(1):\n{CALL}\nwith T.Kernel(1, threads=64):  #!\n{CALL}", "same `threads`"),
        ("threadIdx.x", f"with T.Kernel(1, threads=9):\n    for i in T.Parallel(8):  #!\n    {CALL}", "multiple of 32"),
        ('0; asm("mov.u32 %0, %%tid.y;" : "=r"(v))', f"with T.Kernel(1, threads=(8, 4)):  #!\n{CALL}", "as an operand"),
    ],
)
def test_built_ins_that_cannot_be_honoured(value, body, words):
    def make(body, value=value):
        return host(f"T.import_source(text)\n{body}", text=f"__device__ int f() {{ int v = {value}; return v; }}")

    assert_refused(make, body, words)
    assert len(make(body, f"0 /* {value} */").program.sources) == 1
