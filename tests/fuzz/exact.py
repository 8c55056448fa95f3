"""Random arithmetic on indices and sizes, which must give what the same lines give on Python's own ints.

Some programs mix in data and a scalar parameter, which may wrap. Those must still not depend on the variant.
"""

import textwrap

import numpy as np

import pytile

from . import case

COUNT, TABLE = 24, 1000
_KERNEL = """import pytile.language as T
n = T.dynamic("n")
@T.prim_func
def main(X: T.Tensor((n,), "int8"), D: T.Tensor(({count},), "int32"), table: T.Tensor(({table},), "int32"), p: T.int32,
         long: T.Tensor(({count},), "int64"), short: T.Tensor((3, {count}), "int32"), {unused}):
    with T.Kernel(3, threads=32) as b:
        for j in T.Parallel({count} // 3):
            i = b * ({count} // 3) + j
            d = D[i]
{lines}
            long[i], short[0, i], short[1, i] = {results[0]}, {results[1]}, table[{results[2]}]
            short[2, i] = -1
            for k in range({results[3]}, {results[3]} + 2):
                short[2, i] = k % 1001
"""


class Program:
    def __init__(self, rng):
        self.rng, self.lines, self.is_pure = rng, [], rng.random() < 0.7
        self.pool = ["i", "i", "b", "j", "n", "int(d)", *(() if self.is_pure else ("d", "d", "p", "T.int32(i)"))]
        self.size, self.parameter = rng.choice([1, 7, 1000, 70000, 2**30]), self._number() % 2**32 - 2**31
        for _ in range(rng.randint(2, 9)):
            self._grow()
        self.results = [rng.choice(self.pool[-3:]) for _ in range(4)]

    def _number(self):
        rng, power = self.rng, 1 << self.rng.choice([1, 4, 12, 16, 24, 30, 31, 32])
        number = rng.choice([rng.randint(1, 9), rng.randint(10, 99999), power, power - 1, 1103515245, 2654435761])
        return -number if rng.random() < 0.15 else number

    def _grow(self):
        rng, name = self.rng, f"x{len(self.lines)}"
        a, c = (rng.choice(self.pool + self.pool[-2:] * 3) for _ in range(2))
        b = c if rng.random() < 0.4 else f"({self._number()})"
        test, divisor = f"{c} {rng.choice(['<', '>=', '=='])} {b}", rng.choice([self._number(), f"({c} | 1)"])
        forms = [f"{a} {symbol} {b}" for symbol in "++-****&|^"]
        forms += [f"{a} // {divisor}", f"{a} % {divisor}", f"-{a}", f"~{a}", f"abs({a})", f"{a} ** 3", f"{b} - {a}"]
        forms += [f"{a} {shift} {rng.choice([rng.randint(0, 40), 'j', 'i'])}" for shift in ("<<", ">>", ">>")]
        forms += [f"min({a}, {b})", f"max({a}, {b})", f"{a} if {test} else {b}", f"({test}) * {b} + i"]
        text = rng.choice(forms)
        if rng.random() < 0.15:
            self.lines += [f"if {test}:", f"    {name} = {text}", "else:", f"    {name} = {b}"]
        elif len(text) > 60 or rng.random() < 0.4:
            self.lines.append(f"{name} = {text}")
        else:
            name = f"({text})"
        self.pool.append(name)

    def source(self, wide):
        unused = f'unused: T.Tensor(({2**31 if wide else 1},), "int8")'
        lines = textwrap.indent("\n".join(self.lines), " " * 12)
        return _KERNEL.format(count=COUNT, table=TABLE, unused=unused, lines=lines, results=self.results)

    def in_python(self, data):
        """The four results at each index, as the stores convert them."""
        for i, d in enumerate(data.tolist()):
            names = {"i": i, "b": i // (COUNT // 3), "j": i % (COUNT // 3), "n": self.size, "d": d}
            exec("\n".join(self.lines), names)
            long, short, index, start = (eval(text, names) for text in self.results)
            is_too_long = not -(2**63) <= min(index, start) <= max(index, start) < 2**63 - 2
            element = index + 1 if 0 <= index < TABLE else 0
            yield None if is_too_long else [_wrap(long, 64), _wrap(short, 32), element, (start + 1) % 1001]


def _wrap(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def _run(program, wide, data):
    long, short = np.zeros(COUNT, "int64"), np.zeros((3, COUNT), "int32")
    sized = np.lib.stride_tricks.as_strided(np.zeros(1, "int8"), (program.size,), (1,))  # never read
    with case.loaded(program.source(wide)) as names:
        table = np.arange(1, TABLE + 1, dtype="int32")
        pytile.compile(names["main"])(sized, data, table, program.parameter, long, short, None)
    return np.vstack([long, short]).T.tolist()


def check(program):
    """Whether the program ran. The only excuse is arithmetic that can pass 64 bits."""
    data = np.array([program.rng.choice([program.rng.randint(-9, 9), program._number()]) for _ in range(COUNT)])
    data = data.astype("int32") if not program.is_pure else (data % 33 - 16).astype("int32")
    try:
        usual, wide = _run(program, False, data), _run(program, True, data)
    except (pytile.CompileError, pytile.ArgumentError) as error:
        if "can pass 64 bits" not in error.message:
            raise
        return False
    assert usual == wide, program.source(False)
    if program.is_pure:
        for got, want in zip(usual, program.in_python(data)):
            assert want in (None, got), f"{got} is not {want} with n = {program.size}\n{program.source(False)}"
    return True


_GATHER = """import pytile.language as T
@T.prim_func
def main(A: T.Tensor(({count},), "{}"), B: T.Tensor(({count},), "{}"), table: T.Tensor(({table},), "int32"),
         out: T.Tensor(({count},), "int32")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel({count}):
            a, b = A[i], B[i]
{lines}
            out[i] = table[x]
"""


def check_narrow_index(rng):
    """Random arithmetic on unsigned and short elements must index the element that Python's ints would."""
    kinds = [rng.choice(["int8", "uint8", "int16", "uint16", "uint32"]) for _ in "ab"]
    lines = ["x = a"]
    for _ in range(rng.randint(1, 4)):
        y, small = rng.choice(["a", "b", "i", rng.randint(1, 120)]), rng.randint(1, 4)
        forms = [f"x {symbol} {y}" for symbol in "++-|"] + [f"x {symbol} {small}" for symbol in ("*", "<<", "//")]
        forms += [f"min(x, {y})", f"max({y}, x)", f"x if i % 2 else {y}", f"{y}\nif i % 3:\n    x = w"]
        lines += ["w = x", *f"x = {rng.choice(forms)}".splitlines()]
    a, b = (np.array([rng.randint(0, 127) for _ in range(COUNT)], kind) for kind in kinds)
    source = _GATHER.format(*kinds, count=COUNT, table=TABLE, lines=textwrap.indent("\n".join(lines), " " * 12))
    with case.loaded(source) as names:
        got = pytile.compile(names["main"], out_idx=-1)(a, b, np.arange(1, TABLE + 1, dtype="int32"))
    for i in range(COUNT):
        exec("\n".join(lines), names := {"a": int(a[i]), "b": int(b[i]), "i": i})
        assert got[i] == (names["x"] + 1 if 0 <= names["x"] < TABLE else 0), f"at {i}, of {a[i]} and {b[i]}\n{source}"
