"""Layouts that a program pins on loops, fragments and shared tiles are the ones that it gets."""

import numpy as np
import pytest
from inspection import fallback_ids, remarks
from support import call, ints, poison, target_at_hand

import pytile
import pytile.language as T

# For each: the shape, the block's threads, and an element's thread.
MAPS = {
    "vectors": ((16, 32), 64, lambda i, j: (i * 32 + j) // 4 % 64),
    "columns": ((8, 64), 64, lambda i, j: j),
    "a few threads": ((8, 6), 96, lambda i, j: i),
    "every other thread": ((32, 4), 64, lambda i, j: 2 * i),
    "rows shorter than a warp": ((4, 24), 128, lambda i, j: i * 32 + j),
    "across rows": ((6, 20), 40, lambda i, j: (i * 20 + j) % 40),
    "down columns": ((10, 6), 15, lambda i, j: (j * 10 + i) // 2 % 15),
    "backwards": ((4, 32), 32, lambda i, j: 31 - j),
    "swizzled": ((8, 32), 32, lambda i, j: j ^ i * 4),
    "one thread": ((3, 5), 33, lambda i, j: 0),
}
each_map = pytest.mark.parametrize(("shape", "threads", "owner"), MAPS.values(), ids=MAPS)


@pytest.fixture
def compiled(backend):
    """Each back end that runs C."""
    if backend == "interpret":
        pytest.skip("the interpreter calls no device function")


def owners(shape, owner):
    return np.broadcast_to(owner(*np.indices(shape)), shape)


@each_map
def test_a_loop_runs_each_point_on_its_thread(backend, shape, threads, owner):
    layout = T.Fragment(shape, forward_thread_fn=owner)

    @pytile.kernel
    def who(y):
        with T.Kernel(1, threads=threads):
            for i, j in T.Parallel(*shape, loop_layout=layout):
                y[i, j] = T.get_thread_binding()

    np.testing.assert_array_equal(call(who, poison(*shape, dtype="int32")), owners(shape, owner))


@each_map
def test_a_loop_follows_the_fragment_that_it_walks(backend, shape, threads, owner):
    @pytile.kernel
    def shares(x, y):
        with T.Kernel(1, threads=threads):
            first, second = T.alloc_fragment(shape, "float32"), T.alloc_fragment(shape, "float32")
            T.annotate_layout({first: T.Fragment(shape, forward_thread_fn=owner)})
            total = T.alloc_var("float32")
            T.copy(x, first)
            T.copy(first, second)
            for i, j in T.Parallel(*shape):
                total += second[i, j]
            y[T.get_thread_binding()] = total

    x = ints(*shape)
    expected = np.bincount(owners(shape, owner).ravel(), x.ravel(), threads)
    np.testing.assert_array_equal(call(shares, x, poison(threads)), expected)


def test_a_thread_takes_its_points_in_the_order_of_their_slots(backend):
    layout = T.Fragment((4, 64), lambda i, j: (j // 2, j % 2 * 4 + i))

    @pytile.kernel
    def turns(y):
        with T.Kernel(1, threads=32):
            count = T.alloc_var("int32")
            for i, j in T.Parallel(4, 64, loop_layout=layout):
                y[i, j] = count
                count += 1

    i, j = np.indices((4, 64))
    np.testing.assert_array_equal(call(turns, poison(4, 64, dtype="int32")), j % 2 * 4 + i)


def test_points_on_one_thread_may_meet(backend):
    @pytile.kernel
    def horner(x, y):
        with T.Kernel(1, threads=64):
            terms, value = T.alloc_fragment((64, 4), "float32"), T.alloc_fragment((64,), "float32")
            T.annotate_layout({value: T.Fragment((64,), lambda i: (i, 0))})
            T.copy(x, terms)
            T.clear(value)
            for i, j in T.Parallel(64, 4):
                value[i] = value[i] * 2 - terms[i, j]
            T.copy(value, y)

    x = ints(64, 4)
    np.testing.assert_array_equal(call(horner, x, poison(64)), -x @ [8, 4, 2, 1])


def test_points_on_two_threads_may_not_meet(interpret):
    @pytile.kernel
    def racy(y):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64, loop_layout=T.Fragment((64,), forward_thread_fn=lambda i: i % 32)):
                y[i // 2] += 1

    with pytest.raises(pytile.KernelFault, match="data race: thread"):
        racy(ints(32))


def test_each_replica_runs_a_point_and_the_first_writes_memory(backend):
    layout = T.Fragment((16, 2), lambda i, j, rep: (i * 4 + rep, j), replicate=4)

    @pytile.kernel
    def replicated(x, who, y):
        with T.Kernel(1, threads=64):
            tx, total = T.get_thread_binding(), T.alloc_var("float32")
            for i, j in T.Parallel(16, 2, loop_layout=layout):
                total += x[i, j]
                T.atomic_add(who[i, j], tx)
            y[tx] = total

    x, who, y = ints(16, 2), np.zeros((16, 2), "int32"), poison(64)
    replicated(x, who, y)
    np.testing.assert_array_equal(y, x.sum(1).repeat(4))
    np.testing.assert_array_equal(who, np.indices((16, 2))[0] * 4)


def test_replicas_that_add_their_own_values_keep_them(backend):
    @pytile.kernel
    def partial(x, y):
        with T.Kernel(1, threads=64):
            tx, sums = T.get_thread_binding(), T.alloc_fragment((16,), "float32")
            T.annotate_layout({sums: T.Fragment((16,), lambda i, rep: (i * 4 + rep, 0), replicate=4)})
            T.fill(sums, 1)
            for i in T.Parallel(16):
                sums[i] += x[i, tx % 4]
            y[tx] = sums[tx // 4]

    x = ints(16, 4)
    np.testing.assert_array_equal(call(partial, x, poison(64)), x.ravel() + 1)


def test_per_thread_code_sees_its_own_registers(backend):
    @pytile.kernel
    def own(x, sums, y):
        with T.Kernel(1, threads=64):
            tx, tile, rows = (
                T.get_thread_binding(),
                T.alloc_fragment((8, 32), "float32"),
                T.alloc_fragment(8, "float32"),
            )
            T.annotate_layout({tile: T.Fragment((8, 32), lambda i, j: (i * 8 + j // 4, j % 4))})
            T.copy(x, tile)
            for k in T.unroll(4):
                tile[tx // 8, tx % 8 * 4 + k] += tx
            T.reduce_sum(tile, rows)
            T.copy(rows, sums)
            y[tx] = tile[0, 1]

    x, sums, y = ints(8, 32), poison(8), poison(64)
    own(x, sums, y)
    added = x.reshape(64, 4) + np.arange(64)[:, None]
    np.testing.assert_array_equal(sums, added.reshape(8, 32).sum(1))
    np.testing.assert_array_equal(y, added[:, 1])
    assert not fallback_ids(own.compile(x, sums, y))


def test_a_device_function_may_point_into_a_pinned_fragment(compiled):
    source = "__device__ void swap(float* p) { float first = p[0]; p[0] = p[3]; p[3] = first; }"

    @pytile.kernel
    def swapped(x, y):
        with T.Kernel(1, threads=32, prelude=source):
            tile = T.alloc_fragment((4, 32), "float32")
            T.annotate_layout({tile: T.Fragment((4, 32), lambda i, j: (j, i))})
            T.copy(x, tile)
            T.call_extern("void", "swap", T.access_ptr(tile, "rw"))
            T.copy(tile, y)

    x = ints(4, 32)
    np.testing.assert_array_equal(call(swapped, x, poison(4, 32)), x[[3, 1, 2, 0]])


@pytest.mark.parametrize(("dtype", "shape"), [("float32", (64, 4)), ("int16", (16, 32)), ("int64", (128,))])
def test_a_pin_holds_for_views(backend, dtype, shape):
    @pytile.kernel
    def viewed(x, y):
        with T.Kernel(1, threads=64):
            tile = T.alloc_fragment((8, 32), "float32")
            T.annotate_layout({tile: T.Fragment((8, 32), forward_thread_fn=lambda i, j: j // 4 * 8 + i)})
            other = T.view(tile, shape, dtype)
            T.copy(x, other)
            for i, j in T.Parallel(8, 32):
                y[i, j] = tile[i, j] + T.get_thread_binding()

    x, (i, j) = ints(8, 32), np.indices((8, 32))
    np.testing.assert_array_equal(call(viewed, x.view(dtype).reshape(shape), poison(8, 32)), x + j // 4 * 8 + i)


def test_tensor_cores_keep_their_layout_and_the_loop_its_own(backend):
    @pytile.kernel
    def matmul(a, y):
        with T.Kernel(1, threads=32):
            tile, sums = T.alloc_shared((32, 16), "float16"), T.alloc_fragment((32, 32), "float32")
            T.annotate_layout({sums: T.Fragment((32, 32), lambda i, j: (i, j))})
            T.copy(a, tile)
            T.gemm(tile, tile, sums, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(32, 32):
                y[i, j] = sums[i, j] + T.get_thread_binding()

    a, y = ints(32, 16, dtype="float16"), poison(32, 32)
    np.testing.assert_array_equal(call(matmul, a, y), a @ a.T + np.arange(32)[:, None])
    assert "tensor cores" in remarks(matmul.compile(a, y), "layout-declined")


def test_a_roles_threads_count_from_its_first(hopper):
    @pytile.kernel
    def who(y):
        with T.Kernel(1, threads=256):
            with T.ws(1):
                for i in T.Parallel(256, loop_layout=T.Fragment((256,), lambda i: (i // 2, i % 2))):
                    y[i] = T.get_thread_binding()

    np.testing.assert_array_equal(call(who, poison(256, dtype="int32")), 128 + np.arange(256) // 2)


def test_a_copy_takes_a_layout(backend):
    @pytile.kernel
    def through(x, y):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((4, 128), "float32")
            T.copy(x, tile, loop_layout=T.Fragment((4, 128), lambda i, j: (i * 16 + j // 4 % 16, j // 64 * 4 + j % 4)))
            T.copy(tile, y)

    x = ints(4, 128)
    np.testing.assert_array_equal(call(through, x, poison(4, 128)), x)
    kernel = through.compile(x, x.copy())
    assert "16 on axis 1 by 4, 4 on axis 0 by 1" in remarks(kernel, "loop-layout")
    assert ("cp_async<4>" if target_at_hand().has_cp_async else "store<4>(tile") in kernel.get_kernel_source()


# ---------------------------------------------------------------------------------- shared tiles

PLACES = {
    "row-major": lambda i, j: (i, j),
    "the hardware's swizzle": lambda i, j: (j // 32, i, (j % 32 // 4 ^ i % 8) * 4 + j % 4),
    "padded": lambda i, j: i * 65 + j,
    "transposed": lambda i, j: (j, i),
    "skewed": lambda i, j: (i, (i + j) % 64),
}
PEEK = "__device__ float peek(const float* p, int at) { return p[at]; }"


@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_device_function_finds_a_tile_as_it_is_laid_out(compiled, place, view):
    layout = T.Layout((64, 64), place)

    @pytile.kernel
    def peeking(x, at, pointed, y):
        with T.Kernel(1, threads=96, prelude=PEEK):
            tile = T.alloc_shared((64, 64), "float32")
            T.annotate_layout({tile: layout})
            T.copy(x, T.view(tile, x.shape, x.dtype) if view else tile)
            for i, j in T.Parallel(64, 64):
                y[i, j] = T.call_extern("float32", "peek", T.access_ptr(tile, "r"), at[i, j])
                pointed[i, j] = T.call_extern("float32", "peek", T.access_ptr(tile[i, j], "r"), 0)

    x, pointed, y = np.arange(4096, dtype="float32").reshape(64, 64), poison(64, 64), poison(64, 64)
    at = np.ravel_multi_index(np.broadcast_arrays(*layout(*np.indices((64, 64)))), layout.get_output_shape())
    peeking(x.view("int16").reshape(-1) if view else x, at.astype("int32"), pointed, y)
    np.testing.assert_array_equal(y, x)
    np.testing.assert_array_equal(pointed, x)


@pytest.mark.parametrize("pointer", [False, True])
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_gemm_takes_a_tile_in_any_layout(compiled, place, pointer):
    @pytile.kernel
    def matmul(a, y):
        with T.Kernel(1, prelude=PEEK):
            tile, sums = T.alloc_shared((64, 64), "tfloat32"), T.alloc_fragment((64, 64), "float32")
            T.annotate_layout({tile: place})
            T.clear(sums)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(a[k], tile)
                T.gemm(tile, tile, sums, transpose_B=True)
                if pointer:
                    T.call_extern("void", "peek", T.access_ptr(tile, "r"), 0)
            T.copy(sums, y)

    a = ints(2, 64, 64)
    np.testing.assert_array_equal(call(matmul, a, poison(64, 64)), a[0] @ a[0].T + a[1] @ a[1].T)


def test_tma_fills_a_swizzled_tile_that_is_pointed_into():
    @T.prim_func
    def main(x: T.Tensor((64, 64), "float32"), y: T.Tensor((1,), "float32")):
        with T.Kernel(1, prelude=PEEK):
            tile = T.alloc_shared((64, 64), "float32")
            T.annotate_layout({tile: PLACES["the hardware's swizzle"]})
            T.copy(x, tile, prefer_instruction="tma")
            y[0] = T.call_extern("float32", "peek", T.access_ptr(tile, "r"), 0)

    kernel = pytile.compile(main, arch="sm_90a")
    assert "`tile`" in remarks(kernel, "tma") and "128-byte swizzle" in remarks(kernel, "shared-layout")


# ---------------------------------------------------------------------------------- building layouts


def test_layouts_are_built_of_others():
    atom = T.Layout((2, 4), lambda i, j: (j, i))
    assert atom.repeat(0, 3).map_forward_index([5, 1]) == [2, 1, 1]
    assert atom.expand([7]).get_output_shape() == [7, 4, 2]
    assert atom.reshape((8,))(6) == (2, 1) and atom.reshape((16,), 2)(13) == (2, 3)
    assert list(atom.inverse()(3, 1)) == [1, 3] and atom.inverse().inverse().is_equal(atom)


def test_fragments_are_built_of_others():
    atom = T.Fragment((8, 8), lambda i, j: (4 * i + j // 2, j % 2))
    warp = atom.repeat((2, 2), lower_dim_first=False)
    block = warp.repeat((2, 1), repeat_on_thread=True).replicate(2)
    assert (block.get_input_shape(), block.get_output_shape(), block.get_thread_size()) == ([32, 16], [8], 128)
    assert (block.map_forward_thread([25, 11]), block.map_forward_index([25, 11])) == ([37], [7])
    assert list(warp.inverse()(7, 5)) == [9, 11, 0]
    assert warp.reshape((256,)).map_forward_thread([9 * 16 + 11]) == [5]
    twice = T.Fragment((4,), lambda i, rep: (i + rep // 2 * 4, 0), replicate=4)
    assert twice.condense_rep_var().is_equal(T.Fragment((4,), lambda i: (i, 0)).replicate(2))


def by_rows():
    return T.Fragment((8, 8), lambda i, j: (i, j))


def on_a_loop(layout, *extents):
    for at in T.Parallel(*extents, loop_layout=layout):  # noqa: B007
        T.print(T.get_thread_binding())


MISTAKES = {
    "uses 64 threads, and the block has 32": lambda loop: loop(T.Fragment((64,), lambda i: (i, 0)), 64),
    r"is for \[8, 8\], and this loop.* \[8, 9\]": lambda loop: loop(by_rows(), 8, 9),
    "no formula": lambda loop: loop(T.Fragment((64,), forward_thread_fn=lambda i: i * i % 31), 64),
    "must be a T.Fragment": lambda loop: loop(T.Layout((8,), lambda i: i), 8),
    "a thread and a slot": lambda loop: T.Fragment((8,), lambda i: i),
    "negative": lambda loop: T.Fragment((8,), lambda i: (i - 1, 0)),
    "arithmetic on its arguments": lambda loop: T.Fragment((8,), lambda i: (T.get_thread_binding(), i)),
    r"but `\w+` is \(8, 4\)": lambda loop: T.annotate_layout({T.alloc_fragment((8, 4), "int32"): by_rows()}),
    "must be a T.Layout": lambda loop: T.annotate_layout({T.alloc_shared((8, 8), "int32"): by_rows()}),
    "has an inverse": lambda loop: T.Layout((4,), lambda i: 2 * i).inverse(),
}


@pytest.mark.parametrize("said", MISTAKES)
def test_mistakes(said):
    with pytest.raises(pytile.CompileError, match=said) as caught:

        @T.prim_func
        def main():
            with T.Kernel(1, threads=32):
                MISTAKES[said](T.macro(on_a_loop))

        pytile.compile(main, arch="sm_80").get_kernel_source()
    assert caught.value.loc.file == __file__
