"""Layouts cover any tile with any number of warps, and swizzles only permute."""

from operator import xor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytile.core.layout import Span, Swizzle, Usage, coalesced, split

SPANS = [Span(), Span(1, 1), Span(1, 4), Span(2), Span(4, 16)]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(1, 32), st.sampled_from([1, 2, 4, 8]), st.data()
)
def test_each_element_is_held_once_per_replica_and_can_be_found(shape, warps, width, data):
    order = data.draw(st.permutations(range(len(shape))))
    spans = data.draw(st.just(()) | st.tuples(*[st.sampled_from(SPANS)] * len(shape)))
    usage = Usage(spans=spans, in_warp=data.draw(st.sampled_from([None, *order])))
    layout = coalesced(shape, 32 * warps, order, width, data.draw(st.booleans()), usage)
    for extent, axis, stride in layout.threads if spans else ():
        assert axis is None or spans[axis].low <= stride < extent * stride <= (spans[axis].high or 1 << 30)
    if len(shape) < 3 and data.draw(st.booleans()):  # another axis, which the replicas divide
        shape = [*shape, data.draw(st.integers(1, 40))]
        layout = layout.project(shape, {axis: axis for axis in order}).extended([len(order)], width)
    assert layout.thread_count == 32 * warps
    thread, slot = np.indices((layout.thread_count, layout.slot_count))
    element = [c + 0 * slot for c in layout.coordinates(thread, split(slot, [d.extent for d in layout.slots]))]
    valid = np.logical_and.reduce([c < extent for c, extent in zip(element, shape)])
    counts = np.zeros(shape, int)
    np.add.at(counts, tuple(c[valid] for c in element), 1)
    assert (counts == layout.replicas).all()
    assert np.all(layout.slot(element) == slot) and np.all(layout.nearest(thread, element) == thread)


def test_short_rows_stay_within_a_warp():
    layout = coalesced((32, 96), 128, (1, 0), 4)
    assert layout.threads[0] == (8, 1, 4) and not layout.is_padded


def test_a_reduction_down_columns_gives_each_thread_few_of_them():
    layout = coalesced((100, 32), 128, (1, 0), 2, usage=Usage(reduced=0))
    assert layout.project((32,), {1: 0}).slot_count == 2


@pytest.mark.parametrize("swizzle", [Swizzle(8, 8, 64), Swizzle(4, 8, 256), Swizzle(1, 32, 32)])
def test_a_swizzle_permutes_each_line(swizzle):
    lines = np.arange(4096).reshape(-1, swizzle.unit * swizzle.count)
    moved = swizzle.apply(lines, xor)
    assert (np.sort(moved, axis=1) == lines).all() and (moved != lines).any()
