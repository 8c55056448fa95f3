"""ops.compress_sparse, on every pattern that a group can have."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pytile


@pytest.mark.parametrize("dtype, metadata", [("float16", "int16"), ("int8", "int32"), ("float32", "uint8")])
def test_every_pattern_comes_back(backend, dtype, metadata):
    group = 2 if dtype == "float32" else 4
    patterns = [mask for mask in itertools.product((0, 1), repeat=group) if sum(mask) <= group // 2]
    groups = np.resize(np.array(patterns) * np.arange(1, group + 1), (3 * 88, group)).astype(dtype)
    kept, e = pytile.ops.compress_sparse(groups.reshape(3, -1), metadata)
    assert kept.shape == (3, 44 * group) and kept.dtype == dtype and e.dtype == metadata
    nibbles = (e.view("uint8")[..., None] >> np.array([0, 4]) & 15).reshape(-1, 1)
    assert (nibbles % 4 < nibbles // 4).all()
    places = np.hstack([nibbles % 4, nibbles // 4]) if group == 4 else nibbles % 4 // 2
    restored = np.zeros_like(groups)
    np.put_along_axis(restored, places, kept.reshape(places.shape), 1)
    assert_array_equal(restored, groups)


def test_a_group_with_too_many_elements_is_a_fault(interpret):
    with pytest.raises(pytile.KernelFault, match="more than 2"):
        pytile.ops.compress_sparse(np.ones((1, 16), "float16"))


@pytest.mark.parametrize("shape, metadata, name", [((2, 24), "int16", "`a`"), ((2, 32), "float16", "`metadata`")])
def test_refusals(interpret, shape, metadata, name):
    with pytest.raises(pytile.ArgumentError, match=name):
        pytile.ops.compress_sparse(np.zeros(shape, "float16"), metadata)
