"""Programs that give their steps to changing sets of threads. Whoever runs them, the steps must act as if in order.

In a `nest` or a `run` of branches, the compiler orders the steps. In a `relay`, mbarriers pass the turn on, and the
text has another order.
"""

import itertools
import textwrap
from typing import NamedTuple

import numpy as np

TILES = "abc"
TRIPS = 2


class Step(NamedTuple):
    text: str
    model: str  # the same for NumPy


class Program(NamedTuple):
    source: str
    model: str
    size: int
    waits: bool

    def expected(self, x):
        names = {"np": np, "x": x, "y": np.zeros((64, TRIPS, self.size), "int32"), "n": [TRIPS], "k": 0}
        exec(self.model, names | {tile: x[row].copy() for row, tile in enumerate(TILES)})
        return names["y"]


def _under(head, text):
    return f"{head}:\n{textwrap.indent(text, '    ')}"


def _joined(steps):
    return Step(*("\n".join(texts) for texts in zip(*steps)))


class _Writer:
    def __init__(self, rng):
        self.rng, self.numbers = rng, itertools.count()
        self.threads, self.size = rng.choice([64, 128, 200, 256, 384, 416]), rng.choice([7, 64, 100, 256, 600])

    def step(self, threads, tiles=None):
        rng, n, number = self.rng, self.size, next(self.numbers)
        a, b = tiles or rng.sample(TILES, 2)
        f, v, place = f"f{number}", f"v{number}", f"tx - {threads.start}"
        points, mine = f"for i in T.Parallel({n})", f"for i in range({place}, {n}, {len(threads)})"
        fragment = f'{f} = T.alloc_fragment({n}, "int32")\nT.copy({b}, {f})\n'
        choices = [
            (f"T.copy(x[k + 3, :], {a})", f"{a}[:] = x[k + 3]"),
            (f"T.copy({b}[::-1], {a})", f"{a}[:] = {b}[::-1]"),
            (f"T.fill({a}[{n // 2}:], k + 2)", f"{a}[{n // 2}:] = k + 2"),
            (f"T.cumsum({b}, {a})", f"{a}[:] = {b}.cumsum(dtype='int32')"),
            (f"{points}: {a}[i] += {b}[{n - 1} - i]", f"{a} += {b}[::-1]"),
            (f"{mine}: {a}[i] -= {b}[{n - 1} - i]", f"{a} -= {b}[::-1]"),
            (f"{points}: {a}[i] += {place}", f"{a} += np.arange({n}, dtype='int32') % {len(threads)}"),
            (f"{a}[1] = {b}[{n - 1}] + 1", f"{a}[1:2] = {b}[-1:] + 1"),
            (f"{fragment}{points}: {a}[i] += {f}[i]", f"{a} += {b}"),
            (f"{fragment}T.reduce_max({f}, {a}[2:3], dim=0)", f"{a}[2] = {b}.max()"),
            (
                f'{v} = T.alloc_var("int32")\n{v} = {b}[0] % 3\n' + _under(f"for _ in range({v})", f"T.cumsum({a})"),
                f"for _ in range({b}[0] % 3): {a}[:] = {a}.cumsum(dtype='int32')",
            ),
            (f"if {b}[3] % 2 == 0: T.copy({b}, {a})", f"if {b}[3] % 2 == 0: {a}[:] = {b}"),
        ]
        if number < 60:
            choices += [(f"T.copy({a}, y[{number + 3}, k, :])", f"y[{number + 3}, k] = {a}")] * 2
        return Step(*rng.choice(choices))

    def cut(self, threads):
        """A thread at which to part them, or None."""
        units = self.rng.choice([(128, 32), (128, 32), (32,), (32, 1)])
        unit = self.rng.choice(units)
        cuts = [thread for thread in threads[1:] if thread % unit == 0]
        return self.rng.choice(cuts) if cuts else None

    def given(self, threads, text):
        if threads.start % 128 == 0 == len(threads) % 128 and self.rng.random() < 0.6:
            return _under(f"with T.ws(*range({threads.start // 128}, {threads.stop // 128}))", text)
        return _under(f"if {threads.start} <= tx < {threads.stop}", text)

    def if_else(self, first, second):
        """Often on tiles that let the two sides run at one time."""
        then, otherwise = self.step(first), self.step(second)
        if self.rng.random() < 0.7:
            a, b, c = self.rng.sample(TILES, 3)
            then, otherwise = self.step(first, (a, c)), self.step(second, (b, self.rng.choice([c, c, a])))
        text = _under(f"if tx < {second.start}", then.text) + "\n" + _under("else", otherwise.text)
        return Step(text, _joined([then, otherwise]).model)

    def nest(self, threads, depth):
        steps = []
        for _ in range(self.rng.randint(1, 3)):
            is_whole = threads.start % 32 == 0 == threads.stop % 32 or threads == range(self.threads)
            cut = self.cut(threads) if depth and is_whole and self.rng.random() < 0.6 else None
            if cut is None:
                steps.append(self.step(threads))
                continue
            sides = [range(threads.start, cut), range(cut, threads.stop)]
            if self.rng.random() < 0.3:
                steps.append(self.if_else(*sides))
                continue
            for side in self.rng.sample(sides, self.rng.randint(1, 2)):
                inner = self.nest(side, depth - 1)
                steps.append(Step(self.given(side, inner.text), inner.model))
        return _joined(steps)

    def run(self):
        """Neighbouring branches on the warp, which may overlap."""
        cut = self.rng.choice(range(32, self.threads, 32))
        sides = range(cut), range(cut, self.threads)
        return _joined([self.if_else(*sides) for _ in range(self.rng.randint(1, 3))])

    def contested(self):
        """A write to a row that other steps write too, by TMA or by the threads."""
        a, n, start = self.rng.choice(TILES), self.size, self.rng.choice(["0", "n[0] * 4 - 12"])
        copy = f'T.copy({a}, y[63, k, {start} : {start} + {n}], prefer_instruction="tma")'
        choices = [
            (copy, f"y[63, k] = {a}" if start == "0" else f"y[63, k, :-4] = {a}[4:]"),
            ("if n[0] > 1: T.fill(y[63, k, 2:], k + 5)", "y[63, k, 2:] = k + 5"),
        ]
        return Step(*self.rng.choice(choices))

    def leaves(self, threads, depth):
        cuts = range(threads.start + 32, threads.stop, 32)
        if not depth or not cuts:
            return [threads]
        cut = self.rng.choice(cuts)
        sides = range(threads.start, cut), range(cut, threads.stop)
        return [leaf for side in sides for leaf in self.leaves(side, self.rng.randrange(depth))]

    def branches(self, texts):
        """Nested if-elses that give each run of threads its text."""
        if len(texts) == 1:
            return texts[0][1]
        cut = self.rng.randrange(1, len(texts))
        then, otherwise = self.branches(texts[:cut]), self.branches(texts[cut:])
        return _under(f"if tx < {texts[cut][0].start}", then) + "\n" + _under("else", otherwise)

    def relay(self):
        everyone, has_rounds = range(self.threads), self.rng.random() < 0.6
        leaves, owners, stretches = self.leaves(everyone, 3), [], []
        for stretch in range(self.rng.choice([1, 3]) if has_rounds else 1):
            runners = [everyone] if stretch == 1 else self.rng.choices(leaves, k=self.rng.randint(2, 5))
            stretches.append(range(len(owners), len(owners) + len(runners)))
            owners += runners
        steps = [self.contested() if self.rng.random() < 0.35 else self.step(threads) for threads in owners]

        def turn(at):
            wait, arrival = f"T.barrier_wait(turns[{at}], k + {int(at == 0)})", f"turns[{(at + 1) % len(owners)}]"
            return f"{wait}\n{steps[at].text}\nT.barrier_arrive({arrival})"

        def text(stretch):
            if owners[stretch[0]] == everyone:
                return "\n".join(map(turn, stretch))
            own = [(leaf, "\n".join(turn(at) for at in stretch if owners[at] == leaf) or "pass") for leaf in leaves]
            return self.branches([(t, body if has_rounds else _under("for k in range(n[0])", body)) for t, body in own])

        body, counts = "\n".join(map(text, stretches)), [len(threads) for threads in owners[-1:] + owners[:-1]]
        body = _under("for k in range(n[0])", body) if has_rounds else body
        return Step(f"turns = T.alloc_barrier({counts})\n{body}", _under("for k in range(n[0])", _joined(steps).model))


def program(rng):
    writer, waits = _Writer(rng), rng.random() < 0.4
    if waits or rng.random() < 0.3:
        work = writer.relay() if waits else writer.run()
    else:
        work = writer.nest(range(writer.threads), 2)
        work = Step(*(_under("for k in range(n[0])", text) for text in work)) if rng.random() < 0.6 else work
    lines = [
        "tx, k = T.get_thread_binding(), 0",
        *(
            f'{tile} = T.alloc_shared({writer.size}, "int32")\nT.copy(x[{row}, :], {tile})'
            for row, tile in enumerate(TILES)
        ),
        work.text,
        *(f"T.copy({tile}, y[{row}, 0, :])" for row, tile in enumerate(TILES)),
    ]
    kernel = _under(f"with T.Kernel(1, threads={writer.threads})", "\n".join(lines))
    model = "\n".join([work.model, *(f"y[{row}, 0] = {tile}" for row, tile in enumerate(TILES))])
    return Program("@pytile.kernel\n" + _under("def main(x, n, y)", kernel) + "\n", model, writer.size, waits)
