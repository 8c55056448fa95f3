"""Writing a Python function line by line."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_DEEPEST_INLINED = 10


class PySource:
    """The body of one function, and the objects that it names.

    Of what a user wrote, only the names of parameters are ever pasted into it. `mark` then keeps ours apart.
    """

    def __init__(self, mark: str = "") -> None:
        self._mark = mark
        self._lines: list[str] = []
        self._depth = 1
        self._namespace: dict[str, Any] = {}
        self._numbers = itertools.count()
        self._parameters: Sequence[str] = ()

    def fresh(self, prefix: str = "v") -> str:
        return f"{self._mark}{prefix}{next(self._numbers)}"

    def constant(self, value: object) -> str:
        """A name for `value`."""
        name = self.fresh("k")
        self._namespace[name] = value
        return name

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def assign(self, text: str) -> str:
        """A name for the present value of an expression."""
        name = self.fresh()
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        length = len(self._lines)
        yield
        if len(self._lines) == length:
            self.line("pass")
        self._depth -= 1

    def fits_among(self, names: Collection[str]) -> bool:
        """Whether it can be inlined where these are in use. Python limits how deep blocks nest."""
        if any(line.startswith("    " * _DEEPEST_INLINED) for line in self._lines):
            return False
        return set(re.findall(r"\w+", " ".join([*self._parameters, *self._lines]))).isdisjoint(names)

    def inline(self, callee: PySource, arguments: Sequence[str], refusal: object) -> None:
        """Print the body of a function with another mark, as that of a loop: `return refusal` becomes `break`."""
        names = "|".join(name for name, value in callee._namespace.items() if value is refusal)
        self._namespace.update(callee._namespace)
        for name, given in zip(callee._parameters, arguments, strict=True):
            self.line(f"{name} = {given}")
        for line in callee._lines:
            self.line(re.sub(f"return ({names})$", "break", line.removeprefix("    ")))

    def define(self, name: str, *parameters: str) -> Callable[..., Any]:
        text = "\n".join([f"def {name}({', '.join(parameters)}):", *(self._lines or ["    pass"])])
        exec(compile(text, f"<pytile {name}>", "exec"), self._namespace)
        self._parameters = parameters
        return self._namespace.pop(name)


def tuple_text(items: list[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
