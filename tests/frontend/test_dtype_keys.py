"""A dtype finds its entry in a table that is keyed by NumPy's or torch's types, whoever looks it up."""

import collections
import functools
import types

import numpy as np
import pytest
from tracing import device, find, run_cell

import pytile
import pytile.language as T
from pytile import ir

LOOK_UPS = [
    "held.sizes.get(kind, 0)",
    "held.sizes.get((lambda: kind)(), 0)",
    "4 * (kind in held.sizes)",
    "held.sizes[kind]",
    "held.counts[kind]",
    "held.pairs.get((kind, 1), 0)",
    "held.pairs[kind, 1]",
    "4 * ((kind, 1) in held.pairs)",
]


@pytest.fixture(params=["name", "scalar type", "numpy", "torch"])
def held(request):
    if request.param == "torch":
        key = request.getfixturevalue("torch").int32
    else:
        key = {"name": "int32", "scalar type": np.int32, "numpy": np.dtype("int32")}[request.param]
    return types.SimpleNamespace(sizes={key: 4}, counts=collections.defaultdict(int, {key: 4}), pairs={(key, 1): 4})


def stored(text, **namespace):
    (store,) = find(device(f"kind = x.dtype\ny[t] = {text}", **namespace), ir.Store)
    return store.value.value


@pytest.mark.parametrize("look_up", LOOK_UPS)
def test_in_a_helper_that_is_handed_the_table(held, look_up):
    size = run_cell(f"def size(held, kind):\n  return {look_up}")["size"]
    assert stored("size(held, kind)", size=size, held=held) == 4


@pytest.mark.parametrize("look_up", LOOK_UPS)
def test_in_the_kernel(held, look_up):
    assert stored(look_up, held=held) == 4


@pytest.mark.parametrize("look_up", LOOK_UPS)
def test_deep_in_an_installed_package(held, look_up):
    library = {}
    text = f"def inner(held, kind):\n  return {look_up}\ndef size(*args):\n  return inner(*args)"
    exec(compile(text, "/site-packages/sizes/__init__.py", "exec"), library)
    if ".get" in look_up and "int32" not in held.sizes:
        with pytest.raises(pytile.CompileError, match="as_torch"):
            stored("size(held, kind)", size=library["size"], held=held)
    else:
        assert stored("size(held, kind)", size=library["size"], held=held) == 4


def test_a_set_written_in_place_by_code_without_source():
    size = eval("lambda kind: 4 * (kind in {np.int32, np.int64})", {"np": np})
    assert stored("size(kind)", size=size) == 4


def test_a_table_of_names_beside_one_of_numpys_types():
    cell = run_cell("A, B = {'int32': 3}, {np.int32: 1}\ndef size(kind):\n  return A[kind] + B.get(kind, 0)")
    assert stored("size(kind)", **cell) == 4


def test_a_cache_is_not_taken_for_a_table():
    text = "B, same = {np.int32: 1}, functools.cache(len)\ndef size(kind):\n  return same(kind) + B.get(kind, 0)"
    cell = run_cell(text, functools=functools)
    assert stored("size(kind)", **cell) == stored("same(kind) + B.get(kind, 0)", **cell) == 6


def test_outside_a_trace_a_dtype_hashes_as_its_name():
    stored("1")
    assert type(T.int32).__hash__ is str.__hash__
