"""The generated Python that takes a call of a decorated function to its kernel.

    def add(a, b, block=1024):                                  # Python itself binds the arguments
        if type(block) is int and block == 1024 and <guards>:   # as in the last call
            <the kernel's first entry>                          # which returns, or falls through
        ...
        return resolve(a, b, block)

A function whose calls go back and forth among shapes has a switch before that, which finds the shortcut by them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytile.api.compiled import JITKernel
from pytile.api.dependencies import Dependencies
from pytile.errors import Error
from pytile.frontend import KernelFunction
from pytile.runtime import dynamo, statics
from pytile.runtime.fastpath import MISS
from pytile.runtime.pysource import PySource, tuple_text
from pytile.support import tracebacks

ARRAY = object()  # stands for any array among the static arguments

Dispatch = Callable[..., Any]


@dataclass(eq=False)
class Match:
    """A kernel, the positions of its arguments among the function's, and what other calls must share to use it."""

    front: KernelFunction
    kernel: JITKernel
    positions: tuple[int, ...]
    reads: Dependencies
    examples: Mapping[str, object]  # the static arguments
    keys: Mapping[str, Hashable]  # theirs, or `ARRAY`
    dispatch: Dispatch | None = None
    has_entry: bool = False  # whether the kernel had, when `dispatch` was printed

    def print_shortcut(self, source: PySource) -> None:
        """Print code that serves a call with this kernel if it can, and else falls through."""
        constant, names = source.constant, list(self.front.signature.parameters)
        arguments, entries = [names[at] for at in self.positions], self.kernel._entries
        conditions = [self._condition(name, source) for name in self.keys]
        first = None if self.front.is_factory or not entries else vars(entries[0])["source"]
        if first and first.fits_among(names):
            checked = set(arguments).difference(self.examples)  # by the entry
            tests = [test for test, name in zip(conditions, self.keys) if name not in checked]
            with source.block("try"):
                is_like = source.assign(" and ".join([*tests, self.reads.test(source)]))
            with source.block("except Exception"):
                source.line(f"{is_like} = False")
            with source.block(f"while {is_like}"):
                source.inline(first, arguments, MISS)
        with source.block(f"if {' and '.join([*conditions, f'{constant(self.reads)}.untouched()'])}"):
            if self.front.is_factory:
                source.line(f"return {constant(self.kernel)}")
                return
            entry, result = source.fresh(), source.fresh()
            with source.block(f"for {entry} in {constant(entries)}"):
                source.line(f"{result} = {entry}({', '.join(arguments)})")
                source.line(f"if {result} is not {constant(MISS)}: return {result}")

    def _condition(self, name: str, source: PySource) -> str:
        constant, key, example = source.constant, self.keys[name], self.examples.get(name)
        if key is ARRAY:
            return f"{name} is not None"  # the kernel's entries check the rest
        same_type = f"{constant(type)}({name}) is {constant(type(example))}"
        if type(example) in statics.PLAIN or (type(example) is float and example):
            return f"{same_type} and {name} == {constant(example)}"
        return f"{same_type} and {{{constant(statics.freeze)}({name}, {constant(name)})}} == {constant({key})}"


def dispatcher(front: KernelFunction, shortcut: Callable[[PySource], None], otherwise: Dispatch) -> Dispatch:
    """A function that leaves the binding of arguments to Python, and first tries what `shortcut` prints."""
    parameters = front.signature.parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty, default=p.empty) for p in parameters])
    source = PySource("_pytile_")
    with source.block("try"):
        shortcut(source)
        source.line(f"return {source.constant(otherwise)}({', '.join(front.signature.parameters)})")
    with source.block(f"except {source.constant(Error)} as {(caught := source.fresh())}"):
        source.line(f"{source.constant(tracebacks.trim)}({caught})")
        source.line("raise")
    dispatch = source.define("dispatch", str(bare)[1:-1])
    optional = [p for p in parameters if p.default is not p.empty]
    dispatch.__defaults__ = tuple(p.default for p in optional if p.kind is not p.KEYWORD_ONLY)
    dispatch.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is p.KEYWORD_ONLY}
    dispatch.__qualname__ = front.name
    return dynamo.opaque(dispatch)


class Switch:
    """Finds a shortcut by the shapes of the `arrays`. That is only a guess, which the shortcut then checks."""

    def __init__(self, front: KernelFunction, arrays: Sequence[str], otherwise: Dispatch) -> None:
        self.table: dict[Hashable, Dispatch] = {}
        self._positions = [list(front.signature.parameters).index(name) for name in arrays]
        spelt: dict[object, str] = {inspect.Parameter.VAR_POSITIONAL: "*{0}", inspect.Parameter.VAR_KEYWORD: "**{0}"}
        spelt[inspect.Parameter.KEYWORD_ONLY] = "{0}={0}"
        passed = ", ".join(spelt.get(p.kind, "{0}").format(p.name) for p in front.signature.parameters.values())

        def print_lookup(source: PySource) -> None:
            with source.block("try"):
                found = source.assign(f"{source.constant(self.table)}[{tuple_text([f'{a}.shape' for a in arrays])}]")
            with source.block("except Exception"):
                source.line("pass")
            with source.block("else"):
                source.line(f"return {found}({passed})")

        self.dispatch = dispatcher(front, print_lookup, otherwise)

    def learn(self, values: Sequence[Any], dispatch: Dispatch) -> bool:
        """Say whether it could: an array may have been None, or have a shape of symbols."""
        try:
            self.table[tuple([values[at].shape for at in self._positions])] = dispatch
        except (AttributeError, TypeError):
            return False
        return True
