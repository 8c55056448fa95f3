"""The text that a function was compiled from, which its file may no longer hold.

The text of a module is kept while the module runs: when it imports pytile, and when it defines a kernel or a macro.
A file that has been written since this process began is believed only if it compiles to the very code that is running.
"""

from __future__ import annotations
import __future__

import functools
import importlib.machinery
import importlib.util
import io
import linecache
import os
import struct
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Generic, NamedTuple, TypeVar

from pytile.frontend import prompts
from pytile.support.tracebacks import is_installed, is_pytile, is_standard

T = TypeVar("T")
POSTPONED = __future__.annotations.compiler_flag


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


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """A code object and all those inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


class Text(NamedTuple):
    """The lines of a file or a cell. Unless `is_sure`, what Python compiles nothing for may have been edited."""

    lines: Sequence[str]
    is_sure: bool


def _process_start() -> float:
    """As `time.time` gave it then; 0 where that cannot be found."""
    with suppress(OSError, AttributeError):
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    return 0


_STARTED = _process_start()
_TEXTS: PerCode[Text] = PerCode()


def text_of(code: CodeType, namespace: dict[str, Any]) -> Text | None:
    """The text that gave `code`; None if it is lost."""
    if _TEXTS.get(code) is None:
        prompts.follow_consoles(_keep_typed)
    if _TEXTS.get(code) is None:
        for frame in _running_modules():
            if frame.f_code.co_filename == code.co_filename:
                _keep(frame.f_code, frame.f_globals)
    if _TEXTS.get(code) is None:
        _keep(code, namespace)
    return _TEXTS.get(code)


def _is_edited(file: str, namespace: dict[str, Any]) -> bool:
    """Whether the stamp in a module's `.pyc` shows that its file has been saved since it was imported."""
    with suppress(OSError, ValueError, NotImplementedError, struct.error):
        status = os.stat(file)
        if status.st_ctime >= _STARTED and not sys.dont_write_bytecode and _is_plainly_loaded(namespace):
            _, is_hashed, *stamp = struct.unpack_from("<4I", Path(importlib.util.cache_from_source(file)).read_bytes())
            return not is_hashed and stamp != [int(status.st_mtime) & 0xFFFFFFFF, status.st_size]
    return False


def _running_modules() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "<module>":
            yield frame
        frame = frame.f_back


def _keep(code: CodeType, namespace: dict[str, Any]) -> None:
    if _TEXTS.get(code) is None and (lines := _find(code, namespace)) is not None:
        is_sure = code.co_name == "<module>" or not _is_edited(code.co_filename, namespace)
        keep(code, Text(lines, is_sure))


def keep(code: CodeType, text: Text) -> None:
    """Note the text of a code object, and of all those inside it."""
    for inner in nested_code(code):
        _TEXTS.put(inner, text)


def lines_of(text: str) -> list[str]:
    """As Python counts them: a form feed, for one, ends none."""
    return io.StringIO(text, newline=None).readlines()


def _keep_typed(code: CodeType, text: str) -> None:
    keep(code, Text(lines_of(text), is_sure=True))


def _find(code: CodeType, namespace: dict[str, Any]) -> Sequence[str] | None:
    file, flags = code.co_filename, code.co_flags & POSTPONED
    if file in prompts.SHARED_NAMES:
        texts = () if code.co_name == "<module>" else prompts.candidates(code)
        found = next((text for text in texts if code in _compiled(text, file, flags)), None)
        return None if found is None else lines_of(found)
    earlier = linecache.getlines(file, namespace)
    try:
        is_untouched = os.stat(file).st_ctime < _STARTED
    except (OSError, ValueError):  # a notebook's cell, or a member of an archive
        return earlier or prompts.registered(code)
    linecache.checkcache(file)
    present = linecache.getlines(file, namespace)
    if is_untouched or not _is_plainly_loaded(namespace):
        return present
    return next((lines for lines in (present, earlier) if code in _compiled("".join(lines), file, flags)), None)


def _is_plainly_loaded(namespace: dict[str, Any]) -> bool:
    """Another loader, such as pytest's, may have changed the code."""
    return type(namespace.get("__loader__")) in (importlib.machinery.SourceFileLoader, type(None))


@functools.lru_cache(8)
def _compiled(text: str, file: str, flags: int) -> list[CodeType]:
    try:
        return list(nested_code(compile(text, file, "exec", flags, dont_inherit=True)))
    except (SyntaxError, ValueError, RecursionError):
        return []


def _keep_importers() -> None:
    prompts.follow_consoles(_keep_typed)
    for frame in _running_modules():
        if not any(test(frame.f_code.co_filename) for test in (is_pytile, is_standard, is_installed)):
            _keep(frame.f_code, frame.f_globals)


_keep_importers()
