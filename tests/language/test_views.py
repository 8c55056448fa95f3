"""T.reshape and T.view in every scope, and the annotations of global tensors."""

import numpy as np
import pytest
from inspection import fallbacks, portable, remarks
from support import call, ints, normal, poison, rng, run, target_at_hand
from tracing import assert_refused, device

import pytile
import pytile.language as T


def random_bits(shape, dtype):
    size = np.prod(shape, dtype=int) * np.dtype(dtype).itemsize
    return rng().integers(0, 256, size, dtype="uint8").view(dtype).reshape(shape)


@pytest.mark.parametrize("scope", ["shared", "fragment", "local"])
@pytest.mark.parametrize(
    "shape, dtype, new_shape, new_dtype",
    [
        ((6, 20), "float32", (4, 1, 30), "int32"),
        ((3, 8), "uint64", (12, 8), "float16"),
        ((2, 1, 48), "int8", (3, 8), "float32"),
    ],
)
def test_each_name_sees_the_writes_of_the_other(backend, scope, shape, dtype, new_shape, new_dtype):
    @pytile.kernel
    def swap(x, y):
        x_out, y_out = T.empty(y.shape, y.dtype), T.empty(x.shape, x.dtype)
        with T.Kernel(1, threads=1 if scope == "local" else 33):
            tile = T.alloc_buffer(shape, dtype, scope=scope)
            other = T.view(tile, new_shape, new_dtype)
            T.copy(x, tile)
            T.copy(other, x_out)
            T.copy(y, other)
            T.copy(tile, y_out)
        return x_out, y_out

    x, y = random_bits(shape, dtype), random_bits(new_shape, new_dtype)
    assert [out.tobytes() for out in swap(x, y)] == [x.tobytes(), y.tobytes()]


def test_a_narrow_view_that_is_only_read_leaves_the_copy_asynchronous(backend):
    @T.prim_func
    def unpack(x: T.Tensor((4, 64), "uint32"), y: T.Tensor((4, 256), "int8")):
        with T.Kernel(1, threads=32):
            words = T.alloc_shared((64,), "uint32")
            octets = T.view(words, (256,), "int8")
            for k in T.Pipelined(4, num_stages=2):
                T.copy(x[k, :], words)
                T.copy(octets, y[k, :])

    x = random_bits((4, 64), "uint32")
    assert np.array_equal(call(kernel := portable(unpack), x, poison(4, 256, dtype="int8")), x.view("int8"))
    assert not fallbacks(kernel)


def test_tile_operations_on_views(backend):
    @T.prim_func
    def main(a: T.Tensor((2, 16, 32), "float16"), b: T.Tensor((32, 32), "float16"), y: T.Tensor((32, 4), "float32")):
        with T.Kernel(1, threads=32):
            stack, right = T.alloc_shared((2, 16, 32), "float16"), T.alloc_shared((32, 32), "float16")
            acc, sums = T.alloc_fragment((32, 32), "float32"), T.alloc_fragment((128,), "float32")
            groups = T.reshape(acc, (32, 4, 8))
            T.copy(a, stack)
            T.copy(b, right)
            T.cumsum(T.reshape(right, (64, 16)), dim=1)
            T.gemm(T.reshape(stack, (32, 32)), right, acc, clear_accum=True)
            for i, g, j in T.Parallel(32, 4, 8):
                groups[i, g, j] = T.max(groups[i, g, j], g)
            T.reduce_sum(groups, T.reshape(sums, (32, 4)), dim=2)
            T.copy(sums, T.reshape(y, 128))

    a, b = ints(2, 16, 32, dtype="float16"), ints(32, 32, dtype="float16")
    acc = a.reshape(32, 32).astype("float32") @ b.reshape(64, 16).cumsum(1).reshape(32, 32)
    expected = np.maximum(acc.reshape(32, 4, 8), np.arange(4)[:, None]).sum(2)
    assert np.array_equal(call(kernel := portable(main), a, b, poison(32, 4)), expected)
    assert "`acc`" not in remarks(kernel, "fragment-staged")


@pytest.mark.parametrize("scope, threads", [("shared", 64), ("fragment", 64), ("local", 1)])
def test_a_copy_between_two_views_of_one_buffer_reads_first(backend, scope, threads):
    @T.prim_func
    def main(x: T.Tensor((6, 20), "int32")):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_buffer((6, 20), "int32", scope=scope)
            T.copy(x, tile)
            T.transpose(T.reshape(tile, (20, 6)), tile)
            T.copy(tile, x)

    x = np.arange(120, dtype="int32").reshape(6, 20)
    assert np.array_equal(run(main, x), x.reshape(20, 6).T)


def test_global_views_of_dynamic_and_strided_tensors(backend):
    n, pitch = T.dynamic("n, pitch")

    @T.prim_func
    def main(x: T.StridedTensor((n, 8), (pitch, 1), "int8"), y: T.Tensor((2 * n,), "int32")):
        words = T.view(x, (n, 2), "int32", strides=(pitch // 4, 1))
        with T.Kernel(n) as row:
            T.copy(words[row, :], T.reshape(y, (n, 2))[row, :])

    x, y = random_bits((5, 12), "int8")[:, :8], poison(10, dtype="int32")
    pytile.compile(main)(x, y)
    assert y.tobytes() == x.tobytes()
    with pytest.raises(pytile.ArgumentError, match="multiple of 4"):
        pytile.compile(main)(random_bits((5, 12), "int8")[:, 1:9], y)


def test_dynamic_sizes_are_checked_before_the_launch(backend):
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((n,), "float32")):
        with T.Kernel(1):
            T.clear(T.reshape(x, (n // 4, 4)))

    kernel, x = pytile.compile(main), poison(10)
    with pytest.raises(pytile.KernelFault, match="logical bit count"):
        kernel(x)
    assert x.all() and not call(kernel, poison(12)).any()


def test_a_view_is_checked_only_in_the_hosts_branch_that_makes_it(backend):
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((n,), "float32")):
        if n % 2 == 0:
            with T.Kernel(1):
                T.fill(T.reshape(x, (n // 4, 4)), 4)
        else:
            with T.Kernel(1):
                T.fill(x, 1)

    kernel = pytile.compile(main)
    assert (call(kernel, poison(8)) == 4).all() and (call(kernel, poison(7)) == 1).all()
    with pytest.raises(pytile.KernelFault, match="logical bit count"):
        kernel(poison(10))


def test_a_view_after_an_early_return_is_checked_only_if_it_is_reached(backend):
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((n,), "float32")):
        if n % 2:
            return
        with T.Kernel(1):
            T.fill(T.reshape(x, (n // 4, 4)), 4)

    kernel = pytile.compile(main)
    assert (call(kernel, poison(8)) == 4).all() and (call(kernel, poison(7)) == poison(7)).all()
    with pytest.raises(pytile.KernelFault, match="logical bit count"):
        kernel(poison(10))


@pytest.mark.parametrize(
    "make, right, wrong, words",
    [
        (lambda x, a, b: T.reshape(x, (a, b)), (2, 4), (-2, -4), "negative"),
        (lambda x, a, b: T.reshape(x, (a, b)), (2, 4), (2**62 + 2, 4), "as large as this"),
        (lambda x, a, b: T.view(x, (2, 4), strides=(a, b)), (4, 1), (2**62, 1), "past the end"),
        (lambda x, a, b: T.view(x, (2, 4), strides=(a, b)), (4, 1), (-(2**62), 1), "past the start"),
        (lambda x, a, b: T.Tensor((a, b), "int32", x.data), (2, 4), (3, 4), "more bytes than `x` has"),
        (lambda x, a, b: T.Tensor((a, b), "int32", x.data), (2, 4), (-3, 4), "negative"),
    ],
)
def test_a_view_of_run_time_sizes_cannot_leave_its_memory(backend, make, right, wrong, words):
    @pytile.kernel
    def kernel(x, a: T.int64, b: T.int64):
        with T.Kernel(1, threads=1):
            x[0] = 1
        with T.Kernel(1, threads=1):
            make(x, a, b)[1, 2] = 6

    x = np.zeros(8, "int32")
    with pytest.raises(pytile.KernelFault, match=words):
        kernel(x, *wrong)
    assert not x.any() and call(kernel, x, *right).tolist() == [1, 0, 0, 0, 0, 0, 6, 0]


def test_the_temporaries_of_views_need_no_automatic_barriers(backend):
    @pytile.kernel(pass_configs={"tl.disable_thread_storage_sync": True})
    def kernel(x, y):
        with T.Kernel(1, threads=64):
            tile, total = T.alloc_shared((32, 16), x.dtype), T.alloc_fragment((16, 16), y.dtype)
            wide = T.reshape(tile, (16, 32))
            T.copy(x, tile)
            T.sync_threads()
            T.copy(wide[::-1, :16], tile[:16, :])
            T.sync_threads()
            T.gemm(wide, tile, total, clear_accum=True)
            T.copy(total, y)

    x = ints(32, 16)
    moved = np.concatenate([x.reshape(16, 32)[::-1, :16], x[16:]])
    assert np.array_equal(call(kernel, x.astype("float16"), poison(16, 16)), moved.reshape(16, 32) @ moved)


def test_a_layout_of_more_than_32_bits_of_elements():
    @T.prim_func
    def main(x: T.Tensor((2**16, 2**16), "int8"), y: T.Tensor((1,), "int8")):
        with T.Kernel(1, threads=1):
            T.annotate_layout({x: lambda i, j: j * 2**16 + i})
            y[0] = x[3, 2**16 - 1]

    assert f" = x[{2**32 - 2**16 + 3}ll];" in pytile.compile(main, arch="sm_80").get_kernel_source()


def test_a_safe_value(backend):
    @T.prim_func
    def main(x: T.Tensor((3, 5), "float32"), edge: T.float32, y: T.Tensor((3, 6, 8), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((6, 8), "float32")
            T.copy(x[1, 0], tile)
            T.annotate_safe_value({x: edge})
            T.copy(tile, y[0, :, :])
            for i, j in T.Parallel(6, 8):
                y[1, i, j] = x[i - 1, j - 2]
            T.cumsum(x[0:6, 0:8], y[2, :, :], dim=1)

    x = ints(3, 5)
    padded = np.pad(x, 8, constant_values=-9)
    expected = [padded[9:15, 8:16], padded[7:13, 6:14], padded[8:14, 8:16].cumsum(1)]
    assert np.array_equal(run(main, x, -9, poison(3, 6, 8)), expected)


@pytest.mark.parametrize("rows", [16, T.dynamic("rows")], ids=["static", "dynamic"])
def test_a_layout_moves_the_elements_of_a_tensor(backend, rows):
    def blocked(i, j):
        within = 4 * (i % 8) + j % 8 // 2
        return [i // 8, j // 8, j % 2, within]

    @T.prim_func
    def main(
        x: T.Tensor((rows, 24), "float32"), y: T.Tensor((rows, 24), "float32"), z: T.Tensor((rows, 24), "float32")
    ):
        with T.Kernel(1):
            T.annotate_layout({y: T.Layout(y.shape, blocked)})
            for i, j in T.Parallel(20, 30):
                T.atomic_add(y[i, j], x[i, j] + 1)
        with T.Kernel(1):
            tile = T.alloc_shared((20, 32), "float32")
            T.annotate_layout({y: blocked, tile: T.Layout(tile.shape, lambda i, j: (j, i))})
            T.copy(y, tile)
            T.copy(tile, z)

    x, y, z = normal(16, 24), np.zeros((16, 24), "float32"), poison(16, 24)
    pytile.compile(main)(x, y, z)
    assert np.array_equal(z, x + 1)
    assert np.array_equal(y.reshape(2, 3, 2, 32)[tuple(blocked(*np.indices((16, 24))))], x + 1)


@pytest.mark.parametrize("channels, size, stride, dilation, pad", [(32, 3, 1, 1, 1), (8, (2, 3), 2, (1, 2), (0, 3))])
def test_a_convolution_is_pipelined(backend, channels, size, stride, dilation, pad):
    (kh, kw), (dh, dw), (ph, pw) = (np.broadcast_to(each, 2) for each in (size, dilation, pad))
    image, weights = ints(2, 7, 9, channels, dtype="float16"), ints(kh * kw * channels, 16, dtype="float16")
    padded = np.pad(image, [(0, 0), (ph, ph), (pw, pw), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (dh * (kh - 1) + 1, dw * (kw - 1) + 1), (1, 2))
    patches = windows[:, ::stride, ::stride, :, ::dh, ::dw].transpose(0, 1, 2, 4, 5, 3).reshape(-1, len(weights))

    @pytile.kernel
    def convolve(image, weights):
        y = T.empty((len(patches), 16), "float32")
        with T.Kernel(T.ceildiv(len(y), 64)) as block:
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 16), "float16")
            total = T.alloc_fragment((64, 16), "float32")
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(len(weights), 32), num_stages=3):
                T.im2col(image, a, block, k, size, stride, dilation, pad)
                T.copy(weights[k * 32, 0], b)
                T.gemm(a, b, total)
            T.copy(total, y[block * 64, 0])
        return y

    assert np.array_equal(convolve(image, weights), patches.astype("float32") @ weights)
    kernel = convolve.compile(image, weights)
    assert "`a`" in remarks(kernel, "pipeline")
    assert ("pt::cp_async<8>(a" if target_at_hand().has_cp_async else "pt::store<8>(a") in kernel.get_kernel_source()


def test_im2col_pads_the_matrix_with_zeros(backend):
    @T.prim_func
    def main(image: T.Tensor((1, 2, 2, 3), "int32"), y: T.Tensor((4, 16), "int32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((4, 16), "int32")
            T.im2col(image, tile, 0, 0, (1, 2), 1, 1, 0)
            T.copy(tile, y)

    image = ints(1, 2, 2, 3, dtype="int32", low=1)
    assert np.array_equal(
        run(main, image, poison(4, 16, dtype="int32")), np.pad(image.reshape(2, 6), [(0, 2), (0, 10)])
    )


@pytest.mark.parametrize(
    "body, words",
    [
        ("T.reshape(m, (3, 8))", "logical bit count"),
        ("T.view(T.alloc_shared(6, 'int8'), 2, 'int32')", "logical bit count"),
        ("T.reshape(m[1:, :], 24)", "whole buffer"),
        ("T.reshape(T.alloc_shared(8, 'int8'), (n, 2))", "constant integer"),
        ("T.view(T.alloc_shared(8, 'int8'), dtype='bool')", "bool"),
        ("T.view(T.alloc_shared(8, 'int8'), strides=(1,))", "has no strides"),
        ("T.view(m, strides=(9, 1))", "reach past the end"),
        ("T.view(m, strides=(-8, 1))", "reach past the start"),
        ("T.reshape(T.view(m, (8, 4), strides=(1, 8)), 32)", "not contiguous"),
        ("s = T.alloc_shared(8, 'int32')\nT.clear(T.view(s, 32, 'int8'))\nT.atomic_add(s[0], 1)", "also updated as"),
        ("T.annotate_safe_value([x])", "takes a dict"),
        ("T.annotate_safe_value({x: t})", "before the launch"),
        ("T.annotate_safe_value({T.alloc_shared(8, 'int8'): 1})", "only a global tensor"),
        ("T.annotate_safe_value({x: 1})\nT.annotate_safe_value({x: 2})", "already has"),
        ("T.annotate_layout({x: 3})", "must be a T.Layout"),
        ("T.annotate_layout({x: T.Layout(9, lambda i: i)})", "the layout is for (9,)"),
        ("T.annotate_layout({x: lambda i: 2 * i})", "more memory than it has"),
        ("T.annotate_layout({x: lambda i: i - 1})", "must start at 0"),
        ("T.annotate_layout({x: lambda i: y[i]})", "by arithmetic"),
        ("T.im2col(m, T.alloc_shared((4, 4), 'float32'), 0, 0, 1, 1, 1, 0)", "(N, H, W, C)"),
        ("T.im2col(T.reshape(m, (1, 2, 2, 8)), T.alloc_shared((4, 4), 'float32'), 0, 0, 3, 1, 1, 0)", "larger than"),
        ("T.im2col(T.reshape(m, (1, 2, 2, 8)), T.alloc_shared((4, 4), 'float32'), 0, 0, 1, 0, 1, 0)", "at least 1"),
    ],
)
def test_refusals(body, words):
    assert_refused(device, body, words)
