"""Writing a Python function line by line."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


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

    def define(self, name: str, *parameters: str) -> Callable[..., Any]:
        text = "\n".join([f"def {name}({', '.join(parameters)}):", *(self._lines or ["    pass"])])
        exec(compile(text, f"<pytile {name}>", "exec"), self._namespace)
        return self._namespace.pop(name)


def tuple_text(items: list[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
