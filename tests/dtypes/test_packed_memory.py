"""4-bit elements, two in each byte: in tensors, shared tiles and registers."""

import numpy as np
import pytest
from support import ints, rng

import pytile
import pytile.language as T
from pytile import ArgumentError, CompileError, KernelFault
from pytile.testing import pack_nibbles, unpack_nibbles

PACKED = ["float4_e2m1fn", "int4", "uint4"]


def octets(*shape):
    return rng().integers(0, 256, shape).astype(np.uint8)


def values(packed, dtype):
    return unpack_nibbles(packed, dtype).astype(np.float32)


def is_atomic(kernel):
    return any(remark.id == "nibbles-atomic" and remark.fallback for remark in kernel.remarks)


def test_the_first_element_is_the_low_half():
    assert pack_nibbles([[1, -1, 7, -8]], "int4").tolist() == [[0xF1, 0x87]]
    assert values(np.uint8([0x91, 0x7F]), "float4_e2m1fn").tolist() == [0.5, -0.5, -6, 6]


@pytest.mark.parametrize("dtype", PACKED)
@pytest.mark.parametrize("threads, columns", [(128, 64), (33, 6)])
def test_tiles_of_every_scope_convert_past_the_edges(backend, dtype, threads, columns):
    @pytile.kernel
    def there_and_back(x):
        m, n = T.dynamic("m, n")
        x: T.Tensor((m, n), dtype)
        wide, again = T.empty((m, n), "float32"), T.empty((m, n), dtype)
        with T.Kernel(T.ceildiv(m, 16), T.ceildiv(n, columns), threads=threads) as (i, j):
            tile, out = T.alloc_shared((16, columns), dtype), T.alloc_shared((16, columns), dtype)
            held, numbers = T.alloc_fragment((16, columns), dtype), T.alloc_fragment((16, columns), "float32")
            T.copy(x[i * 16, j * columns], tile)
            T.copy(tile, held)
            T.copy(held, numbers)
            T.copy(numbers, wide[i * 16, j * columns])
            T.copy(numbers, out)
            T.copy(out, again[i * 16, j * columns])
        return wide, again

    x = octets(19, 37)
    wide, again = there_and_back(x)
    assert (wide == values(x, dtype)).all() and (again.view(np.uint8) == x).all()


def test_neighbours_in_one_thread_are_stored_together(backend):
    @T.prim_func
    def main(x: T.Tensor((8, 256), "float4_e2m1fn"), y: T.Tensor((8, 256), "float4_e2m1fn")):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(8, 256):
                y[i, j] = -x[i, j]

    kernel, x = pytile.compile(main, out_idx=1), octets(8, 128)
    assert (kernel(x) == x ^ 0x88).all()
    assert "pt::load<8>" in kernel.get_kernel_source() and "pt::store<8>" in kernel.get_kernel_source()
    assert not is_atomic(kernel)


@pytest.mark.parametrize("scope", ["global", "shared"])
def test_scattered_stores_keep_their_neighbours(backend, scope):
    @T.prim_func
    def main(x: T.Tensor((202,), "int32"), places: T.Tensor((150,), "int32"), y: T.Tensor((202,), "int4")):
        with T.Kernel(3 if scope == "global" else 1, threads=40) as block:
            if scope == "global":
                for i in T.Parallel(50):
                    y[places[block * 50 + i]] = x[block * 50 + i]
            else:
                tile = T.alloc_shared((202,), "int4")
                T.copy(y, tile)
                for i in T.Parallel(150):
                    tile[places[i]] = x[i]
                T.copy(tile, y)

    x, places, memory = ints(202, dtype="int32", low=-8, high=8), rng().permutation(202)[:150], octets(105)
    expected, before = values(memory[1:-3], "int4"), memory.copy()
    expected[places] = x[:150]
    kernel = pytile.compile(main)
    kernel(x, places.astype(np.int32), memory[1:-3])
    assert (values(memory[1:-3], "int4") == expected).all() and is_atomic(kernel)
    assert memory[0] == before[0] and (memory[-3:] == before[-3:]).all()


def test_threads_update_the_halves_of_a_byte_in_place(backend):
    @T.prim_func
    def main(y: T.Tensor((64,), "uint4")):
        with T.Kernel(1, threads=64):
            y[T.get_thread_binding()] += 3

    y = octets(32)
    expected = (values(y, "uint4") + 3) % 16
    pytile.compile(main)(y)
    assert (values(y, "uint4") == expected).all()


def test_updates_in_place_under_conditions(backend):
    @T.prim_func
    def main(y: T.Tensor((2, 64), "uint4")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                if i > 6 and y[0, i * 5 % 64] > 7:
                    y[0, i * 5 % 64] = 0
                y[1, i * 5 % 64] = y[1, i * 5 % 64] // 2 if i > 6 else 3

    y = octets(2, 32)
    old, is_late = values(y, "uint4"), np.arange(64) * 13 % 64 > 6
    pytile.compile(main)(y)
    assert (values(y, "uint4") == [old[0] * ~(is_late & (old[0] > 7)), np.where(is_late, old[1] // 2, 3)]).all()


@pytest.mark.parametrize("distance", [1, 37])
def test_threads_read_halves_before_others_write_them(backend, distance):
    @T.prim_func
    def main(y: T.Tensor((64,), "uint4")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            y[t] = y[t ^ distance]

    y = octets(32)
    expected = values(y, "uint4")[np.arange(64) ^ distance]
    pytile.compile(main)(y)
    assert (values(y, "uint4") == expected).all()


@pytest.mark.parametrize("start, count", [(1, 9), (2, 7), (3, 16), (4, 16)])
def test_copies_and_fills_may_split_bytes(backend, start, count):
    @T.prim_func
    def main(x: T.Tensor((2, 32), "uint4"), n: T.int32, y: T.Tensor((3, 32), "uint4")):
        with T.Kernel(1, threads=32):
            T.copy(x[0, 0:count], y[0, start : start + count])
            T.fill(y[1, start : start + count], 5)
            for j in T.Parallel(n):
                y[2, j] = x[1, j]

    x, y = octets(2, 16), octets(3, 16)
    source, expected = values(x, "uint4"), values(y, "uint4")
    expected[0, start : start + count], expected[1, start : start + count] = source[0, :count], 5
    expected[2, :count] = source[1, :count]
    pytile.compile(main)(x, count, y)
    assert (values(y, "uint4") == expected).all()


def test_odd_tiles_transposes_reductions_and_scans(backend):
    @pytile.kernel
    def main(x: T.Tensor((6, 8), "int4")):
        turned, sums, running = T.empty((8, 6), "int4"), T.empty((5,), "int32"), T.empty((5, 7), "int32")
        with T.Kernel(1, threads=32):
            tile, total = T.alloc_shared((5, 7), "int4"), T.alloc_fragment((5,), "int32")
            T.copy(x[:5, :7], tile)
            T.transpose(x, turned)
            T.reduce_sum(tile, total, dim=1)
            T.copy(total, sums)
            T.cumsum(tile, running, dim=1)
        return turned, sums, running

    x = octets(6, 4)
    (turned, sums, running), numbers = main(x), values(x, "int4")
    assert (values(turned, "int4") == numbers.T).all()
    assert (sums == numbers[:5, :7].sum(1)).all() and (running == numbers[:5, :7].cumsum(1)).all()


@pytest.mark.parametrize("scope", ["shared", "fragment", "local"])
@pytest.mark.parametrize("word", ["uint8", "int32"])
def test_views_on_the_chip(backend, scope, word):
    count = 64 // T.dtype(word).bits

    @pytile.kernel
    def main(x: T.Tensor((2, 16), "float32"), words: T.Tensor((2, count), word)):
        packed, numbers = T.empty((2, count), word), T.empty((2, 16), "float32")
        with T.Kernel(1, threads=1 if scope == "local" else 32):
            a, b = T.alloc_buffer((2, 16), "float4_e2m1fn", scope=scope), T.alloc_buffer((2, count), word, scope=scope)
            T.copy(x, a)
            T.copy(T.view(a, (2, count), word), packed)
            T.copy(words, b)
            T.copy(T.view(b, (2, 16), "float4_e2m1fn"), numbers)
        return packed, numbers

    raw = octets(2, 8)
    packed, numbers = main(values(raw, "float4_e2m1fn"), raw.view(word))
    assert (packed == raw.view(word)).all() and (numbers == values(raw, "float4_e2m1fn")).all()


def test_views_of_tensors_agree(backend):
    @T.prim_func
    def main(words: T.Tensor((4,), "uint32"), y: T.Tensor((32,), "uint4")):
        with T.Kernel(1, threads=32):
            T.copy(T.view(words, (32,), "uint4"), y)
        with T.Kernel(1, threads=32):
            T.view(y, (16,), "uint8")[3] = 0xAB
        with T.Kernel(1, threads=1):
            y[0] = y[7]

    words = octets(16)
    expected = words.copy()
    expected[3], expected[0] = 0xAB, words[0] & 0xF0 | 0xA
    assert (pytile.compile(main, out_idx=1)(words.view(np.uint32)) == expected).all()


@pytest.mark.parametrize(
    "a, b, c",
    [
        ("int4", "int4", "int32"),
        ("int8", "uint4", "int32"),
        ("float16", "float4_e2m1fn", "float32"),
        ("float4_e2m1fn", "float4_e2m1fn", "float32"),
    ],
)
def test_gemms_in_a_pipeline(backend, a, b, c):
    @T.prim_func
    def main(x: T.Tensor((64, 192), a), y: T.Tensor((32, 192), b), z: T.Tensor((64, 32), c)):
        with T.Kernel(1, threads=128):
            left, right, sums = T.alloc_shared((64, 64), a), T.alloc_shared((32, 64), b), T.alloc_fragment((64, 32), c)
            T.clear(sums)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(x[0, k * 64], left)
                T.copy(y[0, k * 64], right)
                T.gemm(left, right, sums, transpose_B=True)
            T.copy(sums, z)

    x, y = octets(64, 96) if a in PACKED else ints(64, 192, dtype=a), octets(32, 96)
    expected = (values(x, a) if a in PACKED else x.astype(np.float32)) @ values(y, b).T
    assert (pytile.compile(main, out_idx=2)(x, y) == expected).all()


def test_a_shared_tile_takes_half_a_byte_for_each_element():
    @T.prim_func
    def main(x: T.Tensor((512, 512), "int4"), y: T.Tensor((512, 512), "int4")):
        with T.Kernel(1):
            tile = T.alloc_shared((512, 512), "int4")
            T.copy(x, tile)
            T.copy(tile, y)

    assert "(0, 131072)" in pytile.compile(main, arch="sm_80").get_kernel_source()


@pytile.kernel
def widen(x):
    m, n, pitch = T.dynamic("m, n, pitch")
    x: T.StridedTensor((m, n), (pitch, 1), T.float4_e2m1fn)
    y = T.empty((m, n), "float32")
    with T.Kernel(m) as i:
        T.copy(x[i, :], y[i, :])
    return y


def test_sizes_and_strides_count_elements(backend):
    x = octets(8, 21)[::2, 2:13]
    assert (widen(x) == values(x, "float4_e2m1fn")).all()
    assert (widen(x.view(np.int8)) == values(x, "float4_e2m1fn")).all()


def test_torch_has_a_dtype_for_the_pair(backend, torch):
    @pytile.kernel
    def negate(x):
        m, n = T.const("m, n")
        x: T.Tensor((m, n), T.float4_e2m1fn)
        y = T.empty((m, n), T.float4_e2m1fn)
        with T.Kernel(1):
            for i, j in T.Parallel(m, n):
                y[i, j] = -x[i, j]
        return y

    @pytile.kernel
    def swap(x):
        assert x.dtype == T.float4_e2m1fnx2
        y = T.empty(x.shape, x.dtype)
        with T.Kernel(1):
            for i, j in T.Parallel(*x.shape):
                y[i, j] = T.Shuffle([x[i, j]], [1, 0])
        return y

    raw = torch.from_numpy(octets(3, 5))
    pairs = raw.view(torch.float4_e2m1fn_x2)
    assert negate(pairs).dtype == swap(pairs).dtype == pairs.dtype
    assert torch.equal(negate(pairs).view(torch.uint8), raw ^ 0x88)
    assert torch.equal(swap(pairs).view(torch.uint8), raw << 4 | raw >> 4)


@pytest.mark.parametrize("dtype", ["float6_e3m2fn", "float8_e8m0fnu"])
def test_bytes_stand_for_a_format_that_a_library_lacks(backend, torch, dtype):
    @pytile.kernel
    def doubled(x):
        n = T.const("n")
        x: T.Tensor((n,), dtype)
        y = T.empty((n,), dtype)
        with T.Kernel(1):
            for i in T.Parallel(n):
                y[i] = x[i] * 2
        return y

    x = np.float32([0.5, 1, 4]).astype(dtype)
    got = doubled(torch.from_numpy(x.view(np.uint8))).view(torch.uint8).numpy()
    assert got.view(dtype).tolist() == [1, 2, 8]


@pytest.mark.parametrize(
    "x, message",
    [(np.zeros((2, 4), "float4_e2m1fn"), "pack_nibbles"), (np.zeros((2, 4), np.float32), "pass uint8 or int8")],
)
def test_arrays_that_are_not_bytes_are_refused(interpret, x, message):
    with pytest.raises(ArgumentError, match=message):
        widen(x)


@pytest.mark.parametrize(
    "shape, strides, message",
    [
        ((4, 3), None, "last extent must be even"),
        ((), None, "needs an axis"),
        ((2, 4), (5, 1), "strides must be even"),
        ((2, 4), (2, 4), "last stride"),
    ],
)
def test_rows_are_whole_bytes(shape, strides, message):
    with pytest.raises(CompileError, match=message):

        @T.prim_func
        def main(x: T.Buffer(shape, "int4", strides=strides)):
            pass


def test_the_interpreter_follows_each_half(interpret):
    @pytile.kernel
    def main(places: T.Tensor((4,), "int32"), read: T.int32):
        y, z = T.empty((8,), "uint4"), T.empty((1,), "int32")
        with T.Kernel(1):
            for i in T.Parallel(4):
                y[places[i]] = i
        with T.Kernel(1):
            z[0] = y[read]
        return z

    assert main(np.int32([0, 1, 2, 5]), 5) == 3
    with pytest.raises(KernelFault, match="uninitialised"):
        main(np.int32([0, 1, 2, 5]), 4)
    with pytest.raises(KernelFault, match="data race"):
        main(np.int32([0, 1, 5, 5]), 0)


@pytest.mark.parametrize("is_fixed", [True, False])
def test_tensors_made_from_a_table_of_addresses(backend, is_fixed):
    @T.prim_func
    def main(x: T.Tensor((2, 4, 32), "int4"), widths: T.Tensor((1,), "int32"), y: T.Tensor((2, 4, 32), "int4")):
        with T.Kernel(2, threads=32) as b:
            shape = 4, 32 if is_fixed else widths[0]
            source = T.make_tensor(T.int64(T.address_of(x[1 - b, 0, 0])), shape, "int4")
            target = T.make_tensor(T.int64(T.address_of(y[b, 0, 0])), shape, "int4")
            tile = T.alloc_shared((4, 32), "int4")
            T.copy(source[0, 0], tile)
            for i, j in T.Parallel(4, 32):
                target[i, j] = tile[i, 31 - j]

    x, y = octets(2, 4, 16), octets(2, 4, 16)
    pytile.compile(main)(x, np.int32([32]), y)
    assert (values(y, "int4") == values(x, "int4")[::-1, :, ::-1]).all()


def test_a_fusion_rounds_through_4_bits_but_cannot_return_them(interpret):
    x = np.float32([0.7, 5.5])
    assert pytile.fuse(lambda a: T.float32(T.float4_e2m1fn(a)))(x).tolist() == [0.5, 6]
    with pytest.raises(CompileError, match="cannot return int4"):
        pytile.fuse(lambda a: T.int4(a))(x)
