"""Writing a C function line by line: its names, its strings, and stand-ins for its values.

Of what a user wrote, letters and digits go into names, behind a prefix of ours. All else is only ever in a string.
"""

from __future__ import annotations

import itertools
import re
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError, Error
from pytile.runtime.terms import Symbol

_MARK = f"<{secrets.token_hex(16)}>"  # around a C value in a Python message. No user's text holds it
_STRING = re.compile(r'"(?:\\.|[^"\\])*"')
_NAME = re.compile(r"\bv\d+\w*")
_ESCAPES = {ord('"'): '\\"', ord("\\"): "\\\\", ord("?"): "\\?", ord("\n"): "\\n", 0: "\\\\0"}  # ? begins trigraphs


def string(text: str) -> str:
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(_ESCAPES.get(n) or (chr(n) if 32 <= n < 127 else f"\\{n:03o}") for n in data) + '"'


def integer(value: int) -> str:
    """A literal of the int64_t that holds the value."""
    return "INT64_MIN" if (held := dtypes.int64.wrap(value)) == dtypes.int64.min else str(held)


def formatted(message: str) -> str:
    """The arguments of a printf, for a text that may have been made with `Shown` values."""
    pieces = message.split(_MARK)
    values = [piece.partition(" ") for piece in pieces[1::2]]
    pieces[::2] = [piece.replace("%", "%%") for piece in pieces[::2]]
    pieces[1::2] = [conversion for conversion, _, _ in values]
    return ", ".join([string("".join(pieces)), *(value for _, _, value in values)])


class Shown:
    """A C value in a message. Python formats it as it would a number, even inside a tuple."""

    def __init__(self, conversion: str, value: str) -> None:
        self._shown = f"{_MARK}{conversion} {value}{_MARK}"

    def __repr__(self) -> str:
        return self._shown

    @staticmethod
    def of(value: str, dtype: DType) -> Shown:
        if dtype is dtypes.bool_:
            return Shown("%s", f'{value} ? "True" : "False"')
        if dtype is dtypes.uint64:
            return Shown("%llu", f"(unsigned long long){value}")
        return Shown("%g", value) if dtype.is_float else Shown("%lld", f"(long long){value}")


class CTerm(Shown, Symbol):
    """What `checks` is given for an int64_t or a condition. Products stop at the ends of that type."""

    def __init__(self, text: str) -> None:
        super().__init__("%lld", f"(long long){text}")
        self.text = text

    def _with(self, operator: str, other: Any) -> CTerm:
        return CTerm(f"({self.text} {operator} {spelt(other)})")

    def __sub__(self, other: Any) -> CTerm:
        return self._with("-", other)

    def __mul__(self, other: Any) -> CTerm:
        return self if spelt(other) == "1" else CTerm(f"pt_times({self.text}, {spelt(other)})")

    def __or__(self, other: Any) -> Any:
        return self._with("||", other) if isinstance(other, CTerm) else other or self

    __rmul__, __ror__ = __mul__, __or__

    def __eq__(self, other: Any) -> Any:
        return self.text == spelt(other) or self._with("==", other)

    def __ge__(self, bound: int) -> Any:
        return bound <= dtypes.int64.min or self._with(">=", bound)

    def __le__(self, bound: int) -> Any:
        return bound >= dtypes.int64.max or self._with("<=", bound)

    def __gt__(self, bound: int) -> Any:
        return self._with(">", bound)

    def __lt__(self, bound: int) -> Any:
        return self._with("<", bound)

    def negated(self) -> CTerm:
        return CTerm(f"(!{self.text})")

    def is_multiple_of(self, step: int) -> Any:
        return step == 1 or self._with("%", step) == 0

    def is_between(self, low: Any, high: Any) -> CTerm:
        return (self > low)._with("&&", self < high)


def spelt(value: Any) -> str:
    return value.text if isinstance(value, CTerm) else integer(int(value))


def every(conditions: Any) -> str:
    return " && ".join(dict.fromkeys(spelt(each) for each in conditions if each is not True)) or "1"


class CSource:
    """The body of a function that has a `call`, and returns a status."""

    def __init__(self) -> None:
        self._lines: list[tuple[int, str, str]] = []  # the depth, the text, and the constant that it declares
        self._numbers = itertools.count()
        self._known: list[dict[object, str]] = [{}]

    def fresh(self, hint: str = "") -> str:
        return "_".join([f"v{next(self._numbers)}", *re.findall("[A-Za-z0-9]+", hint[:32])])

    def line(self, text: str, declared: str = "") -> None:
        self._lines.append((len(self._known), text, declared))

    def constant(self, c_type: str, value: str, hint: str = "") -> str:
        """A name for the present value of an expression. A trailing `[]` on the type makes an array."""
        name, element = self.fresh(hint), c_type.removesuffix("[]")
        self.line(f"{element} const {name}{c_type[len(element) :]} = {value};", name)
        return name

    @property
    def known(self) -> dict[object, str]:
        """Whatever the caller notes here is forgotten at the end of the block."""
        return self._known[-1]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._known.append(dict(self.known))
        yield
        self._known.pop()
        self.line("}")

    def refuse(self, condition: str, error: Exception) -> None:
        """If the condition holds, return what stands for Python's error. Any but pytile's asks for 64-bit indices."""
        status = "PYTILE_BAD_ARGUMENT" if isinstance(error, ArgumentError) else "PYTILE_ASSERTION_FAILED"
        outcome = f"pt_fail(call->error, {status}, {formatted(str(error))})"
        text = f"return {outcome if isinstance(error, Error) else 'PT_NEEDS_WIDE'};"
        self.line(text if condition == "1" else f"if ({condition}) {text}")

    def text(self, header: str) -> str:
        """The function, without the constants that nothing uses, of which compilers would warn."""
        kept, used = [], Counter[str]()
        for depth, line, declared in reversed(self._lines):
            if declared and not used[declared]:
                if "&overflow" not in line:
                    continue
                line = f"(void){line.partition(' = ')[2]}"
            used.update(_NAME.findall(_STRING.sub("", line)))
            kept.append("    " * depth + line)
        idle = [f"    (void){name};" for name in _NAME.findall(header) if not used[name]]
        return "\n".join([f"{header} {{", *idle, *reversed(kept), "}", ""])
