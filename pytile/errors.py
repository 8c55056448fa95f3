"""Source locations, and the errors that point at them."""

from __future__ import annotations

import copyreg
import importlib
import sys
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Loc:
    """A place in the user's source. Columns count characters of `text`; both 0 means the whole line."""

    file: str
    line: int
    text: str = ""
    column: int = 0
    end_column: int = 0

    @property
    def cell(self) -> str:
        """What IPython calls the cell that `file` stands for, such as "In[3]"; "" for a real file."""
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        name = getattr(getattr(shell, "compile", None), "format_code_name", lambda file: None)(self.file)
        return name[1] if name else ""

    def render(self) -> str:
        """The location as a traceback shows it: file, line, source text and carets."""
        lines = [f"  Cell {self.cell}, line {self.line}" if self.cell else f'  File "{self.file}", line {self.line}']
        code = self.text.strip()
        if code:
            lines.append(f"    {code}")
            start = max(self.column - (len(self.text) - len(self.text.lstrip())), 0)
            width = min(self.end_column - self.column, len(code) - start)
            if width > 0:
                lines.append("    " + " " * start + "^" * width)
        return "\n".join(lines)


class Unexported(type):
    """The metaclass of an error for pytile's own use, which users see under the name of its first base."""

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        cls._home = cls.__module__, name
        cls.__module__, cls.__name__, cls.__qualname__ = "pytile", bases[0].__name__, bases[0].__name__


def _class_at(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


copyreg.pickle(Unexported, lambda cls: (_class_at, cls._home))  # a worker's errors are pickled


class Error(Exception):
    """Base of everything that pytile raises. `loc` is the user's line, where there is one."""

    __module__ = "pytile"

    def __init__(self, message: str, loc: Loc | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.loc = loc

    def __str__(self) -> str:
        return self.message if self.loc is None else f"{self.message}\n{self.loc.render()}"


class CompileError(Error):
    """The program is not valid, or is past a limit of the target."""

    __module__ = "pytile"


class FailedCheck(CompileError, AssertionError, ValueError, metaclass=Unexported):
    """An assertion is false, or a size is out of range, while tracing."""


class ArgumentError(Error):
    """A call does not match the kernel's signature. Nothing has been written."""

    __module__ = "pytile"


class KernelFault(Error):
    """A running kernel did something undefined, or failed an assertion."""

    __module__ = "pytile"


class BackendError(Error):
    """The driver, NVRTC or the host's C++ compiler is missing or has failed."""

    __module__ = "pytile"


class ExportError(Error):
    """An export cannot be written, or is damaged or of a newer format."""

    __module__ = "pytile"


class InternalError(Error):
    """A bug in pytile itself."""

    __module__ = "pytile"
