"""Cut down a program that the long run saved: `python -m tests.fuzz.shrink FILE [BACKEND]`.

Statements are deleted for as long as the failure stays of one kind. The first write of a buffer
goes only with its last use, so that what is left reads nothing uninitialised.
"""

import re
import sys
from pathlib import Path

from . import case
from .run import signature


def _failure(lines, backend):
    try:
        case.check("\n".join(lines) + "\n", backend)
    except Exception as error:
        return error
    return None


def _indent(line):
    return len(line) - len(line.lstrip())


def _end(lines, start):
    """Where the statement that starts on a line ends."""
    return next(n for n in range(start + 1, len(lines)) if _indent(lines[n]) <= _indent(lines[start]))


def _mentions(lines, name):
    return [n for n, line in enumerate(lines) if re.search(rf"\b{name}\b", line)]


def _may_delete(lines, start, end):
    if re.match(r"\s*w\d+ \+= 1", lines[start]):  # it ends a while loop
        return False
    for name in set(re.findall(r"\b[FSLG]\d+\b", "\n".join(lines[start:end]))):
        definition, *uses = _mentions(lines, name)
        if "T.alloc" not in lines[definition]:
            continue
        if uses and start <= uses[0] < end <= uses[-1]:
            return False
    return True


def _without_unused_parameters(lines):
    for name in re.findall(r"^    (\w+): T\.", "\n".join(lines), re.MULTILINE):
        if len(found := _mentions(lines, name)) == 2:
            lines = [line for n, line in enumerate(lines) if n not in found]
    unused = [name for name in re.findall(r"^(d\d+) =", "\n".join(lines), re.M) if len(_mentions(lines, name)) == 1]
    return [line for line in lines if line.split(" =")[0] not in unused]


def shrink(source, backend):
    """A smaller source, and its failure."""
    lines = [line for line in source.splitlines() if not line.startswith("#")]
    if (error := _failure(lines, backend)) is None:
        raise SystemExit("this program does not fail")
    size = None
    while size != len(lines):
        size = len(lines)
        body = range(lines.index("):") + 1, lines.index("ARGUMENTS = {") - 2)
        for start in reversed(body):
            if _indent(lines[start]) and _may_delete(lines, start, end := _end(lines, start)):
                shorter = lines[:start] + lines[end:]
                if (found := _failure(shorter, backend)) and signature(found) == signature(error):
                    lines, error = shorter, found
    tidy = _without_unused_parameters(lines)
    return "\n".join(tidy) + "\n", _failure(tidy, backend)


if __name__ == "__main__":
    shrunk, failure = shrink(Path(sys.argv[1]).read_text(), sys.argv[2] if len(sys.argv) > 2 else "emulate")
    print(shrunk + "".join(f"\n# {line}" for line in f"{type(failure).__name__}: {failure}".splitlines()))
