"""The shapes that a function has met with one set of static arguments, and the templates that serve them.

A size is read at launch once a template has given the programs of two calls that differ in it.
"""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pytile import ir
from pytile.api.compiled import JITKernel
from pytile.api.dependencies import Dependencies
from pytile.api.launch_sizes.template import first_difference, gives, templated
from pytile.api.launch_sizes.uses import Uses
from pytile.api.launch_sizes.versions import Versions
from pytile.errors import CompileError, Error, Loc
from pytile.frontend import TensorSpec
from pytile.frontend.tracked import Need, Symbol, Tracker
from pytile.runtime.library import dense_strides
from pytile.target import Target

_REMEMBERED = 64  # templates, and constant programs to try new ones on
_MOST_TRIED = 6  # of those, on each
_MOST_STRIKES = 3  # templates that fail. The first may be due to a special case, such as an extent of 1
_UNSEEN = "computes something from it in Python, which pytile cannot follow"

Specs = Mapping[str, TensorSpec]


class Geometry(NamedTuple):
    """The unannotated arrays of a call. `numbers` has the extents of each, and its strides unless it is dense."""

    kinds: tuple[tuple[str, Hashable, int, bool], ...]  # the name, dtype, rank and density of each
    numbers: tuple[int, ...]

    @staticmethod
    def of(specs: Specs) -> Geometry:
        kinds, numbers = [], list[int]()
        for name, (shape, dtype, strides) in specs.items():
            axes = zip(shape, strides, dense_strides(shape))
            is_dense = 0 in shape or all(extent == 1 or stride == dense for extent, stride, dense in axes)
            kinds.append((name, dtype, len(shape), is_dense))
            numbers += shape if is_dense else (*shape, *strides)
        return Geometry(tuple(kinds), tuple(numbers))

    def names(self) -> list[str]:
        parts = (
            (name, part, rank) for name, _, rank, dense in self.kinds for part in ("shape", "strides")[: 2 - dense]
        )
        return [f"{name}.{part}[{axis}]" for name, part, rank in parts for axis in range(rank)]

    def specs(self, numbers: Iterable[int]) -> Specs:
        """Those of a call like this one with other numbers."""
        specs, rest = {}, iter(numbers)
        for name, dtype, rank, is_dense in self.kinds:
            shape = tuple(next(rest) for _ in range(rank))
            strides = dense_strides(shape) if is_dense else [next(rest) for _ in range(rank)]
            specs[name] = TensorSpec(shape, dtype, tuple(strides))  # type: ignore[arg-type]
        return specs


class _Witness(NamedTuple):
    numbers: tuple[int, ...]
    program: ir.Program
    reads: Dependencies


class Template(NamedTuple):
    """`program` lists none of the `positions`' sizes as its own, so that it compares with a constant one."""

    program: ir.Program
    positions: Mapping[ir.Var, tuple[int, ...]]  # of each size, among a call's numbers
    constants: Mapping[int, int]

    def sizes(self, numbers: Iterable[int]) -> dict[ir.Var, int]:
        listed = tuple(numbers)
        return {size: listed[at[0]] for size, at in self.positions.items()}

    def gives(self, numbers: tuple[int, ...], program: ir.Program) -> bool:
        is_like = all(numbers[at] == value for at, value in self.constants.items())
        return is_like and gives(self.program, self.sizes(numbers), program)


class Suggestion:
    """A trace in which each group of equal numbers is tracked. `needs` has the positions that must be constant."""

    def __init__(self, geometry: Geometry, groups: list[tuple[int, ...]], trace: Callable[[Specs], ir.Program]) -> None:
        tracker, numbers = Tracker(), list(geometry.numbers)
        self._numbers, self._names = geometry.numbers, geometry.names()
        self._groups = {Symbol(number): group for number, group in enumerate(groups)}
        self._values = {symbol: numbers[group[0]] for symbol, group in self._groups.items()}
        for symbol, group in self._groups.items():
            for at in group:
                numbers[at] = tracker.size(symbol, self._values[symbol])
        with tracker.running():
            self._program = trace(geometry.specs(numbers))
        self.needs = {at: need for symbol, need in tracker.needs.items() for at in self._groups[symbol]}

    def template(self, free: set[int]) -> Template:
        """With a size for each group that has a `free` position, and nothing that needs it."""
        groups = {s: g for s, g in self._groups.items() if not free.isdisjoint(g) and g[0] not in self.needs}
        sizes = {symbol: ir.Var(self._names[group[0]]) for symbol, group in groups.items()}
        taken = {at for group in groups.values() for at in group}
        constants = {at: value for at, value in enumerate(self._numbers) if at not in taken}
        positions = {sizes[symbol]: group for symbol, group in groups.items()}
        return Template(templated(self._program, self._values, sizes), positions, constants)


class History:
    """If the program `is_own`, pytile writes it, in one of several ways by the sizes. So no need is for good."""

    def __init__(self, first: Geometry, target: Target, is_own: bool = False) -> None:
        self._is_own, self._lock = is_own, threading.RLock()
        self._first, self._names, self._target = first.numbers, first.names(), target
        self._labels: list[Hashable] = list(first.numbers)  # equal where two numbers have always been equal
        self._varied: set[int] = set()
        self._tried: set[int] = set()  # those of them that a trace has tracked
        self._free: set[int] = set()
        self._needs: dict[int, Need] = {}
        self._strikes: Counter[int] = Counter()
        self._witnesses: deque[_Witness] = deque(maxlen=_REMEMBERED)
        self._templates: deque[tuple[Template, Versions]] = deque(maxlen=_REMEMBERED)

    def serve(
        self,
        kernel: JITKernel,
        geometry: Geometry,
        reads: Dependencies,
        trace: Callable[[Specs], ir.Program],
        is_lazy: bool = False,
    ) -> bool:
        """Have a new kernel share a version if it can, and lower that unless `is_lazy`. Say whether its code is new."""
        with self._lock:
            is_new = self._place(kernel, geometry, reads, trace, is_lazy)
        if not is_lazy:
            kernel._lower()
        return is_new

    def _place(
        self,
        kernel: JITKernel,
        geometry: Geometry,
        reads: Dependencies,
        trace: Callable[[Specs], ir.Program],
        is_lazy: bool,
    ) -> bool:
        numbers = geometry.numbers
        changed = {at for at, number in enumerate(numbers) if number != self._first[at]}
        if any(numbers[at] < 1 for at in changed | self._varied) or kernel._sized_tiles or kernel._always_wide:
            return True
        self._note(numbers, changed)
        if self._needs and self._witnesses and self._witnesses[0].reads.broken():  # it may now look at other sizes
            self._needs, self._strikes, self._tried = {}, Counter(), set()
        found = next((each for each in self._templates if each[0].gives(numbers, kernel._program)), None)
        if found := found or self._learn(kernel, geometry, trace):
            count = len(found[1].made)
            if self._share(kernel, numbers, *found, is_lazy):
                return len(found[1].made) > count
        kernel._notes = self._remarks(kernel._program, {})
        self._witnesses.appendleft(_Witness(numbers, kernel._program, reads))
        return True

    def _note(self, numbers: tuple[int, ...], changed: set[int]) -> None:
        labels: dict[Hashable, int] = {}
        self._labels = [labels.setdefault(pair, len(labels)) for pair in zip(self._labels, numbers)]
        self._varied |= changed

    def _is_constant(self, at: int) -> bool:
        return self._strikes[at] >= _MOST_STRIKES and not self._is_own

    def _need(self, positions: Iterable[int], need: Need, strikes: int = _MOST_STRIKES) -> None:
        for at in positions:
            self._needs[at] = need
            self._strikes[at] += strikes

    def _learn(
        self, kernel: JITKernel, geometry: Geometry, trace: Callable[[Specs], ir.Program]
    ) -> tuple[Template, Versions] | None:
        """A new template that gives this program and an earlier one."""
        numbers, program = geometry.numbers, kernel._program
        if self._varied.issubset(self._tried) and not self._able_witnesses(numbers):
            return None
        self._tried |= self._varied
        suggestion = self._suggestion(geometry, trace)
        template = self._confirmed(suggestion, numbers, program) if suggestion else None
        if template is None:
            return None
        sizes = tuple(template.positions)
        general = replace(template.program, sizes=(*program.sizes, *sizes), inferred=frozenset(s.name for s in sizes))
        make = partial(JITKernel, returns=kernel._returns, target=kernel._target, options=kernel._options, lazy=True)
        uses = Uses(general, template.sizes(numbers), self._is_own)
        self._templates.appendleft((template, Versions(uses, self._target, partial(make, device=kernel._device))))
        return self._templates[0]

    def _suggestion(self, geometry: Geometry, trace: Callable[[Specs], ir.Program]) -> Suggestion | None:
        groups: dict[Hashable, tuple[int, ...]] = {}
        for at in sorted(self._varied):
            groups[self._labels[at]] = (*groups.get(self._labels[at], ()), at)
        try:
            suggestion = Suggestion(geometry, list(groups.values()), trace)
        except Error as error:  # the same trace with plain ints has passed
            self._need(self._varied - self._free, Need(error.loc, _UNSEEN))
            return None
        widest = suggestion.template(self._varied)
        for size, need in Uses(widest.program, widest.sizes(geometry.numbers), self._is_own).needs().items():
            suggestion.needs.update(dict.fromkeys(widest.positions[size], need))
        for at, need in suggestion.needs.items():
            self._need([at], need)
        return suggestion

    def _confirmed(self, suggestion: Suggestion, numbers: tuple[int, ...], program: ir.Program) -> Template | None:
        """It has a size wherever a witness differs, and wherever one has before."""
        if self._is_own:  # so it hides no size in Python, and needs no witness
            template = suggestion.template(self._varied)
            return template if template.positions and template.gives(numbers, program) else None
        failures: list[tuple[set[int], Loc | None]] = []
        for witness, differing in self._able_witnesses(numbers)[:_MOST_TRIED]:
            if not differing.isdisjoint(suggestion.needs):
                continue
            template = suggestion.template(differing | {at for at in self._free if not self._is_constant(at)})
            calls = (numbers, program), (witness.numbers, witness.program)
            if wrong := next((call for call in calls if not template.gives(*call)), None):
                failures.append((differing, first_difference(template.program, template.sizes(wrong[0]), wrong[1])))
                continue
            self._free |= differing
            self._needs = {at: need for at, need in self._needs.items() if at not in differing}
            return template
        for differing, loc in failures[:1]:
            self._need(differing - self._free or differing, Need(loc, _UNSEEN), strikes=1)
        return None

    def _able_witnesses(self, numbers: tuple[int, ...]) -> list[tuple[_Witness, set[int]]]:
        """The constant programs, latest first, whose calls differ from this one only in what may be read at launch."""
        pairs = ((each, {at for at, n in enumerate(numbers) if n != each.numbers[at]}) for each in self._witnesses)
        able = ((each, differing) for each, differing in pairs if not any(map(self._is_constant, differing)))
        return [(each, differing) for each, differing in able if differing and not each.reads.broken()]

    def _share(
        self, kernel: JITKernel, numbers: tuple[int, ...], template: Template, versions: Versions, is_lazy: bool
    ) -> bool:
        launches = kernel._survey(self._target)  # which raises the errors that depend on sizes
        try:
            shared = versions.serving(template.sizes(numbers), launches)
            if shared and not versions.sums_alike(shared, kernel, template.sizes(numbers)):
                need = Need(kernel._program.loc, "sums floats, in an order that this value changes")
                self._need((at for group in template.positions.values() for at in group), need, strikes=0)
                return False
            if shared and not is_lazy:
                shared._lower()
            need = Need(kernel._program.loc, "has a launch whose threads depend on it")
        except CompileError as error:
            shared, need = None, Need(error.loc, f"cannot be compiled otherwise ({error.message})")
        if shared is None:
            self._templates.remove((template, versions))
            self._need((at for group in template.positions.values() for at in group), need)
            return False
        kernel._shared, kernel._notes = shared, self._remarks(kernel._program, template.positions)
        return True

    def _remarks(self, program: ir.Program, read: Mapping[ir.Var, tuple[int, ...]]) -> tuple[ir.Remark, ...]:
        def listed(positions: Iterable[int]) -> str:
            return " = ".join(f"`{self._names[at]}`" for at in positions)

        remarks = [ir.Remark("size-read", program.loc, f"{listed(group)} is read at launch") for group in read.values()]
        kept: dict[tuple[Hashable, Need], list[int]] = {}
        for at in sorted(self._needs.keys() - {at for group in read.values() for at in group}):
            kept.setdefault((self._labels[at], self._needs[at]), []).append(at)
        for (_, need), group in kept.items():
            text = f"{listed(group)} stays constant, so each new value compiles again: this line {need.text}"
            remarks.append(ir.Remark("size-constant", need.loc or program.loc, text, fallback=True))
        return tuple(remarks)
