"""Tracebacks that hold only the user's frames, and end at the line that an error is about.

The public entry points edit the exception as it leaves, so no hook is installed, and Python, IPython,
pytest and post-mortem debuggers all see the same frames.
"""

from __future__ import annotations

import ast
import functools
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, TracebackType
from typing import Any, TypeVar

from pytile.errors import Error, InternalError, Loc

__tracebackhide__ = True  # pytest then leaves out the wrappers below, whatever the error

F = TypeVar("F", bound=Callable[..., Any])
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Windows keeps the library's extension modules in a folder beside it.
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep, os.path.join(sys.base_exec_prefix, "DLLs", "")


def is_pytile(file: str) -> bool:
    return file.startswith((_PACKAGE, "<pytile "))


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def installed_package(file: str) -> str:
    """The top folder or module of an installed file; "" for any other."""
    return re.split(r"[/\\]", file.rpartition("-packages")[2][1:])[0] if is_installed(file) else ""


def is_standard(file: str) -> bool:
    return file.startswith((*_STANDARD_LIBRARY, "<frozen ")) and not is_installed(file)


def callers_level() -> int:
    """The `stacklevel` at which a warning from the calling function names the user's line."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and is_pytile(frame.f_code.co_filename):
        level, frame = level + 1, frame.f_back
    return level


def entry_point(function: F) -> F:
    """Let errors leave `function` with a trimmed traceback."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Error as error:
            trim(error)
            raise

    return call  # type: ignore[return-value]


def is_entry_point(function: Callable[..., Any]) -> bool:
    return function.__code__.co_filename == __file__


def trim(error: Error) -> None:
    """Edit the traceback of an error that is being handled. A bare `raise` should follow: it adds no frame."""
    if isinstance(error, InternalError) or os.environ.get("PYTILE_TRACEBACK") == "full":
        return
    head, cause = error.__traceback__, error.__cause__
    entries = list(_of_the_user(head))
    if cause is not None and (inner := list(_of_the_user(cause.__traceback__))) and not entries:
        # Python's own error in a kernel. This one has its words, and takes its frames.
        entries, error.__cause__, error.__context__ = inner, None, cause
    for earlier in _chain(error):
        earlier.__traceback__ = _linked(list(_of_the_user(earlier.__traceback__)))
    if error.loc is not None and not any(_is_at(entry, error.loc) for entry in entries):
        entries += _made_up(error.loc)
    error.__traceback__ = _linked(entries)
    if head is not None and sys.version_info < (3, 11):  # there `raise` goes on with the traceback that was caught
        head.tb_next = error.__traceback__


def _chain(error: BaseException) -> list[BaseException]:
    """The errors that led to this one since pytile was entered."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        if earlier.__traceback__ is not None and not is_pytile(earlier.__traceback__.tb_frame.f_code.co_filename):
            break
        chain.append(earlier)
    return chain[1:]


def _of_the_user(entry: TracebackType | None) -> Iterator[TracebackType]:
    hidden = True
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        hidden = is_pytile(file) or (hidden and is_standard(file))
        if not hidden:
            yield entry
        entry = entry.tb_next


def _linked(entries: list[TracebackType]) -> TracebackType | None:
    head = None
    for entry in reversed(entries):
        head = TracebackType(head, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return head


def _is_at(entry: TracebackType, loc: Loc) -> bool:
    """Whether a frame is in the statement at `loc`, which may go on for several lines."""
    if entry.tb_frame.f_code.co_filename != loc.file:
        return False
    return entry.tb_lineno == loc.line or getattr(entry.tb_frame.f_locals.get(".builder"), "loc", None) == loc


def _made_up(loc: Loc) -> list[TracebackType]:
    """A frame at `loc`. Lowering and the running kernel find their errors after the user's function has returned."""
    if loc.line < 1:
        return []
    indent = len(loc.text) - len(loc.text.lstrip())
    columns = (loc.column, loc.end_column) if loc.end_column > loc.column else (indent, len(loc.text))
    start, end = (len(loc.text[:column].encode(errors="replace")) for column in columns)
    at: dict[str, Any] = {"lineno": loc.line, "end_lineno": loc.line, "col_offset": start, "end_col_offset": end}
    name, first = _definition_around(loc)
    definition: Any = ast.parse("\n" * (first - 1) + "def function(): pass")
    definition.body[0].name = name
    definition.body[0].body = [ast.Raise(ast.Name("LookupError", ast.Load(), **at), None, **at)]
    code = next(each for each in compile(definition, loc.file, "exec").co_consts if isinstance(each, CodeType))
    try:
        FunctionType(code, {"__builtins__": __builtins__})()
    except LookupError as raised:
        return list(_of_the_user(raised.__traceback__))
    return []


def _definition_around(loc: Loc) -> tuple[str, int]:
    """The name and the line of the innermost `def` that holds `loc`."""
    limit = sys.maxsize
    for number, text in reversed(list(enumerate(linecache.getlines(loc.file)[: loc.line], 1))):
        indent = len(text) - len(text.lstrip())
        if indent < limit and text.lstrip()[:1] not in ("", "#", ")"):
            if found := re.match(r"\s*def\s+(\w+)", text):
                return found[1], number
            limit = indent
    return "<kernel>", loc.line
