"""`pytile.from_source`: kernels whose text is a string."""

from __future__ import annotations

import hashlib
import linecache
import sys
import textwrap
from collections.abc import Mapping
from types import ModuleType

import pytile.language as T
from pytile.errors import CompileError, Loc
from pytile.frontend import imported
from pytile.support.tracebacks import entry_point


@entry_point
def from_source(text: str, names: Mapping[str, object] | None = None) -> ModuleType:
    """Run Python source as a new module, and return that. Unlike `exec`, this keeps the text, which a kernel needs.

    The module starts with `pytile`, `T` and the `names`. An indentation that all the lines share is dropped.
    Errors show the lines of the text. It runs with all the rights of any other code, so it must be trusted.
    """
    if not isinstance(text, str):
        raise CompileError(f"pytile.from_source takes the text of a module, not a {type(text).__name__}")
    if not (names is None or (isinstance(names, Mapping) and all(isinstance(name, str) for name in names))):
        raise CompileError("the `names` of pytile.from_source must be a dict from names to their values")
    text = textwrap.dedent(text.replace("\r\n", "\n").replace("\r", "\n"))
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]  # the same in each run, for the disk cache
    file, lines = f"<source {digest}>", imported.lines_of(text)
    linecache.cache[file] = len(text), None, lines, file
    try:
        code = compile(text, file, "exec", dont_inherit=True)
    except SyntaxError as error:
        line = min(max(error.lineno or 1, 1), len(lines))
        column = max((error.offset or 0) - 1, 0)
        loc = Loc(file, line, lines[line - 1].rstrip("\n"), column, column + bool(error.offset))
        raise CompileError(f"{type(error).__name__}: {error.msg}", loc) from None
    except ValueError as error:  # a null character, or half of a surrogate pair
        raise CompileError(f"this text is not Python source: {error}") from None
    imported.keep(code, imported.Text(lines, is_sure=True))
    module = ModuleType(f"source_{digest}")
    vars(module).update({"pytile": sys.modules["pytile"], "T": T, **(names or {})})
    exec(code, vars(module))
    return module
