"""Replace the `asm` statements of preprocessed CUDA C by C++ that the emulator can run.

    asm("mul.hi.u32 %0, %1, 3;" : "=r"(d) : "r"(a));    ->    [&] { u64 _0 = 0, _1 = in(a); _0 = ...; out(d, _0); }();

A statement that `ptx` cannot translate becomes a fault, so it is in the way only if a thread reaches it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from pytile.cpu import ptx

_TOKEN = re.compile(
    r"""(?P<marker> ^\#[^\n]* )
      | (?P<raw> \bR"(?P<fence>\w*)\((?P<inside>.*?)\)(?P=fence)" )
      | (?P<string> "(?:\\.|[^"\\\n])*" )
      | \b\d[\w']* | '(?:\\.|[^'\\\n])+'
      | (?P<asm> \b(?:asm|__asm|__asm__)\b [\s\w]* (?=\() )
      | (?P<sign> [():,?] )""",
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)
_OPERAND = re.compile(r'\s*(?:\[\s*(\w+)\s*\])?\s*"([^"]*)"\s*(\(.*\))\s*', re.DOTALL)
_MARKER = re.compile(r"^#.*", re.MULTILINE)


def translate(source: str) -> str:
    """Each line keeps its number."""
    pieces, done, tokens = [], 0, _TOKEN.finditer(source)
    for token in tokens:
        if token["asm"] and (statement := _sections(source, tokens)):
            sections, end = statement
            lines = source[token.start() : end].split("\n")[1:]
            pieces += [source[done : token.start()], _statement(*sections)]
            pieces += [f"\n{line}" if line.startswith("#") else "\n" for line in lines]
            done = end
    return "".join([*pieces, source[done:]])


def _sections(source: str, tokens: Iterator[re.Match[str]]) -> tuple[list[list[str]], int] | None:
    """The items between the colons of the parenthesis that opens next, and where it ends."""
    sections: list[list[str]] = [[]]
    depth = start = 0
    for token in tokens:
        sign = token["sign"]
        if depth == 1 and sign in (":", ",", ")"):
            if item := _MARKER.sub("", source[start : token.start()]).strip():
                sections[-1].append(item)
            sections += [[]] * (sign == ":")
            start = token.end()
        elif depth == 0:
            start = token.end()
        depth += (sign == "(") - (sign == ")")
        if depth == 0:
            return sections, token.end()
    return None


def _statement(template: list[str], outputs: list[str] = [], inputs: list[str] = [], *_: list[str]) -> str:  # noqa: B006
    text, before, after = "".join(map(_text, _TOKEN.finditer(" ".join(template)))), [], []
    try:
        for number, item in enumerate([*outputs, *inputs]):
            if not (operand := _OPERAND.fullmatch(item)):
                raise ptx.Unknown(f"the operand {item}")
            name, constraint, value = operand[1], operand[2], operand[3].replace("\n", " ")
            text = text.replace(f"%[{name}]", f"%{number}") if name else text
            if number < len(outputs):
                before.append(f"auto& pt_output{number} = {value};")
                after.append(f"pt::ptx::out(pt_output{number}, pt_{number});")
                value = "(0)" if constraint.startswith("=") else f"(pt_output{number})"
            before.append(f"pt::u64 pt_{number} = pt::ptx::in({value});")
        code = ptx.translate(text, len(outputs) + len(inputs))
    except ptx.Unknown as unknown:
        cure = "run it on a GPU, or give the emulator plain C++ under `#ifndef __CUDACC__`"
        return f"pt::fail({json.dumps(f'the emulator does not know {unknown}; {cure}')})"
    return f"[&] {{ {' '.join(before)} {{ using namespace pt::ptx; {code} }} {' '.join(after)} }}()"


def _text(token: re.Match[str]) -> str:
    if token["string"]:
        return token["string"][1:-1].encode("latin-1", "replace").decode("unicode_escape")
    return token["inside"] or ""
