"""`PYTILE_DUMP_IR`: print a kernel's IR to stderr after some passes, each with the results that it provides."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence

from pytile.errors import CompileError
from pytile.ir import Body
from pytile.irtools.printer import Printer
from pytile.lower.context import KernelConfig
from pytile.lower.passes import Step

INPUT = "input"  # stands for the front end


def wanted(steps: Sequence[Step]) -> set[str]:
    """The passes after which to print. The variable names passes, stages, `input` or `all`, with commas between."""
    if not (asked := os.environ.get("PYTILE_DUMP_IR", "").replace(",", " ").split()):
        return set()
    names = [INPUT, *(step.contract.name for step in steps)]
    meanings = {name: [name] for name in names} | {step.stage: [step.contract.name] for step in steps} | {"all": names}
    if unknown := [name for name in asked if name not in meanings]:
        raise CompileError(f"PYTILE_DUMP_IR names `{unknown[0]}`; choose among {', '.join(meanings)}")
    return {name for each in asked for name in meanings[each]}


def dump(config: KernelConfig, after: str, body: Body, results: Mapping[str, object]) -> None:
    printer = Printer(config.origins)
    lines = [f"# ---- {config.kernel.name}: {'' if after == INPUT else 'after '}{after}", *printer.block(body)]
    for name, result in results.items():
        if isinstance(result, Mapping):
            lines += [f"# {name}[{printer.value(key)}] = {printer.value(item)}" for key, item in result.items()]
        elif result:
            lines.append(f"# {name} = {printer.value(result)}")
    print(*lines, sep="\n", file=sys.stderr)
