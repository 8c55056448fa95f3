"""Scalar accesses to neighbouring elements, and long rows at any alignment: what the compiler turns into vectors."""

from pytile.core import dtypes

from .draft import WILD

_DTYPES = [
    dtypes.float16,
    dtypes.bfloat16,
    dtypes.float32,
    dtypes.int32,
    dtypes.int8,
    dtypes.float8_e4m3fn,
    dtypes.int64,
]


def _output(d, shape, dtype):
    """A tensor that may hold any value."""
    return d.allocate("global", shape, dtype, WILD)


def _choice(d, read, position):
    """A value that only moves and chooses, and so is exact. `position` is what a condition may depend on."""
    test = _test(d, read, position)
    return d.pick(read(), read(), f"{read()} if {test} else {read()}", f"{read()} if {test} else {d.pick(0, 3)}")


def _test(d, read, position):
    bound = d.pick(str(d.between(0, 600)), str(8 * d.between(0, 99)), d.scalar(d.between(-3, 700)).text)
    by_position = [f"{position} {sign} {bound}" for sign in ("<", ">=")]
    return d.pick(*by_position, f"{position} % 3 != 0", f"{read()} > 0", f"{bound} > 9", f"{read()} > {read()}")


def neighbours(d):
    """Each thread, or each point of a loop, reads anywhere, and works on a few elements of its own."""
    dtype, own, is_thread = d.pick(*_DTYPES), d.pick(4, 4, 8, 2, 16, 6, 3), d.chance(50)
    owners = d.threads if is_thread else d.pick(32, 64, 256, 100, 1024)
    length, skew = owners * own - d.pick(0, 0, 0, 1, 5, 8) * (owners * own > 8), d.pick(0, 0, 0, 1, 2, -4)
    sources = [d.input((length + d.pick(0, 0, 3, 16),), dtype, d.pick(4, WILD)) for _ in range(2)]
    targets = [_output(d, (length,), d.pick(dtype, dtype, *_DTYPES)) for _ in range(d.pick(1, 2))]
    sums = d.tensor((length,), d.pick(dtypes.float16, dtypes.bfloat16, dtypes.float32), 256, 252, d.block)
    if length <= 1024 and d.chance(25):
        d.emit(f'{(tile := d.name("S"))} = T.alloc_shared(({length},), "{dtype}")')
        d.emit(f"T.copy({sources[0].name}[:{length}], {tile})")
    else:
        tile = None
    owner = d.thread.text if is_thread else d.name("g")
    kinds = d.pick(["store"], ["guarded"], ["add"], ["store"] * 6 + ["guarded", "either", "carried", "add"])
    reads = d.pick(["own"], ["own", "near"], ["own", "target"], ["own", "own", "near", "target", "tile"])

    def statement(lane):
        def mine(buffer):
            return buffer.at([f"{owner} * {own} + {skew} + {lane}"])

        def read():
            kind = d.pick(*reads)
            if kind == "tile" and tile and length == owners * own:
                return f"{tile}[{owner} * {own} + {lane}]"
            if kind == "target" and targets[0].dtype is dtype:
                return d.pick(mine(targets[0]), targets[0].at([f"{owner} * {own} + {skew + d.between(0, own - 1)}"]))
            return d.pick(*sources).at([f"{owner} * {own} + {lane} + {d.between(-2, 5) if kind == 'near' else 0}"])

        position, kind = f"({owner} * {own} + {lane})", d.pick(*kinds)
        target = mine(d.pick(targets[0], targets[-1]))
        if kind == "add" and d.scope.repeats * d.launches <= 16:  # as often as keeps the sums exact
            d.emit(f"T.atomic_add({mine(sums)}, {position} % 3)", "atomic")
        elif kind == "carried":
            d.emit(f"{target} = {carried}")
            d.emit(f"{carried} = {read()}")
        elif kind in ("guarded", "either"):
            with d.nested(f"if {_test(d, read, position)}"):
                d.emit(f"{target} = {read()}")
            if kind == "either":
                with d.nested("else"):
                    d.emit(f"{target} = {read()}")
        else:
            d.emit(f"{target} = {_choice(d, read, position)}")

    features = "neighbouring accesses", *["per-thread code"] * is_thread
    with d.nested(f"if {owner} >= 0" if is_thread else f"for {owner} in T.Parallel({owners})", *features):
        carried = d.name("v")
        if "carried" in kinds:
            d.emit(f'{carried} = T.alloc_var("{dtype}", init=1)')
        for _ in range(d.pick(1, 1, 2)):
            step = d.pick(1, 1, 1, 2) if own % 2 == 0 else 1
            if d.chance(50):
                with d.nested(f"for {(k := d.name('k'))} in {d.pick('range', 'T.unroll')}({own // step})"):
                    for part in [*range(step)] * d.pick(1, 1, 2):
                        statement(f"{k} * {step} + {part}")
            else:
                for lane in d.pick(range(own), range(own), d.shuffled(range(own)), range(1, own))[:8]:
                    statement(str(lane))


def long_rows(d):
    """Windows of rows that begin anywhere, on their way to a tensor or a tile."""
    dtype, rows = d.pick(*_DTYPES[:2], *_DTYPES[:6]), d.pick(1, 2, 3)
    length = d.pick(1027, 1031, 1100, 1025, d.between(130, 1300))
    sources = [d.input((rows, length + d.pick(0, 0, 0, 1, 6)), dtype, d.pick(4, WILD)) for _ in range(2)]
    target, scope = _output(d, (rows, length), d.pick(dtype, dtype, *_DTYPES)), d.pick(None, None, "fragment", "shared")
    extent, start = d.pick(length, 1024, 512, length + 9), d.pick("0", "0", "3", d.scalar(d.between(-9, 600)).text)
    row, j, shift = d.name("r"), d.name("j"), d.pick(0, 0, 0, 1, -3)

    def read():
        if not scope and target.dtype is dtype and d.chance(15):
            return target.at([row, f"{start} + {j}"])
        return d.pick(*sources).at([row, f"{start} + {j} + {d.pick(0, shift)}"])

    def value():
        inside = f"{sources[0].at([row, j])} if {j} < {sources[0].shape[1]} else 2"
        return inside if d.chance(20) else _choice(d, read, j)

    if scope:
        d.emit(f'{(tile := d.name("F"))} = T.alloc_{scope}(({extent},), "{dtype}")')
        out = _output(d, (rows, extent + -extent % 16), dtype)
        with d.nested(f"for {row} in range({rows})", "long rows"):
            with d.nested(f"for {j} in T.Parallel({extent})"):
                d.emit(f"{tile}[{j}] = {value()}")
            d.emit(f"T.copy({tile}, {out.at([row, f':{extent}'])})")
        return
    count = d.scalar(d.pick(extent, extent, 5, 130)).text if d.chance(25) else extent
    with d.nested(f"for {row}, {j} in T.Parallel({rows}, {count})", "long rows"):
        d.emit(f"{(held := d.name('x'))} = {value()}")
        with d.nested(f"if {_test(d, read, j) if d.chance(30) else True}"):
            d.emit(f"{target.at([row, f'{start} + {j}'])} = {held}")
