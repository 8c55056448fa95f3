"""Registers that a loop writes in only some trips start with a value, or ptxas may give two of them one place."""

import numpy as np
import pytest
from support import normal

import pytile
from benchmarks import workloads
from pytile.testing import assert_close


def attention():
    """So little shared memory is left that `weight` comes from `score` in six pieces, each for some of its rows."""
    return workloads.attention(2, 16, 4096, 128, True, bm=96, bn=128, stages=3, threads=256)


def test_a_fragment_that_is_staged_in_pieces_is_zeroed_and_no_other(interpret):
    source = pytile.compile(attention()).get_kernel_source()
    assert "pt::regs<pt::half, 192> weight = {};" in source and "pt::regs<float, 48> acc;" in source


@pytest.mark.gpu("sm_90a")
def test_it_keeps_every_piece():
    q, k, v = (np.tile(normal(1, 1, 4096, 128, dtype="float16"), (2, 16, 1, 1)) for _ in range(3))
    got = pytile.compile(attention(), out_idx=-1)(q, k, v)
    q, k, v = (x[0, 0, :192].astype(float) for x in (q, k, v))
    weights = np.exp(q @ k.T / 128**0.5) * np.tri(192)
    assert_close(got[0, 0, :192], weights @ v / weights.sum(1, keepdims=True), rtol=0, atol=0.01)
