"""Random graphs, shapes, layouts, dtypes and schedules, against NumPy."""

import operator
import os

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import pytile
import pytile.language as T

EXAMPLES = int(os.environ.get("PYTILE_FUSION_EXAMPLES", 0))  # for a longer search
DTYPES = ["int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
SHAPES = st.one_of(
    st.tuples(st.sampled_from([3, 32, 49, 64, 80, 257, 272]), st.sampled_from([2, 16, 33, 64, 144, 259, 264])),
    st.tuples(st.integers(1, 3), st.sampled_from([3, 32, 48, 67]), st.sampled_from([5, 32, 48, 260])),
    st.tuples(st.integers(1, 3), st.sampled_from([3, 16, 40]), st.integers(1, 4), st.sampled_from([7, 16, 40])),
    st.lists(st.integers(1, 4), max_size=6).map(tuple),
)
# Each in pytile's spelling and NumPy's. Of at most five inputs from -2 to 2, no value passes what every dtype holds.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (T.max, np.maximum),
    (lambda a, b: T.if_then_else(a < b, b, -a), lambda a, b: np.where(a < b, b, -a)),
]


@st.composite
def schedules(draw):
    if draw(st.booleans()):
        return {"tma": draw(st.sampled_from([True, None, False]))}
    strategy = draw(st.sampled_from([(1, 1, 1), (1, 0, 0), (1, 1, 0), (0, 1, 1), (0, 0, 1), (0, 0, 0)]))
    sizes = (draw(st.sampled_from(each)) for each in ([64, 16, 48, 128], [32, 16, 64], [2, 1, 3, 8], [4, 1, 2, 8]))
    return {"params": pytile.TransposeParams(*map(bool, strategy), *sizes)}


@st.composite
def laid_out(draw, shape, generator):
    """An array of this shape: dense, in another order, a part of a larger one, or with other steps."""
    kind = draw(st.sampled_from(["dense", "dense", "dense", "permuted", "padded", "stepped"]))
    order = draw(st.permutations(range(len(shape)))) if kind == "permuted" else range(len(shape))
    steps = [draw(st.sampled_from([1, 2, -1])) if kind == "stepped" else 1 for _ in shape]
    margins = [draw(st.sampled_from([0, 1, 16] if extent > 4 else [0, 1])) * (kind == "padded") for extent in shape]
    room = [shape[axis] * abs(steps[axis]) + margins[axis] for axis in order]
    whole = np.asarray(generator.integers(-2, 3, room)).astype(draw(st.sampled_from(DTYPES)))
    return whole.transpose(np.argsort(order))[(*(slice(m or None, None, s) for m, s in zip(margins, steps)), ...)]


@st.composite
def fusions(draw):
    """Inputs, and a function of them and of whether they are NumPy's."""
    extents, generator = draw(SHAPES), np.random.default_rng(draw(st.integers(0, 99)))
    orders = st.permutations(range(len(extents)))
    inputs, links = [], []
    for number in range(draw(st.integers(1, 5))):
        order = draw(orders)
        shape = [1 if number and draw(st.integers(0, 5)) == 5 else extents[axis] for axis in order]
        inputs.append(draw(laid_out(shape, generator)))
        links.append((order, draw(st.sampled_from(OPERATIONS)), draw(st.sampled_from(DTYPES))))
    picks = st.tuples(st.integers(1, 2 * len(inputs)), orders)
    outputs = [(1, draw(orders)), *draw(st.lists(picks, max_size=2))]

    def function(arrays, in_numpy):
        def arranged(value, order):
            array, own = value
            axes = [own.index(axis) for axis in order]
            return array.transpose(axes) if in_numpy else array.permute(axes)

        values = []
        for array, (order, operation, dtype) in zip(arrays, links):
            before = arranged(values[-1], order) if values else -array
            result = operation[in_numpy](before.astype(dtype), array.astype(dtype)) if values else before
            values += [(array, order), (result, order)]
        return [arranged(values[-back], order) for back, order in outputs]

    return inputs, function


def test_random_fusions_match_numpy(backend):
    examples = EXAMPLES or {"interpret": 100, "emulate": 30, "cuda": 100}[backend]

    @settings(max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(fusions(), schedules())
    def check(fusion, schedule):
        inputs, function = fusion
        fused = pytile.fuse(lambda *arrays: function(arrays, False), **schedule)
        plan, source = fused.plan(*inputs), fused.compile(*inputs).get_kernel_source()
        if source.count("__global__") == 1:  # the plan describes one launch
            assert (plan.use_tma_load, plan.use_tma_store) == ("pt::tma_load" in source, "pt::tma_store" in source)
        for each, want in zip(fused(*inputs), function(inputs, True), strict=True):
            assert each.flags.c_contiguous
            assert_array_equal(each, want, strict=True)

    check()
