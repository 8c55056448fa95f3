"""Generated CUDA as highlighted HTML, with the Python line in place of each `#line`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from pytile import codegen
from pytile.display import explain
from pytile.errors import Loc

MAX_LINES, MAX_COLUMNS = 600, 400
_DIRECTIVE = re.compile(r'#line (\d+)(?: (".*"))?')


def listing(source: str, locs: Iterable[Loc]) -> tuple[str, int]:
    """The HTML, and the number of lines of CUDA in all."""
    known = {(loc.file, loc.line): loc for loc in locs}
    lines, notes, file = list[str](), dict[int, Loc](), ""
    for line in codegen.without_repeated_lines(source).rstrip().split("\n"):
        if directive := _DIRECTIVE.fullmatch(line):
            file = ast.literal_eval(f"b{directive[2]}").decode(errors="replace") if directive[2] else file
            if loc := known.get((file, int(directive[1]))):
                notes[len(lines)] = loc
        else:
            lines.append(line if len(line) <= MAX_COLUMNS else f"{line[:MAX_COLUMNS]} ...")
    rows = _annotated(lines[:MAX_LINES], notes)
    if len(lines) > MAX_LINES:
        rows.append(f"<em>{len(lines) - MAX_LINES:,} more lines; get_kernel_source() has them all</em>")
    return f'<div class="pytile-source">{"".join(rows)}</div>', len(lines)


def _annotated(lines: list[str], notes: Mapping[int, Loc]) -> list[str]:
    rows, shown, wanted = [], None, None
    for number, (line, coloured) in enumerate(zip(lines, _highlighted(lines))):
        wanted = notes.get(number, wanted)
        if wanted is not shown and wanted is not None and line.strip() not in ("", "}", "};"):
            indent, shown = " " * (len(line) - len(line.lstrip())), wanted
            rows.append(f"<em>{indent}{escape(f'// {explain.place(wanted)}  {wanted.text.strip()[:160]}')}</em>")
        rows.append(f"{coloured}\n")
    return rows


def _highlighted(lines: list[str]) -> list[str]:
    try:  # IPython depends on Pygments, so a notebook has it
        from pygments.lexers import CudaLexer
    except ImportError:
        return list(map(escape, lines))
    rows, previous = [""], ""
    for token, text in CudaLexer(stripnl=False).get_tokens("\n".join(lines)):
        kind, previous = _kind(token, text, previous), previous[-3:] + text
        for number, piece in enumerate(text.split("\n")):
            rows += [""] * (number > 0)
            rows[-1] += f'<span class="pytile-{kind}">{escape(piece)}</span>' if kind and piece else escape(piece)
    return rows


def _kind(token: Any, text: str, previous: str) -> str:
    if "Name" in tuple(token):
        return "f" if text == "pt" or previous.endswith("::") else ""
    kinds = {"Type": "t", "Keyword": "k", "Preproc": "k", "Number": "n", "String": "s", "PreprocFile": "s"}
    return next((kind for name, kind in kinds.items() if name in tuple(token)), "")
