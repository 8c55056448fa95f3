"""Faulty kernels, written in the language, are reported at their Python lines; so is any missing barrier."""

import numpy as np
import pytest
import support
from emulation import needs_compiler
from inspection import AS_ASKED

import pytile
import pytile.language as T
from pytile.cpu import emulator

pytestmark = needs_compiler

NO_BARRIERS = {"tl.disable_thread_storage_sync": True}


@pytest.fixture(autouse=True)
def _emulate(monkeypatch):
    monkeypatch.setenv("PYTILE_BACKEND", "emulate")


def fault(message, kernel, *args):
    """Run a kernel that must fault, on a line marked `# here`."""
    with pytest.raises(pytile.KernelFault, match=message) as caught:
        kernel(*args)
    assert caught.value.loc.file == __file__ and caught.value.loc.text.endswith("# here"), caught.value
    return str(caught.value)


def edit_source(monkeypatch, edit, load=emulator.load):
    """Plant a fault that the compiler would never make."""
    monkeypatch.setattr(emulator, "load", lambda source, *rest: load(edit(source), *rest))


def zeros(count=128):
    return np.zeros(count, np.int32)


def test_a_race_between_blocks_names_both_lines():
    @pytile.kernel
    def kernel(y):
        with T.Kernel(2, threads=1) as block:
            if block == 0:
                y[3] = 1
            else:
                y[4] = y[3]  # here

    report = fault(r"data race: .*block 1 reads byte 12 of global tensor 'y'.*block 0 wrote", kernel, zeros())
    assert "y[3] = 1" in report


def test_a_race_in_shared_memory_names_the_tile():
    @pytile.kernel
    def kernel(y):
        with T.Kernel(1, threads=64):
            winner = T.alloc_shared((2,), T.int32)
            winner[1] = T.get_thread_binding()  # here
            y[0] = winner[1]

    fault("data race.*byte 4 of shared tile 'winner'", kernel, zeros())


@pytest.mark.parametrize("order", ["relaxed", "acquire"])
def test_a_flag_orders_blocks_only_if_it_is_acquired(order):
    @pytile.kernel
    def kernel(flag, y):
        with T.Kernel(2, threads=1) as block:
            if block == 0:
                y[0] = 7
                T.atomic_store(flag[0], 1, memory_order="release")
            else:
                while T.atomic_load(flag[0], memory_order=order) == 0:
                    pass
                y[1] = y[0]  # here

    if order == "relaxed":
        fault("data race", kernel, zeros(), zeros())
    else:
        assert support.call(kernel, zeros(), zeros(2)).tolist() == [7, 7]


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_an_uninitialised_tile(allocate):
    @pytile.kernel
    def kernel(y):
        with T.Kernel(1, threads=32):
            tile = allocate((128,), T.int32)
            T.fill(tile[:100], 1)
            T.copy(tile, y)  # here

    fault("uninitialised read", kernel, zeros())


def test_an_output_that_is_added_to_before_it_is_cleared():
    @pytile.kernel
    def kernel(x):
        total = T.empty((1,), T.int32)
        with T.Kernel(1, threads=128):
            T.atomic_add(total[0], x[T.get_thread_binding()])  # here
        return total

    fault("uninitialised read.*'total'", kernel, zeros())


@pytest.mark.parametrize("where", ["interpret", "emulate"])
@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_local])
def test_an_index_past_a_tile(monkeypatch, where, allocate):
    @pytile.kernel
    def kernel(x, y):
        with T.Kernel(1, threads=1):
            tile = allocate((8,), T.int32)
            for i in range(8):
                tile[i] = i
            y[0] = tile[x[0]]  # here

    monkeypatch.setenv("PYTILE_BACKEND", where)
    assert support.call(kernel, zeros() + 7, zeros())[0] == 7
    fault("out.of.range", kernel, zeros() + 8, zeros())


@pytest.mark.parametrize("where", ["interpret", "emulate"])
def test_a_failed_assertion(monkeypatch, where):
    @pytile.kernel
    def kernel(x):
        with T.Kernel(4, threads=32) as block:
            T.device_assert(x[block] == 0, "x must be clear")  # here

    monkeypatch.setenv("PYTILE_BACKEND", where)
    kernel(zeros())
    fault("x must be clear.*block 2", kernel, np.int32([0, 0, 1, 0]))


def test_a_wait_for_a_later_block():
    @pytile.kernel
    def kernel(flags):
        with T.Kernel(2, threads=1) as block:
            while T.atomic_load(flags[block + 1], memory_order="acquire") == 0:  # here
                pass
            T.atomic_store(flags[block], 1, memory_order="release")

    fault("deadlock.*block 0 spins on byte 4 of global tensor 'flags'", kernel, np.int32([0, 0, 1]))


def test_a_shuffle_that_some_lanes_skip():
    @pytile.kernel
    def kernel(y):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            if lane < 16:
                y[lane] = T.shfl_xor(lane, 1)  # here
            T.sync_threads()

    fault("divergent warp operation", kernel, zeros())


def test_a_divergent_barrier(monkeypatch):
    @pytile.kernel
    def kernel(y):
        with T.Kernel(1, threads=64):
            y[T.get_thread_binding()] = 1
            T.sync_threads()  # here

    edit_source(monkeypatch, lambda source: source.replace("pt::sync();", "if (pt::thread_index() < 9) pt::sync();"))
    fault("divergent barrier.*9 of 64", kernel, zeros())


def test_a_misaligned_vector(monkeypatch):
    @pytile.kernel
    def kernel(x, y):
        with T.Kernel(1, threads=32):
            T.copy(x[:128], y[:128])  # here

    edit_source(monkeypatch, lambda source: source.replace(", x + ", ", x + 1 + "))
    fault("misaligned access", kernel, zeros(132), zeros(132))


# Correct kernels that need every barrier they get. Each maps a 64 x 64 tensor to another.
Square = T.Tensor((64, 64), T.float16)


def transpose():
    @T.prim_func
    def main(x: Square, y: Square):
        with T.Kernel(2, threads=96) as row:
            tile = T.alloc_shared((32, 32), T.float16)
            for column in range(2):
                T.copy(x[row * 32, column * 32], tile)
                for i, j in T.Parallel(32, 32):
                    y[column * 32 + i, row * 32 + j] = tile[j, i]

    return main, lambda x: x.T


def column_scan():
    @T.prim_func
    def main(x: Square, y: Square):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), T.float16)
            T.copy(x, tile)
            T.cumsum(tile, dim=0)
            T.copy(tile, y)

    return main, lambda x: x.cumsum(0)


def column_maximum():
    @T.prim_func
    def main(x: Square, y: Square):
        with T.Kernel(1, threads=128):
            tile, peak = T.alloc_fragment((64, 64), T.float16), T.alloc_fragment((64,), T.float16)
            T.copy(x, tile)
            T.reduce_max(tile, peak, dim=0)
            for i, j in T.Parallel(64, 64):
                y[i, j] = tile[i, j] - peak[j]

    return main, lambda x: x - x.max(0)


def square(stages):
    @T.prim_func
    def main(x: Square, y: Square):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 16), T.float16), T.alloc_shared((16, 64), T.float16)
            total = T.alloc_fragment((64, 64), T.float32)
            T.clear(total)
            for k in T.Pipelined(8, num_stages=stages):
                T.copy(x[0, k % 4 * 16], a)
                T.copy(x[k % 4 * 16, 0], b)
                T.gemm(a, b, total)
            T.copy(total, y)

    return main, lambda x: 2 * x @ x


CORRECT = {
    "transpose": transpose,
    "column scan": column_scan,
    "column maximum": column_maximum,
    "GEMM": lambda: square(0),
    "pipelined GEMM": lambda: square(3),
}


def run(name, **options):
    program, reference = CORRECT[name]()
    kernel, x = pytile.compile(program, **options), support.ints(64, 64, dtype="float16")
    np.testing.assert_array_equal(support.call(kernel, x, np.zeros_like(x)), reference(x))
    return kernel


# The barriers of a pipelined loop and of a reduction's scratch are the compiler's own, and stay.
@pytest.mark.parametrize("name", [name for name in CORRECT if name not in ("pipelined GEMM", "column maximum")])
def test_switching_barriers_off_is_caught(name):
    with pytest.raises(pytile.KernelFault, match="data race") as caught:
        run(name, pass_configs=NO_BARRIERS | AS_ASKED)
    assert caught.value.loc.file == __file__


@pytest.mark.parametrize("name", CORRECT)
def test_deleting_any_one_barrier_is_caught(name, monkeypatch):
    count = run(name).get_kernel_source().count("pt::sync();")
    assert count
    for victim in range(1, count + 1):

        def without_it(source, victim=victim):
            pieces = source.split("pt::sync();")
            return "pt::sync();".join(pieces[:victim]) + "pt::sync();".join(pieces[victim:])

        edit_source(monkeypatch, without_it)
        with pytest.raises(pytile.KernelFault, match="data race"):
            run(name)


def test_both_back_ends_print_the_same(monkeypatch, capsys):
    @pytile.kernel
    def kernel(x):
        with T.Kernel(2, threads=1) as block:
            T.print(x[block], msg="50% é")
            T.print(x[block] > 1)
            T.print(block - 1)

    printed = []
    for where in ("interpret", "emulate"):
        monkeypatch.setenv("PYTILE_BACKEND", where)
        kernel(np.float32([1 / 3, 1e20]))
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] and all(text in printed[0] for text in ("50% é", "0.333333", "1e+20", "True", "-1"))
