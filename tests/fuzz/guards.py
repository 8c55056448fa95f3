"""Programs whose guards the grid, the conditions or the assumptions rule out, or only seem to.

Each is called with many sizes. The interpreter guards every access, so any guard that lowering wrongly drops shows as a
different array. A call must be refused exactly where Python finds an assumption false.
"""

import random

import numpy as np

import pytile
import pytile.language as T

from .case import environment, loaded

_UNITS = 2, 3, 4, 8, 12, 16, 32


class Program:
    def __init__(self, rng: random.Random):
        self.rng, self.unit, self.lines = rng, rng.choice(_UNITS), []
        self.assumed = [self.assumption() for _ in range(rng.choice((0, 1, 1, 2)))]
        self.size = rng.choice(("n", "n", "n", "k", "n - k", "T.min(n, k)"))
        self.extent = self.pick(
            "{0} // {1}", "{0} // {1}", "T.ceildiv({0}, {1})", "({0} + {2}) // {1}", "{0} // {1} + 1"
        )
        self.extent = self.extent.format(f"({self.size})", self.unit, rng.choice((self.unit - 1, 1)))
        self.dtype = self.pick("int32", "int32", "float16", "int8")
        self.on_host = self.assumed and rng.random() < 0.2
        self.write()

    def pick(self, *options):
        return self.rng.choice(options)

    def near(self, value):
        return value + self.pick(0, 0, 0, 0, 1, -1)

    def assumption(self):
        size, unit = self.pick("n", "n", "k"), self.pick(self.unit, self.unit, *_UNITS)
        return self.pick(
            *[f"{size} % {unit} == 0"] * 4,
            f"{size} % {unit} == 0 or {size} % {self.pick(*_UNITS)} == 0",
            f"{size} % {unit} == 0 or k < 0",
            f"{size} % {unit} == 1",
            f"{size} // {unit} * {unit} == {size}",
            f"(n + k) % {unit} == 0",
            f"n % {unit} == 0 and k % 4 == 0",
            f"0 <= k <= n - {self.near(0)}",
            f"k >= 0 and n >= {unit}",
        )

    def index(self, i):
        start = self.pick(*[f"bx * {self.unit}"] * 5, f"bx * {self.unit} + k", f"n - (bx + 1) * {self.unit}", "k")
        at = f"{start} + {i} + {self.near(0)}"
        last = f"n - {self.near(1)}"
        return self.pick(
            at, at, at, f"T.min({at}, {last})", f"T.max(T.min({at}, {last}), 0)", f"({at}) % n", f"({at}) // 2"
        )

    def condition(self):
        return self.pick(
            f"(bx + 1) * {self.unit} <= n + {self.near(0)}",
            f"bx < n // {self.unit} + {self.near(0)}",
            f"bx < T.ceildiv(n, {self.unit}) - {self.near(1)}",
            f"bx * {self.unit} + k < n - {self.near(self.unit - 1)}",
            f"k >= {self.near(0)} and k + {self.unit} <= n",
            f"n % {self.unit} == 0",
        )

    def write(self):
        assumptions = [f"T.assume({each})" for each in self.assumed]
        lines = ["import pytile.language as T", "m, n = T.dynamic('m'), T.dynamic('n')", "@T.prim_func"]
        tensors = f"x: T.Tensor((m, n), '{self.dtype}'), y: T.Tensor((4, m, n), '{self.dtype}')"
        lines.append(f"def main({tensors}, k: T.{self.pick('int32', 'int32', 'int64')}):")
        host = [*assumptions] if self.on_host else []
        extent = self.pick("blocks", self.extent)
        host += [f"blocks = {self.extent}", f"with T.Kernel({extent}, m, threads={self.pick(32, 4, 1)}) as (bx, row):"]
        kernel = [] if self.on_host else assumptions
        kernel.append(self.pick("pass", "T.assume(x[row, 0] > 100)", f"T.assume(bx * {self.unit} + {self.unit} <= n)"))
        for part in range(4):
            kernel += self.accesses(part)
        self.source = "\n".join([*lines, *(" " * 4 + line for line in host), *(" " * 8 + line for line in kernel)])

    def accesses(self, part):
        count = self.near(self.unit) if self.rng.random() < 0.3 else self.unit
        own = f"bx * {self.unit} + i"
        copy = f"y[{part}, row, {own}] = x[row, {self.index('i')}]"
        limit = f"T.min({self.unit}, {self.pick('n', 'k')} - bx * {self.unit} + {self.near(0)})"
        stop = f"if {own} {self.pick('>=', '>')} {self.pick('n', 'k')}: {self.pick('break', 'continue')}"
        lines = self.pick(
            [f"for i in T.Parallel({self.unit}):", f"    {copy}"],
            [f"for i in T.Parallel({self.unit}):", f"    {copy}"],
            [f"for i in T.Parallel({limit}):", f"    {copy}"],
            [f"for i in T.serial({limit}):", f"    {copy}"],
            [f"for i in T.serial({self.unit}):", f"    {stop}", f"    {copy}"],
            [f"for i in T.serial(T.max(-k, {self.near(0)}), {self.unit}):", f"    if i >= 0: {copy}"],
            [
                f"tile{part} = T.alloc_{self.pick('shared', 'fragment')}(({count},), '{self.dtype}')",
                f"T.copy(x[row, {self.index(0)}], tile{part})",
                f"for i in T.Parallel({min(count, self.unit)}): y[{part}, row, {own}] = tile{part}[i]",
            ],
        )
        if self.rng.random() < 0.6:
            return lines
        inside = [f"    {line}" for line in lines]
        other = ["else:", *inside] if self.rng.random() < 0.5 else []
        return [f"if {self.condition()}:", *inside, *other]

    def refuses(self, n, k):
        """None for an empty grid, which may excuse the call."""
        scope = {"T": T, "n": n, "k": k}
        return None if eval(self.extent, scope) < 1 else not all(eval(each, scope) for each in self.assumed)


def check(program: Program, backend: str) -> int:
    """How many calls ran."""
    rng, ran = program.rng, 0
    with loaded(program.source) as names:
        kernel = pytile.compile(names["main"])
    aligned = rng.random() < 0.5  # one variant for each program, since compiling is what takes time
    for _ in range(40):
        m, step = rng.choice((1, 2, 2, 3)), rng.choice((1, program.unit, program.unit, 48))
        n = rng.randrange(1, 200 // step + 1) * step
        n = n + -n % 16 if aligned else n
        k = rng.choice((0, n, n + 1, -1, rng.randrange(-8, n + 8), rng.randrange(-1, 6) * program.unit))
        x, results = np.random.default_rng(n).integers(1, 100, (m, n)).astype(program.dtype), []
        for each in ("interpret", backend):
            try:
                with environment(each):
                    kernel(x, y := np.full((4, m, n), -1, program.dtype), k)
                results.append(y)
            except pytile.ArgumentError as error:
                assert "assumption is false" in error.message
                results.append(None)
        where = f"m = {m}, n = {n}, k = {k} in\n{program.source}"
        assert program.refuses(n, k) in (None, results[0] is None), where
        np.testing.assert_array_equal(*results, where)
        ran += results[0] is not None
    return ran
