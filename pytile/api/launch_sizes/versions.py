"""The kernels that one template is compiled to.

With constant sizes, lowering suits the code to the grid and to alignment. A version makes the same choices for a class
of sizes. Those that could change a result's last bits always get a version of their own: the threads of a launch, and
the alignment of what is summed. Those for speed alone get one while the template has under `MOST_VERSIONS`: for a
kernel with loops, the blocks that an SM gets, which decide its stages and registers; for one without, whether its tiles
are whole, since their guards would hold up its few loads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from pytile import ir, lower
from pytile.api.compiled import JITKernel
from pytile.api.launch_sizes.template import Sizes, value_of
from pytile.api.launch_sizes.uses import Uses
from pytile.core.options import Variant
from pytile.ir import Expr, Var
from pytile.irtools import visit
from pytile.lower.sizing import layouts_of
from pytile.target import MAX_GRID_YZ, VECTOR_BYTES, Target

MOST_VERSIONS = 3
_MANY, _TYPICAL_OF_MANY = 3, 8  # blocks on an SM: from which on grids share a version, and the fewest that it suits


class _Exact(NamedTuple):
    """What a call shares with every call on its version."""

    threads: tuple[int, ...]
    divisors: tuple[int, ...]  # of the holes that decide alignment
    is_held: bool  # by the y and z of CUDA's grid


class _Version(NamedTuple):
    exact: _Exact
    crowding: tuple[int, ...]  # the blocks on an SM that each launch was compiled for
    units: Mapping[Var, int]  # which must divide the sizes
    kernel: JITKernel


class Versions:
    """`make` gives a kernel that is not lowered yet."""

    def __init__(self, uses: Uses, target: Target, make: Callable[[ir.Program], JITKernel]) -> None:
        self._template, self._target, self._make = uses.template, target, make
        self._skews, self._tiles, self._sums_floats = uses.skews(), uses.tiles(), uses.sums_floats
        self._sizes = tuple(uses.sizes)
        self._has_loops = any(isinstance(stmt, ir.For) and stmt.kind == "serial" for stmt in uses.stmts)
        kernels = [stmt for stmt in uses.stmts if isinstance(stmt, ir.Kernel) and len(stmt.grid) > 1]
        extents = (extent for kernel in kernels for extent in kernel.grid)
        self._extents = [each for each in extents if each.variables and uses.sizes.keys() >= each.variables]
        self._compares_layouts = uses.sums_floats and uses.reaches_lanes()
        self._layouts: dict[tuple[JITKernel, Variant], list[object]] = {}
        self._threads: set[tuple[int, ...]] | None = None
        self.made: list[_Version] = []

    def serving(self, sizes: Sizes, launches: tuple[lower.Sized, ...]) -> JITKernel | None:
        """The version for a call whose constant program has these `launches`."""
        exact, crowding = self._exact(sizes, launches), self._crowding(launches)
        units = {size: tile for size, tile in self._tiles.items() if sizes[size] % tile == 0 and not self._has_loops}
        valid = [each for each in self.made if each.exact == exact and each.units.items() <= units.items()]

        def flaws(version: _Version) -> int:
            return sum(abs(a - b) for a, b in zip(version.crowding, crowding)) + len(units) - len(version.units)

        best = min(valid, key=flaws, default=None)
        if best and not flaws(best):
            return best.kernel
        if (best or units) and self._has_room(None if units else exact):
            return self._compile(exact, launches, units, sizes)
        return best.kernel if best else self._compile(exact, launches, {}, sizes)

    def sums_alike(self, version: JITKernel, constant: JITKernel, sizes: Sizes) -> bool:
        """Whether they add in one order. Constant strides and extents may give layouts that no class foresees."""
        if not self._compares_layouts:
            return True
        tensors = enumerate(version._program.tensors)
        pitches = [(at, each.dtype, pitch) for at, each in tensors for pitch in each.strides[:-1] if pitch.variables]
        odd = frozenset(
            at for at, dtype, pitch in pitches if (value_of(pitch, sizes) or 0) * dtype.bytes % VECTOR_BYTES
        )
        if (key := (version, Variant(unaligned=odd, odd_rows=odd))) not in self._layouts:
            self._layouts[key] = self._layouts_of(*key)
        return self._layouts[key] == self._layouts_of(constant, Variant())

    def _layouts_of(self, kernel: JITKernel, variant: Variant) -> list[object]:
        return layouts_of(lower.STEPS, kernel._signature(False).program, self._target, kernel._options, variant)

    def _exact(self, sizes: Sizes, launches: tuple[lower.Sized, ...]) -> _Exact:
        divisors = [math.gcd(value_of(hole, sizes) or 0, unit) for hole, unit in self._skews.items()]
        if not self._sums_floats:
            divisors = [unit if unit == most else 1 for unit, most in zip(divisors, self._skews.values())]
        is_held = all((value_of(extent, sizes) or 0) <= MAX_GRID_YZ for extent in self._extents)
        return _Exact(tuple(each.threads for each in launches), tuple(divisors), is_held)

    def _has_room(self, general: _Exact | None) -> bool:
        """Whether one more version leaves enough for every class that has none yet for sizes that nothing divides.

        `general` is the class for which the new one is such a version.
        """
        if self._threads is None:
            trials = (0, *(1 << power for power in range(20 // len(self._sizes))))
            self._threads = {self._threads_for(dict.fromkeys(self._sizes, size)) for size in trials}
        served = {version.exact for version in self.made if not version.units} | ({general} if general else set())
        owed = len(self._threads) * (2 if self._skews else 1) - len(served)
        return len(self.made) + 1 + max(owed, 0) <= MOST_VERSIONS

    def _threads_for(self, typical: Sizes) -> tuple[int, ...]:
        kernel = self._make(_chosen_for(self._template, typical))
        return tuple(each.threads for each in kernel._survey(self._target, checks=False))

    def _crowding(self, launches: tuple[lower.Sized, ...]) -> tuple[int, ...]:
        return tuple(min(each.blocks_on_an_sm, _MANY) if self._has_loops else _MANY for each in launches)

    def _scale(self, launches: tuple[lower.Sized, ...]) -> int:
        """From a call's sizes to those that are typical of its class; 0 for endless ones."""
        least = min((each.blocks_on_an_sm for each in launches), default=1)
        return 0 if not self._has_loops else 1 if least < _MANY else -(-_TYPICAL_OF_MANY // least)

    def _compile(
        self, exact: _Exact, launches: tuple[lower.Sized, ...], units: Sizes, sizes: Sizes
    ) -> JITKernel | None:
        """None if no version would launch the threads that the constant program does."""
        scaled = {size: value * self._scale(launches) for size, value in sizes.items()}
        typical = next((each for each in (scaled, sizes) if self._threads_for(each) == exact.threads), None)
        if typical is None:
            return None
        divisors: dict[Expr, int] = dict(zip(self._skews, exact.divisors))
        for size, unit in units.items():
            divisors[size] = math.lcm(unit, divisors.get(size, 1))
        facts = [ir.less(0, size) for size in self._sizes]
        facts += [ir.less(extent, MAX_GRID_YZ + 1) for extent in self._extents if exact.is_held]
        facts += [ir.equal(hole % unit, 0) for hole, unit in divisors.items() if type(hole) is Var and unit > 1]
        rounded = {hole: hole // unit * unit for hole, unit in divisors.items() if type(hole) is not Var and unit > 1}
        program = _chosen_for(self._template, typical)
        body = visit.map_exprs(program.body, lambda expr: _replaced(expr, rounded)) if rounded else program.body
        assumptions = [ir.Assert(fact, "", assumed=True, loc=program.loc) for fact in dict.fromkeys(facts)]
        kernel = self._make(replace(program, body=(*assumptions, *body)))
        self.made.append(_Version(exact, self._crowding(launches), units, kernel))
        return kernel


def _replaced(expr: Expr, by: Mapping[Expr, Expr]) -> Expr:
    return by[expr] if expr in by else visit.map_children(expr, lambda child: _replaced(child, by))


def _chosen_for(program: ir.Program, typical: Sizes) -> ir.Program:
    """With the hint that has lowering make its choices for these sizes, of which 0 is endless."""
    named = tuple((size.name, value) for size, value in typical.items())

    def hinted(stmt: ir.Stmt) -> ir.Body | None:
        return (replace(stmt, hints=stmt.hints._replace(typical=named)),) if isinstance(stmt, ir.Kernel) else None

    return replace(program, body=visit.rewrite(program.body, hinted))
