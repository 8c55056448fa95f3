"""Where the text may be of code that came from no file: what was typed at a prompt, or given to `python` itself.

Many statements share a name such as "<stdin>", so `imported` believes a text only if it compiles to the running code.
"""

from __future__ import annotations

import codeop
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

SHARED_NAMES = "<string>", "<stdin>", "<console>", "<input>"
_HISTORY_LINES = 2000
_LONGEST_INPUT = 1 << 24  # bytes
_MOST_PARTS = 16  # of one statement that begin at the margin, as decorators and closing brackets do


def registered(code: CodeType) -> list[str]:
    """From 3.13, Python keeps what its prompts and `-c` compile."""
    return getattr(linecache, "_getlines_from_code", lambda code: [])(code)


def candidates(code: CodeType) -> Iterator[str]:
    """Texts that may have given `code`, the latest first."""
    yield "".join(registered(code))
    yield "".join(linecache.getlines(code.co_filename))
    if code.co_filename == "<string>":
        if sys.argv[:1] == ["-c"] and len(sys.orig_argv) > len(sys.argv):
            yield sys.orig_argv[-len(sys.argv)].removeprefix("-c")
        return
    with suppress(OSError, AttributeError, UnicodeDecodeError):  # which a terminal and a pipe give
        yield os.pread(0, min(os.fstat(0).st_size, _LONGEST_INPUT), 0).decode()
    yield from _statements(_history(), f"def {code.co_name}")


def _history() -> list[str]:
    readline = sys.modules.get("readline")
    count = readline.get_current_history_length() if readline else 0
    items = (readline and readline.get_history_item(at + 1) for at in range(max(count - _HISTORY_LINES, 0), count))
    return [line for item in items for line in (item or "").split("\n")]


def _statements(lines: list[str], wanted: str) -> Iterator[str]:
    """Each run of typed lines that holds `wanted`, and that may be one statement."""
    margins = [*(at for at, line in enumerate(lines) if line[:1].strip()), len(lines)]
    for number in reversed(range(len(margins) - 1)):
        if any(wanted in line for line in lines[margins[number] : margins[number + 1]]):
            for start in reversed(margins[max(number - _MOST_PARTS, 0) : number + 1]):
                for end in margins[number + 1 : number + _MOST_PARTS]:
                    yield "\n".join([*lines[start:end], ""])


class _Recording:
    """Stands in for a console's compiler, which keeps no text."""

    def __init__(self, compiler: Any, keep: Callable[[CodeType, str], None]) -> None:
        self._compiler, self._keep = compiler, keep

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiler, name)

    def __call__(self, source: str, *args: Any, **options: Any) -> CodeType | None:
        if code := self._compiler(source, *args, **options):
            self._keep(code, source)
        return code


def follow_consoles(keep: Callable[[CodeType, str], None]) -> None:
    """Tell `keep` of the statement that each `code.InteractiveConsole` is running, and of its later ones."""
    interpreter = getattr(sys.modules.get("code"), "InteractiveInterpreter", None)
    frame: Any = sys._getframe()
    while interpreter and frame:
        if frame.f_code is interpreter.runsource.__code__:
            names = frame.f_locals
            if type(names["self"].compile) is codeop.CommandCompiler and isinstance(names.get("code"), CodeType):
                keep(names["code"], names["source"])
                names["self"].compile = _Recording(names["self"].compile, keep)
        frame = frame.f_back
