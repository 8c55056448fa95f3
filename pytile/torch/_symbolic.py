"""Keep the extents of unannotated tensors symbolic in an operator's results, so that one graph serves them all.

A graph is not traced again for each size, so its formulas are tried on some other sizes first. Each kernel that the
operator later runs is held to them too.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from pytile import ir
from pytile.api.launch_sizes import Geometry, Specs, Suggestion, Template
from pytile.api.launch_sizes.template import value_of
from pytile.errors import CompileError, Error
from pytile.frontend import TensorSpec
from pytile.runtime import statics
from pytile.torch._kernels import Arguments, Kernel
from pytile.torch._schema import spec_of

_TRIALS = (lambda n: n + 1, lambda n: 2 * n, lambda n: 16 * n, lambda n: n // 2 or 1)


class _Promise(NamedTuple):
    statics: Hashable
    kinds: Hashable
    template: Template


class Shapes:
    """The symbolic shapes that torch has been given for one operator."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._promises: list[_Promise] = []

    def program(self, arguments: Arguments, specs: Arguments, constant: ir.Program) -> ir.Program:
        """The signature and results of `constant`, with sizes for those of the symbolic extents that may stay so."""
        geometry = self._geometry(specs)
        given = list(_numbers(geometry, arguments))
        groups: dict[int, tuple[int, ...]] = {}
        for at, number in enumerate(given):
            if isinstance(number, torch.SymInt) and number.node.hint and number.node.expr.free_symbols:
                groups[geometry.numbers[at]] = (*groups.get(geometry.numbers[at], ()), at)
        if not groups:
            return constant

        def trace(changed: Specs) -> ir.Program:
            return _outline(self._kernel.trace({**specs, **changed}))

        try:
            template = Suggestion(geometry, list(groups.values()), trace).template(set(range(len(given))))
        except Error:
            return constant
        tried = []
        for change, size in itertools.product(_TRIALS, template.positions):
            numbers = [change(n) if at in template.positions[size] else n for at, n in enumerate(geometry.numbers)]
            with suppress(Error):  # the function may refuse such a size
                tried.append((size, template.gives(tuple(numbers), trace(geometry.specs(numbers)))))
        if not template.gives(geometry.numbers, _outline(constant)) or set(tried) != {
            (s, True) for s in template.positions
        }:
            return constant
        for first, *others in template.positions.values():
            all(given[first] == given[at] for at in others)  # which torch makes a guard of its graph
        self._promises.append(_Promise(self._statics(specs), geometry.kinds, template))
        return template.program

    def check(self, arguments: Arguments, program: ir.Program) -> None:
        """Refuse a call whose results have other shapes than a graph may count on."""
        if not self._promises:
            return
        specs = {name: spec_of(value, name) for name, value in arguments.items()}
        geometry, key = self._geometry(specs), self._statics(specs)
        for template in (each.template for each in self._promises if each[:2] == (key, geometry.kinds)):
            sizes, numbers = template.sizes(geometry.numbers), geometry.numbers
            groups = [(sizes[size], group) for size, group in template.positions.items()]
            groups += [(value, (at,)) for at, value in template.constants.items()]
            if min(sizes.values(), default=0) < 2 or any(numbers[at] != n for n, group in groups for at in group):
                continue
            for promised, result in zip(template.program.results, program.results):
                pairs = zip(promised.shape, result.shape)
                if any(value_of(ours, sizes) not in (None, ir.static(theirs)) for ours, theirs in pairs):
                    raise CompileError(
                        f"the shape of `{result.name}` follows its arguments' in a way that torch.compile was not "
                        "told; annotate them, with T.const sizes",
                        program.loc,
                    )

    def _geometry(self, specs: Arguments) -> Geometry:
        typed = self._kernel.typed
        return Geometry.of({name: s for name, s in specs.items() if isinstance(s, TensorSpec) and name not in typed})

    def _statics(self, specs: Arguments) -> Hashable:
        """A typed tensor's shape counts, since it may give a T.const."""
        kernel = self._kernel
        kept = [name for name, value in specs.items() if name in kernel.typed or not isinstance(value, TensorSpec)]
        kept = [name for name in kept if name not in kernel.scalars]
        frozen = (spec if isinstance(spec := specs[name], TensorSpec) else statics.freeze(spec, name) for name in kept)
        return tuple(frozen)


def _numbers(geometry: Geometry, arguments: Arguments) -> Iterator[Any]:
    for name, _, _, is_dense in geometry.kinds:
        yield from arguments[name].shape if is_dense else (*arguments[name].shape, *arguments[name].stride())


def _outline(program: ir.Program) -> ir.Program:
    return replace(program, body=())
