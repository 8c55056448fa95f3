"""A row of `IDENTITIES` is all that a reduction or a scan needs from the compiler."""

import numpy as np
import pytest
from support import ints, poison, run
from tracing import assert_refused, device

import pytile.language as T
from pytile.core.operators import IDENTITIES, OPERATORS
from pytile.language._reductions import _reduce, _scan


@pytest.mark.parametrize("dtype", [T.int32, T.float32])
def test_every_row_reduces_and_scans(backend, dtype):
    rows = [op for op in IDENTITIES if OPERATORS[op].accepts(dtype)]

    @T.prim_func
    def main(x: T.Tensor((3, 37), dtype), y: T.Tensor((len(rows), 3, 38), dtype)):
        with T.Kernel(1, threads=33):
            tile = T.alloc_shared((3, 37), dtype)
            T.copy(x, tile)
            for at, op in enumerate(rows):
                _scan(op, op, tile, y[at, :, :37], 1, False, False, None)
                _reduce(op, op, tile, y[at, :, 37], 1, True, False, None)

    x = np.array([-2, -1, 1, 4], dtype.numpy)[ints(3, 37, dtype="int32", low=0, high=4)]
    for op, got in zip(rows, run(main, x, poison(len(rows), 3, 38, dtype=dtype))):
        scanned = OPERATORS[op].numpy.accumulate(x, 1, x.dtype)
        assert np.array_equal(got, np.concatenate([scanned, scanned[:, -1:]], 1)), op


def test_a_scan_refuses_a_dtype_that_its_operator_lacks():
    body = "scan('T.cumxor', 'bitxor', m, None, 0, False, False, None)"
    assert_refused(lambda body: device(body, scan=_scan), body, "T.cumxor cannot combine float32")


@pytest.mark.parametrize("dtype", ["int32", "float16"])
@pytest.mark.parametrize("threads, dim, reverse", [(33, 1, False), (128, 0, True)])
def test_running_products_and_minima(backend, dtype, threads, dim, reverse):
    @T.prim_func
    def main(x: T.Tensor((9, 75), dtype), y: T.Tensor((2, 9, 75), dtype)):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_shared((9, 75), dtype)
            T.copy(x, tile)
            T.cummin(tile, y[1, :, :], dim, reverse)
            T.cumprod(tile, dim=dim, reverse=reverse)
            T.copy(tile, y[0, :, :])

    x = (2.0 ** ints(9, 75, low=-1, high=2) if dtype == "float16" else ints(9, 75) * 2 + 1).astype(dtype)
    wide, flip = x.astype("float64" if dtype == "float16" else dtype), (dim,) if reverse else ()
    with np.errstate(over="ignore"):
        scans = [ufunc.accumulate(np.flip(wide, flip), dim, wide.dtype) for ufunc in (np.multiply, np.minimum)]
        expected = np.stack([np.flip(scan, flip) for scan in scans]).astype(dtype)
    assert np.array_equal(run(main, x, poison(2, 9, 75, dtype=dtype)), expected)
