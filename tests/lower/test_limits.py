"""A program past a limit is refused early, with the limit named; below the limits, lowering is linear.

Work is counted in function calls, which do not depend on the machine or on its load.
"""

import runpy
import sys

import pytest

import pytile
import pytile.language as T

CALLS_IN_A_SECOND = 4_000_000  # on a modest core


def count_calls(work):
    calls = 0

    def note(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    outer = sys.getprofile()
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(outer)
    return calls


def program(body, threads=128):
    @T.prim_func
    def main(x: T.Tensor((1 << 16, 64), "float16"), y: T.Tensor((1 << 16, 64), "float16")):
        with T.Kernel(1, threads=threads):
            body(x, y)

    return main


def many_statements(x, y):
    for k in tuple(range(10**6)):
        y[k % 64, 0] = x[k % 64, 1] * 2


def a_long_unrolled_loop(x, y):
    for k in T.unroll(10**6):
        y[k, 0] = 0


def many_empty_iterations(x, y):
    for k in tuple(range(10**6)):
        pass


def an_endless_while(x, y):
    while x.ndim == 2:
        y[0, 0] = 0


@T.macro
def deep_branches(x, y, depth=0):
    if x[depth, 0] > 0:
        if x[depth, 1] > 0:
            deep_branches(x, y, depth + 1)


@T.macro
def endless_recursion(x, y):
    endless_recursion(x, y)


def too_much_shared_memory(x, y):
    tile = T.alloc_shared((4096, 64), "float16")
    for k in T.Pipelined(16, num_stages=1000):
        T.copy(x[k * 4096, 0], tile)
        T.copy(tile, y[k * 4096, 0])


def too_many_registers(x, y):
    held = T.alloc_fragment((1 << 16, 64), "float16")
    T.copy(x, held)
    T.copy(held[::-1, :], y)


@pytest.mark.parametrize(
    "body, limit",
    [
        (T.macro(many_statements), "20,?000 statements"),
        (T.macro(a_long_unrolled_loop), "20,?000 statements"),
        (T.macro(many_empty_iterations), "50,?000 unrolled iterations"),
        (T.macro(an_endless_while), "4,?096"),
        (deep_branches, "nest past the limit of 50"),
        (endless_recursion, "limit of 50"),
        (T.macro(too_much_shared_memory), "shared memory .* sm_80 has 166,912"),
        (T.macro(too_many_registers), "registers .* the limit is 32,768"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_program_past_a_limit_is_refused_early(monkeypatch, body, limit):
    monkeypatch.delenv("PYTILE_VERIFY")

    def refuse():
        with pytest.raises(pytile.CompileError, match=limit) as error:
            pytile.compile(program(body), arch="sm_80")
        assert error.value.loc.file == __file__

    assert count_calls(refuse) < CALLS_IN_A_SECOND


def test_too_many_parameters(tmp_path):
    names = [f"s{number}" for number in range(520)]
    (tmp_path / "wide.py").write_text(
        "import pytile.language as T\n"
        "@T.prim_func\n"
        f"def main(y: T.Tensor(520, 'float64'), {', '.join(f'{name}: T.float64' for name in names)}):\n"
        "    with T.Kernel(1, threads=1):\n"
        f"        for k, value in enumerate([{', '.join(names)}]):\n"
        "            y[k] = value\n"
    )
    with pytest.raises(pytile.CompileError, match="521 parameters take 4,168 bytes, and the limit is 4,096"):
        pytile.compile(runpy.run_path(str(tmp_path / "wide.py"))["main"], arch="sm_80")


# Kernels that repeat one kind of statement `count` times.


def scalar_stores(x, y, count):
    for k in tuple(range(count)):
        y[k, T.get_thread_binding()] = x[k, T.get_thread_binding()] + 1


def a_chain_of_bindings(x, y, count):
    index = T.get_thread_binding()
    for k in tuple(range(count)):
        index = (index * 3 + k) % 61
    y[index, 0] = 1


def a_chain_of_variables_in_a_loop(x, y, count):
    chain = [T.alloc_local((1,), "int32") for _ in range(count)]
    for link in chain:
        link[0] = 0
    for step in range(8):
        for link, source in zip(chain, chain[1:]):
            link[0] = source[0]
        chain[-1][0] = T.get_thread_binding()
    y[chain[0][0], 0] = 1


def branches(x, y, count):
    for k in tuple(range(count)):
        if x[k, T.get_thread_binding()] > 0:
            y[k, T.get_thread_binding()] = 1


def one_long_parallel_body(x, y, count):
    for j in T.Parallel(64):
        for k in tuple(range(count)):
            y[k, j] = x[k, j] * 2


def a_tile_for_each_copy(x, y, count):
    for k in tuple(range(count)):
        tile = T.alloc_shared((8, 64), "float16")
        T.copy(x[k * 8, 0], tile)
        T.copy(tile[::-1, :], y[k * 8, 0])


def many_live_tiles(x, y, count):
    tiles = [T.alloc_shared((64,), "float16") for _ in range(count)]
    for k, tile in enumerate(tiles):
        T.copy(x[k, :], tile)
    for k, tile in enumerate(tiles):
        T.copy(tile[::-1], y[k, :])


def reductions_and_scans(x, y, count):
    for k in tuple(range(count)):
        held, sums = T.alloc_fragment((8, 64), "float32"), T.alloc_fragment((64,), "float32")
        T.copy(x[k * 8, 0], held)
        T.reduce_sum(held, sums, dim=0)
        T.cumsum(sums, y[k, :])


def pipelined_gemms(x, y, count):
    tile, sums = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
    T.clear(sums)
    for k in tuple(range(count)):
        for step in T.Pipelined(4, num_stages=2):
            T.copy(x[k * 16, step * 16], tile)
            T.gemm(tile, tile, sums)
    T.copy(sums, y[0, 0])


def one_long_pipeline(x, y, count):
    for step in T.Pipelined(4, num_stages=2):
        for k in tuple(range(count)):
            tile = T.alloc_shared((64,), "float16")
            T.copy(x[step * count + k, :], tile)
            T.copy(tile[::-1], y[step * count + k, :])


@pytest.mark.parametrize(
    "repeat, count",
    [
        (scalar_stores, 30),
        (a_chain_of_bindings, 30),
        (a_chain_of_variables_in_a_loop, 15),
        (branches, 30),
        (one_long_parallel_body, 15),
        (a_tile_for_each_copy, 10),
        (many_live_tiles, 15),
        (reductions_and_scans, 6),
        (pipelined_gemms, 6),
        (one_long_pipeline, 10),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_ten_times_the_statements_take_about_ten_times_the_work(interpret, monkeypatch, repeat, count):
    monkeypatch.delenv("PYTILE_VERIFY")
    monkeypatch.setenv("PYTILE_ARCH", "sm_80")

    def work(count):
        traced = program(lambda x, y: T.macro(repeat)(x, y, count))
        return count_calls(lambda: pytile.compile(traced).get_kernel_source())

    work(2)  # imports, and fills what is cached once
    assert work(10 * count) < 14 * work(count)
