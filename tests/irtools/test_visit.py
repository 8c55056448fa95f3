"""A traversal finds the fields of a new statement by their types, and refuses one that it would pass over unseen."""

from dataclasses import make_dataclass

import pytest

from pytile import ir
from pytile.errors import InternalError
from pytile.irtools import visit

ONE, TWO = ir.const(1), ir.const(2)


def node(hint, value):
    return make_dataclass("Novel", [("held", hint)], bases=(ir.Stmt,), frozen=True, eq=False)(value)


def test_operands_and_bodies_need_no_code():
    assert visit.operands(node(ir.Expr | None, ONE)) == [ONE]
    assert visit.operands(node(tuple[ir.Expr, ...], (ONE, TWO))) == [ONE, TWO]
    outer = node(ir.Body, (inner := ir.Break(),))
    assert visit.walk([outer]) == [outer, inner]


@pytest.mark.parametrize(
    "hint",
    [list[ir.Expr], dict[str, ir.Expr], tuple[tuple[ir.Expr, ...], ...], ir.Stmt, tuple[ir.Body, ...], object],
    ids=str,
)
def test_a_field_that_could_hide_nodes_is_refused(hint):
    with pytest.raises(InternalError, match=r"no traversal can classify Novel\.held"):
        visit.walk([node(hint, None)])
