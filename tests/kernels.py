"""Small programs that the tests of calling, binding and launching share."""

import pytile.language as T


def add(n, dtype="float32", block=128):
    """c = a + b. `n` may be a T.dynamic."""

    @T.prim_func
    def main(a: T.Tensor((n,), dtype), b: T.Tensor((n,), dtype), c: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, block), threads=32) as bx:
            for i in T.Parallel(block):
                c[bx * block + i] = a[bx * block + i] + b[bx * block + i]

    return main


def strided_copy(dtype="float32"):
    """y = x, for matrices of any shape and strides."""
    m, n, x_pitch, x_step, y_pitch, y_step = map(T.dynamic, ["m", "n", "x_pitch", "x_step", "y_pitch", "y_step"])

    @T.prim_func
    def main(
        x: T.StridedTensor((m, n), (x_pitch, x_step), dtype), y: T.StridedTensor((m, n), (y_pitch, y_step), dtype)
    ):
        with T.Kernel(m, T.ceildiv(n, 64), threads=32) as (row, by):
            for j in T.Parallel(64):
                y[row, by * 64 + j] = x[row, by * 64 + j]

    return main


def doubled_rows():
    """y = 2 * x, for contiguous matrices of any shape."""
    m, n = T.dynamic("m"), T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((m, n), "float32"), y: T.Tensor((m, n), "float32")):
        with T.Kernel(m, T.ceildiv(n, 128), threads=32) as (row, by):
            for j in T.Parallel(128):
                y[row, by * 128 + j] = x[row, by * 128 + j] * 2

    return main


def write_then_read(n=64):
    """Set y to 1, then copy x to z: z shows whether x and y overlapped."""

    @T.prim_func
    def main(x: T.Tensor((n,), "int32"), y: T.Tensor((n,), "int32"), z: T.Tensor((n,), "int32")):
        with T.Kernel(1, threads=32):
            T.fill(y, 1)
            T.copy(x, z)

    return main


def store_scalar(dtype):
    @T.prim_func
    def main(value: T.dtype(dtype), y: T.Tensor((1,), dtype)):
        with T.Kernel(1, threads=1):
            y[0] = value

    return main


def reverse_through_shared(n):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((n,), "float32")
            T.copy(x, tile)
            for i in T.Parallel(n):
                y[i] = tile[n - 1 - i]

    return main
