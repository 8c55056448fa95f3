"""Which parameters are annotated `T.Ref`, under whatever name."""

from __future__ import annotations

import ast
import dis
import functools
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

from pytile.errors import CompileError
from pytile.frontend.imported import PerCode
from pytile.frontend.source import is_rewritten, signature_of
from pytile.support.objects import package_of
from pytile.support.tracebacks import is_pytile

_CHECKED: PerCode[bool] = PerCode()


def candidates(annotation: ast.expr | None) -> Iterator[ast.expr]:
    """The dotted names that could make an annotation a reference: `a.b`, `"a"`, `Annotated[a, ...]`, `a | None`."""
    match annotation:
        case ast.Name() | ast.Attribute():
            yield annotation
        case ast.Constant(value=str(quoted)):
            with suppress(SyntaxError, ValueError):
                for found in candidates(ast.parse(quoted.strip(), mode="eval").body):
                    for node in ast.walk(found):
                        ast.copy_location(node, annotation)
                    yield found
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            yield from (*candidates(left), *candidates(right))
        case ast.Subscript(value=head, slice=inside):
            yield from candidates(head)
            if ast.unparse(head).rpartition(".")[2] in ("Annotated", "Optional", "Union"):
                for each in inside.elts if isinstance(inside, ast.Tuple) else [inside]:
                    yield from candidates(each)


def names_reference(spelling: str, evaluate: Callable[[], object]) -> bool:
    """Whether a candidate is one. Where only a type checker could evaluate it, its spelling decides."""
    try:
        return is_reference(evaluate())
    except (NameError, AttributeError, CompileError):
        return spelling.rpartition(".")[2] == "Ref"


def is_reference(annotation: Any) -> bool:
    """`T.Ref`, or `T.Var` as in older TileLang programs; or a type that stands for one."""
    if isinstance(annotation, str):
        return annotation.rpartition(".")[2] == "Ref"
    if typing.get_origin(annotation) in (typing.Annotated, typing.Union, type(int | None)):
        return any(map(is_reference, typing.get_args(annotation)))
    if isinstance(annotation, type):
        return any(base.__name__ in ("Ref", "Var") and package_of(base) == "pytile" for base in annotation.__mro__)
    for alias in ("__value__", "__supertype__"):  # a `type` statement, or a NewType
        if package_of(type(annotation)).startswith("typing") and hasattr(annotation, alias):
            return is_reference(getattr(annotation, alias))
    return False


def _annotations(function: FunctionType) -> dict[str, Any]:
    with suppress(NameError):  # from 3.14
        return function.__annotations__
    return {name: parameter.annotation for name, parameter in signature_of(function).parameters.items()}


def names_in_signature(function: FunctionType) -> set[str]:
    """The names that `of_function` will look up."""
    postponed = (ast.Constant(each) for each in _annotations(function).values() if isinstance(each, str))
    return {ast.unparse(found).partition(".")[0] for each in postponed for found in candidates(each)}


def of_function(function: FunctionType, scope: dict[str, Any]) -> frozenset[str]:
    """The parameters that are references. `scope` has the names that its annotations see before the globals."""

    def is_one(annotation: object) -> bool:
        if not isinstance(annotation, str):
            return is_reference(annotation)
        spellings = map(ast.unparse, candidates(ast.Constant(annotation)))
        return any(
            names_reference(each, functools.partial(eval, each, function.__globals__, scope)) for each in spellings
        )

    return frozenset(name for name, annotation in _annotations(function).items() if is_one(annotation))


def check_helper(function: FunctionType) -> None:
    """Refuse a plain function that assigns a `T.Ref` parameter, which Python would merely rebind."""
    code = function.__code__
    if _CHECKED.get(code) or is_rewritten(function) or is_pytile(code.co_filename):
        return
    for name in of_function(function, {}):
        stores = (each.argval for each in dis.get_instructions(code) if "STORE_FAST" in each.opname)
        if any(name in (stored if isinstance(stored, tuple) else (stored,)) for stored in stores):
            raise CompileError(f"`{code.co_name}` assigns its T.Ref parameter `{name}`, so decorate it with @T.macro")
    _CHECKED.put(code, True)
