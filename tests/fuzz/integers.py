"""Integer arithmetic, exact and wrapping: mixed widths, extreme operands, and the tests from which ranges are inferred.

Subexpressions are reused, so that the simplifier finds terms to cancel, and some use host scalars alone.
"""

from pytile.core import dtypes

from . import regions
from .draft import WILD

_DTYPES = [dtypes.int32] * 6 + [dtypes.int64] * 2 + [dtype for dtype in dtypes.ALL if dtype.is_integer]


def _number(d, low, high):
    power = 1 << d.pick(d.between(0, 8), 15, 16, 30, 31, 32, 62, 63)
    number = d.pick(d.between(0, 9), d.between(0, 9), power, power, power - d.between(1, 3), d.between(10, 300))
    return max(low, min(-number if d.chance(20) else number, high))


def _parameter(d, dtype):
    name = d.name("n")
    d.parameters.append(f"{name}: T.{dtype}")
    d.arguments[name] = _number(d, dtype.min, dtype.max)
    return name


def arithmetic(d):
    d.features.add("wrapping arithmetic")
    kinds, count = [d.pick(*_DTYPES) for _ in range(2)], d.pick(32, 64, 128, 37, 5)
    lowest = 0 if dtypes.uint64 in kinds else dtypes.int32.min  # no type holds a uint64 and a negative number
    highest = d.pick(dtypes.int32.max, dtypes.int32.max, dtypes.int64.max)
    data, table = d.input((count,), kinds[0], WILD), d.input((d.extent(), 8), dtypes.int32)
    outputs = [d.tensor((count,), dtypes.int64, -dtypes.int64.min, lead=d.block) for _ in range(4)]
    pool = [_parameter(d, dtype) for dtype in kinds] + [d.pick(*(i for i in d.scope.indices if not i.varying)).text]

    def term():
        return d.pick(*pool, *pool[-3:])

    def operand():
        return term() if d.chance(35) else f"({_number(d, lowest, highest)})"

    def test():
        return f"{term()} {d.pick('<', '<', '<=', '>', '>=', '==', '!=')} {operand()}"

    def grow():
        a, b, n = term(), operand(), d.pick(2, 4, 8, 3, 16, 6)
        forms = [f"{a} {symbol} {b}" for symbol in ("+", "+", "-", "*", "*", "//", "//", "%", "%", "&", "|", "^")]
        forms += [f"{b} - {a}", f"{b} // {a}", f"{b} % {a}", f"-{a}", f"~{a}", f"abs({a})", f"T.ceildiv({a}, {b})"]
        forms += [f"T.truncdiv({a}, {b})", f"T.truncmod({a}, {b})"]
        forms += [f"{a} {shift} {d.pick(d.between(0, 5), d.between(0, 66), term())}" for shift in ("<<", ">>")]
        forms += [f"T.min({a}, {b})", f"T.max({a}, {b})", f"{a} if {test()} else {b}", f"{a} * {n} + {term()} % {n}"]
        forms += [f"{a} // {n} * {n} + {a} % {n}", f"{a} // {n} % 4 * {n} + {a} % {n}", f"{a} % {2 * n} // 2"]
        forms += [f'T.cast({a}, "{d.pick(*kinds, "int32", "int64", "uint8")}")'] * 3
        forms += [table.at([a, term()]), table.at([f"{a} % 16", f"{term()} % 8"]), f"T.popcount({a})", f"T.clz({a})"]
        text = f"({d.pick(*forms)})"
        if len(text) > 90 or d.chance(20):
            d.emit(f"{(name := d.name('x'))} = {text}")
            text = name
        pool.append(text)

    def store(out, i):
        size = len(pool)
        for _ in range(d.between(0, 3)):
            grow()
        d.emit(f"{out.at([i])} = {pool[-1]}")
        del pool[size:]

    for _ in range(d.between(0, 2)):
        grow()
    with regions.loop_over(d, (count,)) as scope:
        i = scope.point[0].text
        pool += [data.at([i]), i, i]
        for _ in range(d.between(1, 5)):
            grow()
        store(outputs[0], i)
        with d.nested(f"if {test()}" + (f" and {test()}" if d.chance(40) else "")):
            store(outputs[1], i)
        with d.nested("else"):
            store(outputs[2], i)
        # A stop that has wrapped gives no trips.
        start, step, k = f'T.cast({term()}, "{d.pick("int32", "int64")}")', d.pick(1, 2, 3, -1, -2), d.name("k")
        with d.nested(f"for {k} in range({start}, {start} + {step * d.between(0, 3) + step // 2}, {step})"):
            d.emit(f"{outputs[3].at([i])} += {k} {d.pick('+', '//', '%', '<')} {operand()}")
