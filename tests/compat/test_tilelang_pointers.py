"""TileLang's spellings of pointers, and its kernels from CUDA source."""

import numpy as np
import pytest
from support import call, ints, poison

import pytile


@pytest.fixture(params=["interpret", "emulate"])
def cpu(request, cxx, monkeypatch):
    """The back ends on which an address in a NumPy array means something."""
    monkeypatch.setenv("PYTILE_BACKEND", request.param)


def test_a_pointer_parameter_takes_an_array_or_its_address(cpu, tilelang, T, torch):
    @T.prim_func
    def double(source: T.ptr, dest: T.handle("float32"), unused: T.ptr, n: T.int32):
        x, y = T.make_tensor(source, (n, 4), "float32"), T.make_tensor(dest, (n, 4), "float32")
        with T.Kernel(1):
            for i, j in T.Parallel(n, 4):
                y[i, j] = 2 * x[i, j]

    kernel, x = tilelang.compile(double), ints(25)
    for start, by_address in (0, False), (0, True), (1, True):
        source, y = x[start : start + 24].reshape(6, 4), poison(6, 4)
        kernel(source.ctypes.data if by_address else source, y, None, 6)
        kernel(source.ctypes.data, y.ctypes.data, 0, 0)
        assert np.array_equal(y, 2 * source)
    with pytest.raises(pytile.ArgumentError, match="not aligned"):
        kernel(x.ctypes.data + 1, y, None, 1)


def test_a_pointer_parameter_as_a_number(cpu, tilelang, T):
    @tilelang.jit
    def pick(source: T.ptr, which, y):
        with T.Kernel(1, threads=1):
            if not T.isnullptr(source):
                moved = T.handle_add_byte_offset(source, which[0] * 4)
                y[0] = T.make_tensor_from_addr(moved, (1,), "float32")[0]
                y[1] = T.make_tensor(T.reinterpret(T.reinterpret(source, "int64") + 8, "handle"), (1,))[0]

    x, y, which = ints(8), poison(2), np.int32([5])
    for source in x, x.ctypes.data:
        pick(source, which, y := poison(2))
        assert y.tolist() == [x[5], x[2]]
    pick(0, which, y := poison(2))
    assert np.array_equal(y, poison(2))


def test_a_table_of_pointers_is_int64(cpu, tilelang, T):
    @T.prim_func
    def gather(table: T.Tensor[(2,), T.ptr], y: T.Tensor((2, 3), "float16")):
        with T.Kernel(2) as k:
            T.copy(T.make_tensor(table[k], (3,), T.float16), y[k, :])

    x = ints(2, 3, dtype="float16")
    table = np.int64([x[1].ctypes.data, x[0].ctypes.data])
    assert np.array_equal(call(tilelang.compile(gather), table, poison(2, 3, dtype="float16")), x[::-1])


def test_tvms_pointers_count_elements_in_row_major_order(backend, tilelang, T):
    if backend == "interpret":
        pytest.skip("the interpreter runs no C")

    @T.prim_func
    def main(x: T.Tensor((4, 8), "int32"), y: T.Tensor((6,), "int32")):
        with T.Kernel(1, threads=1, prelude="template <class X> __device__ int get(X* p) { return *p; }"):
            tile = T.alloc_shared((4, 8), "int32")
            T.copy(x, tile)
            y[0] = T.call_extern("int32", "get", x.access_ptr("r", offset=19))
            y[1] = T.call_extern("int32", "get", tile.access_ptr(tile.READ, offset=x[0, 1] + 8))
            y[2] = T.call_extern("int32", "get", T.tvm_access_ptr(T.type_annotation("int16"), x.data, 6, 1, 1))
            y[3] = T.call_extern("int32", "get", T.tvm_access_ptr(T.type_annotation("int16"), tile.data, 62, 1, 1))
            y[4] = T.decl_buffer((2, 2), "int32", data=tile.data, strides=(8, 1), elem_offset=3)[1, 1]
            y[5] = T.call_intrin("int32", "tirx.popcount", getattr(T, "__ldg")(x[0, 7]))

    x = np.arange(32, dtype="int32").reshape(4, 8)
    assert call(tilelang.compile(main), x, poison(6, dtype="int32")).tolist() == [19, 9, 3, 31, 12, 3]


SOURCE = """
extern "C" __global__ void __launch_bounds__(32) other() {}
extern "C" __global__ void __launch_bounds__(32)
reverse(float* __restrict__ a, const void* b, int n) {
  __shared__ float tile[32];
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  tile[threadIdx.x] = i < n ? ((const float*)b)[i] : 0;
  __syncthreads();
  if (i >= n) return;
  a[i] = tile[31 - threadIdx.x];
}
"""


@pytest.mark.parametrize("from_file", [False, True])
def test_a_kernel_from_cuda_source(backend, tilelang, T, tmp_path, from_file):
    if backend == "interpret":
        pytest.skip("the interpreter runs no C")
    (tmp_path / "kernel.cu").write_text(SOURCE)
    n, source = T.dynamic("n"), tmp_path / "kernel.cu" if from_file else SOURCE

    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), out: T.Tensor((n,), "float32")):
        T.CUDASourceCodeKernel(T.ceildiv(n, 32), threads=32, source_code_or_path=source, entry_name="reverse")

    kernel, x, out = tilelang.compile(main), ints(40), poison(40)
    x.flags.writeable = False
    kernel(x, out)
    assert np.array_equal(out, np.pad(x, (0, 24)).reshape(2, 32)[:, ::-1].ravel()[:40]) and kernel.get_ptx()


@pytest.mark.parametrize(
    "mistake, said",
    [
        (lambda T: T.CUDASourceCodeKernel(1, source_code_or_path=SOURCE), "Available entries: other, reverse"),
        (lambda T: T.CUDASourceCodeKernel(1, source_code_or_path="absent.cu"), "is no file"),
        (lambda T: T.CUDASourceCodeKernel(1, source_code_or_path=SOURCE, entry_name="reverse"), "has 3 parameters"),
        (lambda T: T.call_intrin("int32", "tl.shfl_sync", 1, 2, 3, 32), "does not know"),
        (lambda T: T.make_tensor_from_addr(0, (4,), storage_scope="shared"), "global memory alone"),
    ],
)
def test_refusals(T, mistake, said):
    def main(x: T.Tensor((4,), "float32")):
        mistake(T)

    with pytest.raises(pytile.CompileError, match=said):
        T.prim_func(main)
