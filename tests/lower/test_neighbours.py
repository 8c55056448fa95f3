"""Scalar accesses to neighbouring elements become wide ones, wherever that changes no value."""

import numpy as np
import pytest
from inspection import access_widths
from numpy.testing import assert_array_equal
from support import call, ints, poison, target_at_hand

import pytile
import pytile.language as T


def program(body, n=1024, dtype="float16", parallel=0):
    """`body(x, y, g)`, for each thread or for each of so many points."""
    body = T.macro(body)

    @T.prim_func
    def main(x: T.Tensor((n,), dtype), y: T.Tensor((n,), dtype)):
        with T.Kernel(1, threads=128):
            if parallel:
                for g in T.Parallel(parallel):
                    body(x, y, g)
            else:
                body(x, y, T.get_thread_binding())

    return main


def statements(x, y, g):
    for lane in (0, 1, 2, 3, 7, 6, 5, 4):
        y[8 * g + lane] = x[8 * g + 7 - lane] * lane


def serial_loop(x, y, g):
    for k in range(8):
        if 8 * g + k < len(y):
            y[8 * g + k] = x[8 * g + k] + 1


def loop_over_pairs(x, y, g):
    for k in range(4):
        y[8 * g + 2 * k] = y[8 * g + 2 * k + 1] + x[8 * g + 2 * k]
        y[8 * g + 2 * k + 1] = x[8 * g + 2 * k + 1]


def chosen(x, y, g):
    for lane in (0, 1, 2, 3, 4, 5, 6, 7):
        y[8 * g + lane] = x[8 * g + lane] if (g + lane) % 3 else 0


def interleaved(x, y, g):
    y[2 * g], y[2 * g + 1] = x[2 * g] + x[2 * g + 1], x[2 * g] - x[2 * g + 1]


def by_data(x, y, g):
    y[g] = x[g] if y[g] > 0 else y[g] - 1


def masked(x, y, g):
    if x[g] > -3:
        y[g] = x[g]


def stencil(x, y, g):
    y[g] = x[g - 1] + x[g] + x[g + 1]


def reads_what_it_wrote(x, y, g):
    for lane in (0, 1, 2, 3):
        y[8 * g + lane] = x[8 * g + lane]
        y[8 * g + 4 + lane] = y[8 * g + (lane + 1) % 4]


def reads_past_the_edge(x, y, g):
    for lane in (0, 1, 2, 3):
        y[8 * g + 4 + lane] = y[8 * g + 4 + lane] + 1
        y[8 * g + lane] = y[8 * g + 4 + lane]


def unknown_distance(x, y, g):
    for lane in (0, 1, 2, 3):
        y[8 * g + lane] = y[8 * g + g % 5] + x[8 * g + lane]


class Edged:
    """An array that reads as 0 past its edges, and drops what is written there."""

    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, i):
        return self.values[i] if 0 <= i < len(self) else 0

    def __setitem__(self, i, value):
        if 0 <= i < len(self):
            self.values[i] = value


WIDE = [(statements, 0), (serial_loop, 0), (loop_over_pairs, 0), (chosen, 128), (interleaved, 512), (by_data, 1024)]
OTHERS = [(masked, 1024), (stencil, 1024), (reads_what_it_wrote, 0), (reads_past_the_edge, 0), (unknown_distance, 0)]


@pytest.mark.parametrize("body, parallel", WIDE + OTHERS)
@pytest.mark.parametrize("n", [1024, 1013])
def test_the_values_are_pythons(backend, body, parallel, n):
    x, y = ints(n, dtype="float16"), ints(n, dtype="float16")
    got = call(pytile.compile(program(body, n, parallel=parallel)), x, y)
    for g in range(parallel or 128):
        body(Edged(x), Edged(y), g)
    assert_array_equal(got, y)


@pytest.mark.parametrize("body, parallel", WIDE)
def test_every_access_is_wide(body, parallel):
    kernel = pytile.compile(program(body, parallel=parallel), arch="sm_90a")
    assert access_widths(kernel, "ld.global") == access_widths(kernel, "st.global") == {16}


def test_a_stencil_loads_each_element_once():
    ptx = pytile.compile(program(stencil, 512, "float32", 512), arch="sm_90a").get_ptx()
    assert (ptx.count("ld.global"), ptx.count("ld.global.nc.v4")) == (3, 1)


def test_a_store_under_a_mask_is_wide_where_all_lanes_pass():
    kernel = pytile.compile(program(masked, parallel=1024), arch="sm_90a")
    assert access_widths(kernel, "ld.global") == {16} and access_widths(kernel, "st.global") == {2, 16}


def test_the_switch_keeps_them_apart():
    kernel = pytile.compile(program(statements), arch="sm_90a", pass_configs={"pytile.disable_vectorize": True})
    assert access_widths(kernel, "st.global") == {2}


def added(x, y, g):
    for lane in (0, 1, 2, 3, 4, 5, 6, 7):
        T.atomic_add(y[8 * (g % 64) + lane], T.float32(x[8 * g + lane]) * 2)


@pytest.mark.parametrize(
    "dtype, instruction, count", [("float16", "v4.f16x2", 1), ("bfloat16", "v4.bf16x2", 1), ("float32", "v4.f32", 2)]
)
def test_neighbouring_atomics_of_converted_values(backend, dtype, instruction, count):
    x = ints(1024, dtype=dtype)
    got = call(pytile.compile(program(added, dtype=dtype)), x, np.zeros(1024, dtype))
    assert_array_equal(got[:512], 2 * (x[:512] + x[512:]))
    ptx = pytile.compile(program(added, dtype=dtype), arch="sm_90a").get_ptx()
    assert ptx.count(f"{instruction} [") == ptx.count("red.global") == count and "atom." not in ptx


def half_written(limit):
    @pytile.kernel
    def function(x):
        scratch, y = T.alloc_global((1024,), "float32"), T.empty((1024,), "float32")
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                if x[i] > 0:
                    scratch[i] = x[i]
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                y[i] = scratch[i] if x[i] > limit else -1
        return y

    return function


def test_a_load_ahead_of_its_condition_may_meet_unwritten_elements(backend):
    x = ints(1024)
    assert_array_equal(half_written(0)(x), np.where(x > 0, x, -1))


def test_using_such_an_element_is_still_a_fault(cxx, monkeypatch):
    monkeypatch.setenv("PYTILE_BACKEND", "emulate")
    with pytest.raises(pytile.KernelFault, match="uninitialised read"):
        half_written(-1)(ints(1024))


def test_a_guard_chooses_between_words_and_not_their_halves(backend):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(x: T.Tensor((rows, 64), "bfloat16"), y: T.Tensor((16, 64), "float32")):
        with T.Kernel(1, threads=128):
            T.copy(x[0:16, :], y)

    kernel, x = pytile.compile(main), ints(11, 64, dtype="bfloat16")
    assert_array_equal(call(kernel, x, poison(16, 64)), np.pad(x.astype(np.float32), ((0, 5), (0, 0))))
    if target_at_hand().has_bfloat16:  # for sm_75, NVRTC moves the unpacking into the guard's branch
        assert kernel.get_ptx().count("mov.u16") <= 2  # the zero that widens a bfloat16, in each turn


@pytest.mark.parametrize("columns", [256, 200, 199])
@pytest.mark.parametrize("staged", [False, True])
def test_lanes_that_alternate_between_two_rows_load_both_wide(backend, columns, staged):
    @T.prim_func
    def main(x: T.Tensor((2, columns), "float32"), y: T.Tensor((512,), "float16")):
        with T.Kernel(1, threads=32):
            rows = T.alloc_shared((2, 256), "float32") if staged else x
            if staged:
                T.copy(x[0:2, 0:256], rows)
            for i in T.Parallel(512):
                y[i] = rows[i % 2, i // 2]

    kernel, x = pytile.compile(main), ints(2, columns)
    assert_array_equal(call(kernel, x, poison(512, dtype="float16")), np.pad(x, [(0, 0), (0, 256 - columns)]).T.ravel())
    if columns == 256:
        assert min(access_widths(kernel, "ld.shared" if staged else "ld.global")) >= 8


def test_loads_go_before_the_branches_of_exact_divisions(backend):
    @T.prim_func
    def main(x: T.Tensor((2, 2048), "float16"), y: T.Tensor((2048,), "float32")):
        with T.Kernel(1, threads=64):
            held = T.alloc_fragment((2048,), "float32")
            for i in T.Parallel(2048):
                held[i] = T.float32(x[0, i]) / (T.float32(x[1, i]) + 0.5)
            T.copy(held, y)

    kernel, x = pytile.compile(main, arch="sm_90a"), ints(2, 2048)
    assert_array_equal(call(kernel, x.astype("float16"), poison(2048)), x[0] / (x[1] + 0.5))
    assert kernel.get_ptx().rindex("ld.global") < kernel.get_ptx().index("div.rn")
