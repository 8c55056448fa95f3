"""Indices and sizes are exact, data and casts wrap, and ordinary kernels keep their 32-bit code."""

from functools import partial

import kernels
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pytile
import pytile.language as T
from pytile import backends, lower, ops
from pytile.core import dtypes

COUNT, SIZE, GIVEN = 64, 70_000, 100_003
DATA = (np.arange(COUNT) * 2654435761).astype("int32")


def computed(formulas, dtype="int64", wide=False):
    """Each `formula(i, n, p, d)` of an index, a T.dynamic size, a scalar parameter and an element."""
    n, macros = T.dynamic("n"), [T.macro(formula) for formula in formulas]
    unused = T.Tensor((2**31 if wide else 1,), "int8")

    @T.prim_func
    def main(x: T.Tensor((n,), "int32"), p: T.int32, _: unused, y: T.Tensor((len(macros), COUNT), dtype)):
        with T.Kernel(2, threads=32) as bx:
            for j in T.Parallel(COUNT // 2):
                i = bx * (COUNT // 2) + j
                for row, macro in enumerate(macros):
                    y[row, i] = macro(i, n, p, x[i])

    return pytile.compile(main, out_idx=-1)(np.resize(DATA, SIZE), GIVEN, None)


def product(i, n, p, d):
    return i * n * n // 7


def compared(i, n, p, d):
    return i * 100_000_000 > n * 40_000


def with_a_parameter(i, n, p, d):
    return (i * p * p >> 16) + (i < p * p)


def offset_by_data(i, n, p, d):
    start = d * 4096
    return start + i


def joined(i, n, p, d):
    if i % 2:
        step = 2_000_000_000
    else:
        step = i * 100_000_000
    return step * 3


def shifted(i, n, p, d):
    return (1 << i % 63) + 2 ** (i % 40)


def congruential(i, n, p, d):
    return (i * 1103515245 + 12345) >> 16


def masked_hash(i, n, p, d):
    h = i * 2654435761 * 1103515245 * 69069
    h ^= h >> 16
    return h * 0x45D9F3B & 0xFFFFFFFF


def masked_to_64_bits(i, n, p, d):
    return (i * 6364136223846793005 + 1442695040888963407 & 0xFFFFFFFFFFFFFFFF) >> 33


def made_an_int(i, n, p, d):
    return int(d) * 1_000_000 % 1_000_003


EXACT = [product, compared, with_a_parameter, offset_by_data, joined, shifted, made_an_int]
EXACT += [congruential, masked_hash, masked_to_64_bits]


@pytest.mark.parametrize("wide", [False, True], ids=["usual", "wide"])
def test_arithmetic_on_indices_is_pythons(backend, wide):
    for formula, got in zip(EXACT, computed(EXACT, wide=wide)):
        assert got.tolist() == [formula(i, SIZE, GIVEN, int(DATA[i])) for i in range(COUNT)], formula.__name__


def of_data(i, n, p, d):
    return (d * 1103515245 + 12345) % n


def of_a_cast(i, n, p, d):
    return (T.int32(i) * 1103515245 + 12345) >> 16


def of_a_cast_constant(i, n, p, d):
    return (i * T.int32(1103515245)) >> 16


def of_a_parameter(i, n, p, d):
    return p * p // 3


def of_mixed_bits(i, n, p, d):
    h = (d + i) * 0x45D9F3B
    h = (h ^ h >> 16) * 0x45D9F3B
    return h % 1000


def of_unsigned_data(i, n, p, d):
    return (T.uint32(d) + i * 1103515245) >> 8


def of_a_long_chain(i, n, p, d):
    return (d + i) * 1103515245 * 1103515245 % 1000


WRAPPING = [of_data, of_a_cast, of_a_cast_constant, of_a_parameter, of_mixed_bits, of_a_long_chain]


@pytest.mark.parametrize("wide", [False, True], ids=["usual", "wide"])
def test_hashes_of_data_and_of_casts_wrap(backend, monkeypatch, wide):
    *results, unsigned = computed([*WRAPPING, of_unsigned_data], wide=wide)
    i = np.arange(COUNT, dtype="int32")
    assert_array_equal(unsigned, (DATA + i * 1103515245).view("uint32") >> 8)
    monkeypatch.setattr(dtypes.DType, "cast", lambda value, dtype: dtype.numpy.type(value))
    for formula, got in zip(WRAPPING, results):
        assert_array_equal(got, formula(i, SIZE, np.full(COUNT, GIVEN, "int32"), DATA), formula.__name__)


def test_arithmetic_that_can_pass_64_bits_is_refused(interpret):
    def always(i, n, p, d):
        return i * 2**40 * 2**40 % 1000

    def for_this_size(i, n, p, d):
        return n * n * n * n // (i + 1)

    with pytest.raises(pytile.CompileError, match="can pass 64 bits.*T.uint64") as error:
        computed([always])
    assert error.value.loc.file == __file__
    with pytest.raises(pytile.ArgumentError, match=f"n = {SIZE}, .* can pass 64 bits"):
        computed([for_this_size])


@pytile.kernel
def gather(table, ids, first: T.int32):
    y = T.empty((6, 4), table.dtype)
    with T.Kernel(1, threads=32):
        start = ids[0] * 4096
        T.copy(table[start : start + 4], y[0, :])
        for j in T.Parallel(4):
            y[1, j] = table[start + j]
            y[2, j] = table[first * 4096 + j]
            y[3, j] = table[ids[0] << 12 | j]
            y[4, j] = table[(ids[0] * 8192 + 2 * j) >> 1] if start + j >= 0 else -1
        for k in range(start, start + 4):
            y[5, k % 4] = table[k]
    return y


def test_data_in_an_index_reaches_past_2_to_the_31(interpret):
    table = np.zeros(2**31 + 4096, "int8")  # only one page is touched
    table[2**31 : 2**31 + 4] = 1, 2, 3, 4
    assert gather(table, np.array([2**19], "int32"), 2**19).tolist() == [[1, 2, 3, 4]] * 6


def test_data_in_an_index_does_not_wrap_back_into_a_small_tensor(backend):
    table = np.ones(8192, "int8")
    assert gather(table, np.array([1], "int32"), 1).all()
    assert not gather(table, np.array([2**20], "int32"), 2**20).any()


@pytile.kernel
def gather_by_narrow(table, ids, step: int):
    y = T.empty((9, 4), "int32")
    with T.Kernel(1, threads=32):
        start = ids[0] * step
        if ids[1] > 0:
            chosen = start
        else:
            chosen = ids[1]
        T.copy(table[start : start + 4], y[0, :])
        for j in T.Parallel(4):
            at = start + j
            y[1, j] = table[ids[0] * step + j]
            y[2, j] = table[at] if at >= 99 * step else -1
            y[3, j] = table[ids[0] << step.bit_length() - 1 | j]
            y[4, j] = table[chosen + j]
            y[5, j] = table[(start if j >= 0 else ids[1]) + j]
            y[6, j] = table[max(start, ids[1]) * 2 // 2 + j]
            y[7, j] = table[start + step + j - step]
        for k in range(start, start + 4):
            y[8, k % 4] = table[k]
    return y


@pytest.mark.parametrize("dtype, step", [("int8", 4), ("uint8", 4), ("int16", 1024), ("uint16", 1024)])
def test_short_data_in_an_index_is_exact(backend, dtype, step):
    got = gather_by_narrow(np.arange(128 * step, dtype="int32"), np.array([100, 1], dtype), step)
    assert got.tolist() == [list(range(100 * step, 100 * step + 4))] * 9


def test_uint32_data_in_an_index_does_not_wrap_back_into_a_small_tensor(backend):
    assert gather_by_narrow(np.ones(8192, "int32"), np.array([2**20, 1], "uint32"), 4096).max() == 0


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32"])
def test_narrow_hashes_wrap_in_an_index(backend, dtype):
    @pytile.kernel
    def hashed(table, key):
        y = T.empty((6, COUNT), "int32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(COUNT):
                h = key[i] * 101
                y[0, i], y[1, i], y[2, i] = table[h % 1000], table[h & 1023], table[h >> h.dtype.bits - 4 & 15]
                y[3, i], y[4, i], y[5, i] = table[(h + i) % 999], table[T.uint8(h)], table[T.uint8(i) * 101]
        return y

    key, i = DATA.astype(dtype), np.arange(COUNT)
    h = (key * 101).astype("int64")
    wanted = [h % 1000, h & 1023, h >> 8 * key.itemsize - 4 & 15, (h + i) % 999, h % 256, i * 101 % 256]
    assert_array_equal(hashed(np.arange(1024, dtype="int32"), key), wanted)


def test_a_product_of_scalar_parameters_is_exact_as_a_float_and_in_a_comparison(backend):
    @pytile.kernel
    def mean(m: T.int32, n: T.int32):
        y = T.empty((2,), "float32")
        with T.Kernel(1, threads=1):
            y[0], y[1] = 2.0**40 / (m * n), m * n > 1000
        return y

    assert mean(4, 8).tolist() == [2**35, 0]
    assert mean(2**16, 2**16).tolist() == [256, 1]


def test_pow_with_a_modulus_names_the_cure(interpret):
    def modular(i, n, p, d):
        return pow(i, 20, 1009)

    with pytest.raises(pytile.CompileError, match="no modulus.*in a loop"):
        computed([modular])


def resampler():
    n, m = T.dynamic("n"), T.dynamic("m")

    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((m,), "float32")):
        with T.Kernel(T.ceildiv(m, 4096)) as bx:
            for j in T.Parallel(4096):
                y[bx * 4096 + j] = x[(bx * 4096 + j) * n // m]

    return pytile.compile(main)


def test_the_sizes_of_each_call_decide_whether_32_bits_suffice(backend):
    kernel = resampler()
    assert "i64" not in kernel.get_kernel_source()
    for n in (100, 48_000, 101):
        kernel(np.arange(n, dtype="float32"), y := np.zeros(2 * n, "float32"))
        assert_array_equal(y, np.arange(2 * n) // 2)


@pytest.mark.parametrize(
    "operation, shape, dim",
    [
        (ops.softmax, (2**30,), 0),
        (ops.softmax, (3, 710_000_000), 1),
        (ops.cumsum, (32768, 32768), 0),
        (ops.cumsum, (46000, 46001), 0),
        (partial(ops.cumsum, reverse=True), (25144, 69896), 0),
    ],
)
def test_the_largest_arrays_of_32_bit_size_keep_the_usual_variant(interpret, monkeypatch, operation, shape, dim):
    variants = []
    monkeypatch.setattr(backends, "run", lambda signature, *_: variants.append(signature.wide))
    operation(np.empty(shape, "float16"), dim)  # no page is touched
    assert variants == [False]


def test_loops_and_grids_of_scalar_parameters_are_exact(backend):
    @pytile.kernel
    def count(a: T.int32, b: T.int32):
        y = T.empty((T.ceildiv(a * b, 2**30),), "int64")
        with T.Kernel(T.ceildiv(a * b, 2**30), threads=1) as bx:
            for k in range(bx * 2**30, a * b, 2**33):
                y[bx] = k
        return y

    assert count(2**16, 2**16).tolist() == [0, 2**30, 2**31, 3 * 2**30]


def test_low_bits_and_loaded_offsets_need_no_64_bit_code():
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((n,), "int32"), starts: T.Tensor((9,), "int32"), y: T.Tensor((n,), "int32")):
        with T.Kernel(8, threads=32) as bx:
            for k in range(starts[bx] + T.get_thread_binding(), starts[bx + 1]):
                y[k] = x[k] + ((k * 1103515245 + 12345) >> 16 & 0x7FFF)
            for j in T.Parallel(32):
                y[starts[bx] + j] = j * 1103515245

    lines = pytile.compile(main, arch="sm_80").get_kernel_source().splitlines()
    assert not [line for line in lines if "i64" in line and "y[" in line]


def test_a_long_chain_of_names_is_widened(interpret):
    def chain(i, n, p, d):
        total = i
        for _ in tuple(range(1500)):
            total = total + 2_000_000
        return total

    assert_array_equal(computed([chain])[0], np.arange(COUNT) + 3_000_000_000)


def test_a_program_in_which_nothing_can_overflow_is_left_as_it_is():
    assert lower.widen(program := kernels.add(300).program, False).body is program.body
