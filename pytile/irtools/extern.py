"""Programs that hold the user's own CUDA C: where they can run, and whose fault a compiler's complaint is."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from pytile import ir
from pytile.errors import CompileError, InternalError, Loc
from pytile.irtools import visit

# NVRTC's, and that of g++ or clang.
_PLACES = re.compile(r"^(?:(.+)\((\d+)\): (?:catastrophic )?error|(.+?):(\d+):(?:\d+:)? (?:fatal )?error)", re.M)
_MAX_LOG_LINES = 24


def calls(program: ir.Program) -> list[ir.Extern]:
    """Before or after lowering."""
    stmts = list(visit.walk(program.body))
    stmts += visit.walk(inner for stmt in stmts if isinstance(stmt, ir.Launch) for inner in stmt.function.body)
    return [stmt for stmt in stmts if isinstance(stmt, ir.Extern)]


@contextmanager
def blaming_user(program: ir.Program, complaint: str) -> Iterator[None]:
    """Show a compiler's refusal as the user's error, if any of what it compiled is theirs."""
    try:
        yield
    except InternalError as error:
        if not program.sources and not calls(program):
            raise
        log = error.message.partition("\n")[2].strip()
        lines = [line for line in log.splitlines() if line.strip()][:_MAX_LOG_LINES]
        raise CompileError("\n".join([complaint, *lines]), _locate(log, program)) from None


def _locate(log: str, program: ir.Program) -> Loc | None:
    """The line of the first error that is in the user's code, or else where that code comes in."""
    known = {(call.loc.file, call.loc.line): call.loc for call in reversed(calls(program)) if call.loc}
    for text, start, _ in program.sources:
        for number, line in enumerate(text.split("\n"), start.line):
            known[start.file, number] = Loc(start.file, number, line)
    places = ((match[1] or match[3], int(match[2] or match[4])) for match in _PLACES.finditer(log))
    fallback = program.sources[0].loc if program.sources else calls(program)[0].loc
    return next((known[place] for place in places if place in known), fallback)
