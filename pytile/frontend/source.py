"""Capture a function's source, and the names around it that only its annotations use."""

from __future__ import annotations
import __future__

import ast
import builtins
import inspect
import linecache
import symtable
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, Generic, TypeVar

from pytile.errors import CompileError, Loc
from pytile.frontend.reloading import follow_reloads

T = TypeVar("T")


class PerCode(Generic[T]):
    """A cache by the identity of code objects: two that are equal may still differ in their annotations."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[CodeType], T]] = {}

    def get(self, code: CodeType) -> T | None:
        entry = self._entries.get(id(code))
        return entry[1] if entry else None

    def put(self, code: CodeType, value: T) -> T:
        key, entries = id(code), self._entries
        entries[key] = weakref.ref(code, lambda _: entries.pop(key, None)), value
        return value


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


_LINES: PerCode[Sequence[str]] = PerCode()
_SOURCES: PerCode[Source] = PerCode()


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """A code object and all those inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The free variables that have a value by now."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            values[name] = cell.cell_contents
    return values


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
    lines = _LINES.get(code)
    if lines is None:
        linecache.checkcache(code.co_filename)
        lines = linecache.getlines(code.co_filename, function.__globals__)
        for inner in nested_code(code):  # a factory's kernels keep this text, even if the file is edited later
            _LINES.put(inner, lines)
    tree = _parse_definition(lines, code.co_firstlineno)
    if not isinstance(tree, ast.FunctionDef) or tree.name != code.co_name:
        raise CompileError(
            f"cannot find the source of `{code.co_name}`: a kernel is a plain `def` in a file or a notebook cell, "
            "not a lambda or text given to exec, and its file must not have changed since it was imported",
            Loc(code.co_filename, code.co_firstlineno),
        )
    annotated = [stmt for stmt in statements(tree.body) if isinstance(stmt, ast.AnnAssign)]
    names = {node.id for stmt in annotated for node in ast.walk(stmt.annotation) if isinstance(node, ast.Name)}
    bare = [stmt for stmt in annotated if stmt.value is None]
    return _SOURCES.put(code, Source(code.co_filename, lines, tree, bare, frozenset(names)))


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

    Python keeps no closure for a name that appears only in postponed annotations, so its value is
    taken from the frames that are defining the function. Any other name is a global.
    """

    def __init__(self, function: FunctionType, source: Source, signature_names: Iterable[str] = ()) -> None:
        code = function.__code__
        self._globals, self._lost = function.__globals__, set[str]()
        wanted = source.annotation_names.difference(code.co_varnames, code.co_cellvars).union(signature_names)
        self.update({name: value for name, value in closure_of(function).items() if name in wanted})
        if wanted and code.co_flags & __future__.annotations.compiler_flag:
            if not self._search_frames(function, wanted):
                self._lost = _enclosing_locals(source) - set(self)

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
                f"`{name}` belongs to a function that has returned, and postponed annotations did not keep it; "
                "mention it in the body of the function around the kernel, or drop `from __future__ import annotations`"
            )
        if name in self._globals:
            return self._globals[name]
        if hasattr(builtins, name):
            return getattr(builtins, name)
        raise NameError(f"name {name!r} is not defined")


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
