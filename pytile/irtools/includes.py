"""Put the text of the files that the user's C includes in their place.

The compilers then read no file of the user's, and whatever looks at a source sees all of it: the keys of the caches,
the search for barriers and built-in indices, and the location of errors.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytile import ir
from pytile.errors import CompileError, Loc

# NVRTC has no such files, and the bundled headers stand in for them.
_SUPPLIED = re.compile(
    r"""cuda(_fp16|_bf16|_fp8|_fp4|_runtime|_runtime_api)?\.h | (vector_(types|functions)|math_constants)\.h
      | device_(functions|launch_parameters)\.h | (std(int|def|io|lib)|math|assert|float|limits|string)\.h
      | (cuda/std/)?c(std(int|def|io|lib)|math|assert|float|limits|string) | (cuda/std/)?type_traits
      | cutlass/(half|bfloat16|float8|numeric_types)\.h | tl_templates/cuda/\w+\.h""",
    re.VERBOSE,
)
_INCLUDE = re.compile(
    r'/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"|^[ \t]*#[ \t]*include[ \t]*(?P<quote>[<"])(?P<name>[^>"\n]+)[>"]',
    re.M | re.S,
)
_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.M)
_MAX_CHARACTERS = 1 << 24


def without_supplied(text: str) -> str:
    return _INCLUDE.sub(lambda found: "" if _SUPPLIED.fullmatch(found["name"] or "") else found[0], text)


def resolved(sources: Sequence[ir.Source], first: Sequence[str], folders: Sequence[str], loc: Loc) -> list[ir.Source]:
    """The files that are to come `first`, and the sources, each cut at the includes that `folders` have.

    One that is not found stays, since a condition may leave it out. If none does, the compiler says so at its line.
    """
    numbers: dict[Path, int] = {}
    size = 0

    def of_file(path: Path, loc: Loc, around: tuple[Path, ...]) -> Iterator[ir.Source]:
        nonlocal size
        try:
            text = path.read_text(encoding="utf-8-sig", errors="replace").replace("\0", " ")
        except OSError as error:
            raise CompileError(f"the included file cannot be read: {error}", loc) from None
        if (size := size + len(text)) > _MAX_CHARACTERS:
            raise CompileError(f"the included files come to more than {_MAX_CHARACTERS:,} characters", loc)
        text, is_once = _ONCE.subn("", text)
        guard, start = f"PT_INCLUDED_{numbers.setdefault(path, len(numbers))}", Loc(str(path), 1)
        yield from [ir.Source(f"#ifndef {guard}\n#define {guard}", start, loc)] * bool(is_once)
        yield from pieces(ir.Source(text, start, loc), (*around, path))
        yield from [ir.Source("#endif", start, loc)] * bool(is_once)

    def pieces(source: ir.Source, around: tuple[Path, ...]) -> Iterator[ir.Source]:
        text, start, loc = source
        done = 0
        for found in _INCLUDE.finditer(text):
            near = [Path(start.file).parent, Path()] if found["quote"] == '"' else []
            if found["name"] and (path := _find(found["name"], [*near, *folders])):
                yield ir.Source(
                    text[done : found.start()], Loc(start.file, start.line + text.count("\n", 0, done)), loc
                )
                yield from () if path in around else of_file(path, loc, around)
                done = found.end()
        rest = Loc(start.file, start.line + text.count("\n", 0, done))
        yield ir.Source(text[done:], rest, loc) if done else source

    result: list[ir.Source] = []
    for name in first:
        if path := _find(name, [Path(), *folders]):
            result += of_file(path, loc, ())
        elif not _is_supplied(name):
            raise CompileError(f"-include names {name!r}, which is neither here nor in a folder of -I", loc)
    return [*result, *(piece for source in sources for piece in pieces(source, ()))]


def _is_supplied(name: str) -> bool:
    return bool(_SUPPLIED.fullmatch(name) or _SUPPLIED.fullmatch(name.rpartition("/include/")[2]))


def _find(name: str, folders: Sequence[Path | str]) -> Path | None:
    paths = () if _is_supplied(name) else (Path(folder, name) for folder in folders)
    return next((path.resolve() for path in paths if path.is_file()), None)
