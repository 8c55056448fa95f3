"""Keep `is` true to its meaning in plain functions, which are not rewritten as kernels and macros are.

Python would answer `(v > 0) is True` for the symbol, and no method can overload it. So while a trace runs, each plain
function that it can reach, and that says `is`, runs code compiled from the same text with that operator replaced:

    if flag is True:        ->        if Identity(flag) == Identity(True):

`in` and `.get` are replaced too, for the sake of `dtype_keys`.
"""

from __future__ import annotations

import ast
import dis
import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any

from pytile.errors import CompileError, Loc
from pytile.frontend import imported, snapshots
from pytile.frontend.dtype_keys import watching_hashes
from pytile.frontend.identity import Identity
from pytile.frontend.imported import PerCode, nested_code

_PLACEHOLDER = "<pytile Identity>"  # a constant that stands for the class until the code has been compiled
_REPLACEMENTS: PerCode[CodeType | bool] = PerCode()  # False for code that needs none


class _Helpers:
    def __init__(self) -> None:
        self.roots: dict[int, object] = {}  # holds the objects, so that their ids are not reused
        self.originals: dict[FunctionType, CodeType] = {}


_ACTIVE: ContextVar[_Helpers | None] = ContextVar("helpers", default=None)


@contextmanager
def replacing_is() -> Iterator[None]:
    """The span of one trace, in which `reach` takes effect."""
    token = _ACTIVE.set(helpers := _Helpers())
    try:
        with watching_hashes():
            yield
    finally:
        _ACTIVE.reset(token)
        for function, code in helpers.originals.items():
            function.__code__ = code


def reach(root: object, home: str) -> None:
    """The trace may now run any function that `root` leads to. The package of the file `home` is the user's."""
    helpers = _ACTIVE.get()
    if helpers is None or id(root) in helpers.roots:
        return
    helpers.roots[id(root)] = root
    for function in snapshots.functions(root, home):
        code = function.__code__
        if (new := _REPLACEMENTS.get(code)) is None:
            new = _REPLACEMENTS.put(code, _replacement(function))
        if isinstance(new, CodeType):
            helpers.originals[function], function.__code__ = code, new


def _compared(code: CodeType) -> set[type]:
    """The types of the constants that the code compares by `is`, with `object` for any other operand."""
    found = set()
    for each in nested_code(code):
        if dis.opmap["IS_OP"] in each.co_code[::2]:
            for operand, test in itertools.pairwise(dis.get_instructions(each)):
                if test.opname == "IS_OP":
                    found.add(type(operand.argval) if operand.opname == "LOAD_CONST" else object)
    return found


def _looks_up(code: CodeType) -> bool:
    return any("get" in each.co_names or dis.opmap["CONTAINS_OP"] in each.co_code[::2] for each in nested_code(code))


def _replacement(function: FunctionType) -> CodeType | bool:
    code = function.__code__
    compared = _compared(code)
    if compared <= {type(None)} and not _looks_up(code):
        return False
    text = imported.text_of(code, function.__globals__)
    if text and (new := _recompiled(code, "".join(text.lines))):
        imported.keep(new, text)  # for the macros and programs that it defines
        return new
    if bool in compared:
        raise CompileError(
            f"`{code.co_name}` tests `is True` or `is False`, which needs its source to work on run-time values; "
            "use ==, or define it in a file or a notebook cell that has not changed since it ran",
            Loc(code.co_filename, code.co_firstlineno),
        )
    return False


def _recompiled(code: CodeType, text: str) -> CodeType | None:
    """The counterpart of `code` in the whole text with `is` replaced."""
    place = code.co_name, code.co_firstlineno, code.co_freevars
    every = _both_ways(text, code.co_filename, code.co_flags & imported.POSTPONED)
    pairs = [(old, new) for old, new in every if (new.co_name, new.co_firstlineno, new.co_freevars) == place]
    # Lambdas may share a line. But a notebook or pytest compiles the same text to other code.
    return next((_linked(new) for old, new in pairs if old == code or len(pairs) == 1), None)


@functools.lru_cache(8)
def _both_ways(text: str, file: str, flags: int) -> list[tuple[CodeType, CodeType]]:
    """Each code object of a text, as written and with `is` replaced."""
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        trees: list[Any] = [text, ast.fix_missing_locations(_Replacer().visit(ast.parse(text)))]
        return list(zip(*(nested_code(compile(tree, file, "exec", flags, dont_inherit=True)) for tree in trees)))
    except (SyntaxError, ValueError, RecursionError):
        return []


def _linked(constant: Any) -> Any:
    if isinstance(constant, CodeType):
        return constant.replace(co_consts=tuple(map(_linked, constant.co_consts)))
    return Identity if type(constant) is str and constant == _PLACEHOLDER else constant


class _Replacer(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if all(isinstance(op, (ast.Is, ast.IsNot)) for op in node.ops):
            node.ops = [ast.Eq() if isinstance(op, ast.Is) else ast.NotEq() for op in node.ops]
            node.left, *node.comparators = (_call("of", each) for each in (node.left, *node.comparators))
        elif isinstance(node.ops[-1], (ast.In, ast.NotIn)):
            node.comparators[-1] = _call("of", node.comparators[-1])
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Call(func=ast.Attribute(attr="get"), args=[key, *_], keywords=[]) if type(key) is not ast.Starred:
                return _call("get", node.func, *node.args)
        return node

    def visit_Match(self, node: ast.Match) -> ast.stmt:
        self.generic_visit(node)
        patterns = (each for case in node.cases for each in ast.walk(case.pattern))
        if any(isinstance(each, ast.MatchSingleton) and each.value is not None for each in patterns):
            node.subject = _call("subject", node.subject)
        return node


def _call(method: str, *operands: ast.expr) -> ast.expr:
    call = ast.Call(ast.Attribute(ast.Constant(_PLACEHOLDER), method, ast.Load()), list(operands), [])
    return ast.copy_location(call, operands[0])
