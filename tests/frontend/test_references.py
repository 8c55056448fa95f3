"""`T.Ref` is known by what an annotation means, and annotations see the variables around their function."""

import sys

import numpy as np
import pytest
from tracing import assert_refused, device, run_cell

import pytile

pytestmark = pytest.mark.usefixtures("interpret")
FUTURES = ["", "from __future__ import annotations"]
CELL = """{}
import typing, types, pytile.language as tl
from pytile.language import Ref as Reference
aliases, Tagged = types.SimpleNamespace(Out=T.Ref), typing.Annotated[T.Ref, "out"]
class Ref: pass
def make(Local=T.Ref):
    @T.macro
    def outer(value: {annotation}):
        value += 1
    @pytile.kernel
    def kernel(y):
        def inner(value: {annotation}):
            value += 10
        with T.Kernel(1, threads=1):
            outer(y[0])
            inner(y[0])
    return kernel
"""
REFERENCES = ["Reference", "'Reference'", "tl.Ref", "'aliases.Out'", "Tagged", "Local", "typing.Optional[Reference]"]


@pytest.mark.parametrize("future", FUTURES)
@pytest.mark.parametrize("annotation", [*REFERENCES, "'unimported.Ref'", "Ref", "int", "'unimported.Tensor'"])
def test_a_reference_under_any_name(future, annotation):
    y = np.zeros(1, "int32")
    run_cell(CELL.format(future, annotation=annotation))["make"]()(y)
    assert y[0] == (11 if annotation in [*REFERENCES, "'unimported.Ref'"] else 0)


def test_a_plain_function_cannot_assign_a_reference():
    bump = run_cell("def bump(value: T.Ref):\n    value += 1")["bump"]
    assert_refused(lambda body: device(body, bump=bump), "bump(y[0])", "@T.macro")


FACTORIES = """{}
width = 99
def make(width):
    @pytile.kernel
    def direct(x):
        x: T.Tensor((width,), "int32")
    @pytile.jit
    def factory():
        @T.prim_func
        def main(x):
            x: T.Tensor((width,), "int32")
        return main
    return direct, factory
"""


@pytest.mark.parametrize("future", FUTURES)
def test_an_annotation_in_a_body_sees_the_functions_around_it(future):
    direct, factory = run_cell(FACTORIES.format(future))["make"](4)
    for kernel in (direct, factory()):
        kernel(np.zeros(4, "int32"))
        with pytest.raises(pytile.ArgumentError):
            kernel(np.zeros(99, "int32"))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier releases evaluate annotations at once")
def test_a_lazy_annotation_may_name_what_is_not_imported():
    cell = """
def make(n):
    @T.macro
    def bump(value: T.Ref, by: Unimported):
        value += by
    @pytile.kernel
    def kernel(y: T.Tensor((n,), "int32"), by: T.int32, unused: Unimported = None):
        with T.Kernel(1, threads=1):
            bump(y[0], by)
    return kernel
"""
    run_cell(cell)["make"](1)(y := np.zeros(1, "int32"), 5)
    assert y[0] == 5
