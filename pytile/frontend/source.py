"""Capture a function's source, and the names around it that only its annotations use."""

from __future__ import annotations

import ast
import builtins
import inspect
import symtable
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from pytile.errors import CompileError, Loc
from pytile.frontend.imported import POSTPONED, PerCode, nested_code, text_of
from pytile.frontend.prompts import SHARED_NAMES
from pytile.frontend.reloading import follow_reloads
from pytile.support.objects import ABSENT, in_cell

HOOKS = ".hooks"  # the free variable that marks rewritten code


@dataclass(frozen=True)
class Source:
    """A function's definition. `lines` are those of the whole file or notebook cell."""

    file: str
    lines: Sequence[str]
    tree: ast.FunctionDef
    bare_annotations: Sequence[ast.AnnAssign]
    annotation_names: frozenset[str]  # the names in the annotations of its body

    def loc(self, node: ast.stmt | ast.expr | ast.arg) -> Loc:
        text = self.lines[node.lineno - 1].rstrip("\r\n")
        start, end = node.col_offset, node.end_col_offset if node.end_lineno == node.lineno else None
        if not text.isascii():  # `ast` counts bytes
            start, end = (len(text.encode()[:offset].decode()) for offset in (start, end))
        return Loc(self.file, node.lineno, text, start, end or len(text))


_SOURCES: PerCode[Source] = PerCode()


def is_rewritten(function: FunctionType) -> bool:
    return HOOKS in function.__code__.co_freevars


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The free variables that have a value by now."""
    held = zip(function.__code__.co_freevars, map(in_cell, function.__closure__ or ()), strict=True)
    return {name: value for name, value in held if value is not ABSENT}


def signature_of(function: FunctionType) -> inspect.Signature:
    """From 3.14 an annotation may name what only a type checker has. They are then all taken as postponed."""
    if sys.version_info >= (3, 14):
        import annotationlib

        try:
            function.__annotations__  # noqa: B018
        except NameError:
            return inspect.signature(function, follow_wrapped=False, annotation_format=annotationlib.Format.STRING)
    return inspect.signature(function, follow_wrapped=False)


def statements(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """Every statement, without a visit to any expression."""
    for stmt in body:
        yield stmt
        yield from statements([*getattr(stmt, "body", ()), *getattr(stmt, "orelse", ())])


def parameter_nodes(parameters: ast.arguments) -> dict[str, ast.arg]:
    return {arg.arg: arg for arg in ast.iter_child_nodes(parameters) if isinstance(arg, ast.arg)}


def capture(function: FunctionType) -> Source:
    follow_reloads()
    code = function.__code__
    if source := _SOURCES.get(code):
        return source
    text = text_of(code, function.__globals__)
    if text is None:
        raise _missing(code) if code.co_filename in SHARED_NAMES else _edited(code)
    tree = _parse_definition(text.lines, code.co_firstlineno)
    if not isinstance(tree, ast.FunctionDef) or tree.name != code.co_name:
        raise _missing(code)
    body = list(statements(tree.body))
    annotated = [stmt for stmt in body if isinstance(stmt, ast.AnnAssign)]
    if not text.is_sure and (annotated or code.co_flags & POSTPONED):
        raise _edited(code)
    inner = [arg for stmt in body if isinstance(stmt, ast.FunctionDef) for arg in parameter_nodes(stmt.args).values()]
    annotations = [*(stmt.annotation for stmt in annotated), *(arg.annotation for arg in inner if arg.annotation)]
    names = [node.id for each in annotations for node in ast.walk(each) if isinstance(node, ast.Name)]
    bare = [stmt for stmt in annotated if stmt.value is None]
    return _SOURCES.put(code, Source(code.co_filename, text.lines, tree, bare, frozenset(names)))


def inner_annotations(function: FunctionType) -> list[ast.expr]:
    """Those in a function's body, which a trace evaluates though Python may compile nothing for them."""
    try:
        body = capture(function).tree.body
    except CompileError:
        return []
    return [each for stmt in body for node in ast.walk(stmt) if (each := getattr(node, "annotation", None))]


def _missing(code: CodeType) -> CompileError:
    return CompileError(
        f"cannot find the source of `{code.co_name}`: a kernel is a plain `def`, not a lambda, and Python keeps no "
        "text that it gets from exec or through a pipe; run a string with pytile.from_source(text), or use a file",
        Loc(code.co_filename, code.co_firstlineno),
    )


def _edited(code: CodeType) -> CompileError:
    return CompileError(
        f"the source of `{code.co_name}` is lost, because its file has changed since it was imported; "
        "reload the module with importlib.reload, or restart Python",
        Loc(code.co_filename, code.co_firstlineno),
    )


def _indentation(line: str) -> int:
    return len(line) - len(line.lstrip(" \t"))


def _parse_definition(lines: Sequence[str], first: int) -> ast.stmt | None:
    """The statement that begins on line `first`, with its true lines and columns.

    It ends before a line that is indented no deeper, unless that line is inside brackets or a string.
    """
    if not 0 < first <= len(lines):
        return None
    indent = _indentation(lines[first - 1])
    header = "\n" * (first - 2) + "if 1:\n" if indent else "\n" * (first - 1)
    for end in range(first, len(lines) + 1):
        if end < len(lines) and (_indentation(lines[end]) > indent or lines[end].lstrip()[:1] in ("", "#")):
            continue
        try:
            body = ast.parse(header + "\n".join(line.rstrip("\r\n") for line in lines[first - 1 : end])).body
        except SyntaxError:
            continue
        return next(statements(body[0].body if indent else body), None)  # type: ignore[attr-defined]
    return None


class Surroundings(dict[str, Any]):
    """What the names in a function's annotations mean where it is defined.

    Python keeps no closure for a name that appears only in postponed annotations, nor from 3.14 in those of local
    variables. So its value is taken from the frames that are defining the function. Any other name is a global.
    """

    def __init__(self, function: FunctionType, source: Source, signature_names: Collection[str] = ()) -> None:
        code = function.__code__
        self._globals, self._lost = function.__globals__, set[str]()
        wanted = source.annotation_names.difference(code.co_varnames, code.co_cellvars).union(signature_names)
        self.update({name: value for name, value in closure_of(function).items() if name in wanted})
        self._code = code
        if wanted and (code.co_flags & POSTPONED or sys.version_info >= (3, 14) or signature_names):
            if not self._search_frames(function, wanted):
                factory = _FACTORY.get()
                if factory is not None and any(each is code for each in nested_code(factory._code)):
                    self.update({name: factory[name] for name in wanted - set(self) if name in factory})
                self._lost = _enclosing_locals(source) - set(self)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Let the functions that a factory defines meanwhile see these names, whose frames may have ended."""
        token = _FACTORY.set(self)
        try:
            yield
        finally:
            _FACTORY.reset(token)

    def _search_frames(self, function: FunctionType, wanted: frozenset[str]) -> bool:
        """Whether every function around `function` is still running."""
        code, frame = function.__code__, inspect.currentframe()
        unseen = function.__qualname__.count("<locals>")
        while frame := frame and frame.f_back:
            if any(constant is code for constant in frame.f_code.co_consts):
                code, values = frame.f_code, frame.f_locals
                if values is not frame.f_globals:
                    self.update({name: values[name] for name in wanted - set(self) if name in values})
                unseen -= bool(code.co_flags & inspect.CO_OPTIMIZED)
                if unseen <= 0:
                    break
        return unseen <= 0

    def __missing__(self, name: str) -> Any:
        if name in self._lost:
            raise CompileError(
                f"`{name}` belongs to a function that has returned, and Python did not keep it for an annotation; "
                "mention it in the body of the function around the kernel"
            )
        if name in self._globals:
            return self._globals[name]
        if hasattr(builtins, name):
            return getattr(builtins, name)
        raise NameError(f"name {name!r} is not defined")


_FACTORY: ContextVar[Surroundings | None] = ContextVar("factory", default=None)


def _enclosing_locals(source: Source) -> set[str]:
    """The local names of the functions around a definition."""

    def search(table: symtable.SymbolTable, names: set[str]) -> set[str]:
        if (table.get_name(), table.get_lineno()) == (source.tree.name, source.tree.lineno):
            return names
        if isinstance(table, symtable.Function):
            names = names | set(table.get_locals())
        return set[str]().union(*(search(child, names) for child in table.get_children()))

    try:
        return search(symtable.symtable("".join(source.lines), source.file, "exec"), set())
    except SyntaxError:  # a notebook cell with magics
        return set()
