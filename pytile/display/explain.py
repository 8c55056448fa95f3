"""The text of `kernel.explain()`: what each launch costs, and what the compiler chose for each line."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import PurePath

from pytile import ir
from pytile.backends.specialisation import Specialisation
from pytile.errors import BackendError, Loc
from pytile.irtools import printer, visit
from pytile.runtime import hostcode
from pytile.runtime.nvrtc import Resources


class Explanation(str):
    """Text that has just been printed, and that a prompt or a notebook therefore does not show again."""

    def __repr__(self) -> str:
        return f"<explanation of {self.splitlines()[0]}>"

    def _ipython_display_(self) -> None:
        """Show nothing."""


def explain(code: Specialisation, program: ir.Program, notes: Iterable[ir.Remark] = ()) -> Explanation:
    """`program` is what `code` was lowered from. It has the grids as the user wrote them. `notes` are more remarks."""
    lines = [f"{code.program.name} for {code.target.arch}{', with 64-bit indices' if code.variant.wide else ''}"]
    used, missing = resources(code)
    for kernel, launch in launches(code, program):
        function = launch.function
        lines += [
            "",
            f"launch {function.name} ({place(launch.loc)})",
            f"  threads        {function.threads}",
            f"  grid           {', '.join(map(printer.show, kernel.grid))}",
            f"  shared memory  {function.shared_bytes} bytes",
            *(_costs(used[function.name]) if used else [f"  registers      unknown: {missing}"]),
        ]
    for remarks in by_line((*notes, *code.remarks)):
        loc = remarks[0].loc
        lines += ["", f"{place(loc)}: {loc.text.strip()}" if loc else "in general:"]
        lines += dict.fromkeys(f"  {'fallback: ' if remark.fallback else ''}{remark.text}" for remark in remarks)
    return Explanation("\n".join(lines))


def launches(code: Specialisation, program: ir.Program) -> list[tuple[ir.Kernel, ir.Launch]]:
    """Each launch, after the block of `program` that it came from."""
    kernels = [stmt for stmt in visit.walk(program.body) if isinstance(stmt, ir.Kernel)]
    return list(zip(kernels, hostcode.launches(code.program), strict=True))


def resources(code: Specialisation) -> tuple[dict[str, Resources], str]:
    """ptxas's figures, or none and the reason."""
    try:
        return code.binary().resources(), ""
    except BackendError as error:
        return {}, error.message


def by_line(remarks: Iterable[ir.Remark]) -> list[list[ir.Remark]]:
    groups: dict[tuple[str, int], list[ir.Remark]] = {}
    for remark in remarks:
        groups.setdefault((remark.loc.file, remark.loc.line) if remark.loc else ("", 0), []).append(remark)
    return [groups[line] for line in sorted(groups)]


def _costs(used: Resources) -> list[str]:
    spills = (
        f"{used.spill_store_bytes} bytes stored, {used.spill_load_bytes} loaded; use smaller fragments, or more threads"
    )
    return [
        f"  registers      {used.registers} per thread",
        f"  spills         {spills if used.spill_store_bytes or used.spill_load_bytes else 'none'}",
        *([f"  stack          {used.stack_bytes} bytes per thread"] if used.stack_bytes else []),
        *(f"  warning        {warning}" for warning in used.warnings),
    ]


def place(loc: Loc | None) -> str:
    return f"{loc.cell or PurePath(loc.file).name}:{loc.line}" if loc else "no line"
