"""Fragments under indices that are no plain variables of a parallel loop: serial ones, windows, and computed ones."""

from contextlib import ExitStack

from pytile.core import dtypes

from . import expressions, regions
from .draft import Index


def _fragment(d):
    found = [b for b in d.scope.buffers if b.scope == "fragment" and b.writable and b.storage == b.name]
    if found and d.chance(50):
        return d.pick(*found)
    shape = d.shape() if d.chance(40) else d.pick((32,), (4, 8), (4, 128), (8, 32), (32, 16), (16, 16), (128,), (3, 64))
    return regions.initialise(d, d.allocate("fragment", shape, d.dtype(), 4))


def _axis(d, n, k, trips, j):
    """An index below `n`, and the extent of `j` in it, each value of which has an element of its own."""
    part = max(n // d.pick(2, 4, trips), 1)
    start = d.between(0, (n - part) // part) * part if d.friendly else d.between(0, n - part)
    ways = [(j, n), (j, n), (f"{k} % {n}", 1), (f"{j} + {start}", part), (f"{n - 1} - {j}", n), (str(start), 1)]
    ways += [(f"({j} + {d.pick(k, n // 2, 1)}) % {n}", n), (d.bind(expressions.within(d, n)).text, 1)]
    if trips <= n:
        ways += [(k, 1), (f"{k} * {n // trips} + {j}", n // trips), (f"{j} * {trips} + {k}", n // trips)] * 2
    if n % 4 == 0:
        ways.append((f"{j} ^ {d.pick(1, 2, 3)}", n))
    return d.pick(*ways)


def walk(d):
    """A serial loop, around parallel ones or inside them, reads and writes a fragment."""
    fragment, trips, k = _fragment(d), d.pick(1, 2, 4, 4, 3, 8, 16), d.name("k")
    count = d.pick(str(trips), str(trips), f"T.min({d.scalar(trips).text}, {trips})", d.scalar(trips).text)
    header, is_inside = f"for {k} in T.{d.pick('serial', 'serial', 'unroll')}({count})", d.chance(25)
    with ExitStack() as outer:
        if not is_inside:
            outer.enter_context(d.nested(header))
        for _ in range(d.pick(1, 1, 2, 3)):
            if is_inside or d.chance(65):
                _in_parallel(d, fragment, Index(k, 0, trips - 1), header if is_inside else None)
            else:
                _one_element(d, fragment, Index(k, 0, trips - 1))
    d.features.add("walked fragment")


def rows(d):
    """A serial loop over a matrix's rows, whose trips may or may not need each other."""
    fragment, k, j = _fragment(d), d.name("k"), d.name("i")
    if len(fragment.shape) != 2:
        return
    (m, n), out = fragment.shape, d.allocate("global", fragment.shape, fragment.dtype, fragment.limit)
    with d.nested(f"for {k} in T.serial({m})", "walked fragment"):
        for _ in range(d.pick(1, 2)):
            row, other = d.pick(k, k, d.bind(Index(f"({k} + 1) % {m}", 0, m - 1)).text), d.pick(k, k, f"{m - 1} - {k}")
            source = d.pick(fragment, d.input(fragment.shape, fragment.dtype, min(fragment.room, 4)))
            with d.nested(f"for {j} in T.Parallel({n})"):
                d.emit(f"{fragment.at([k, j])} = {source.at([row, j])}")
                d.emit(f"{out.at([other, j])} = {fragment.at([k, j])}")
    fragment.unread = True


def scan(d):
    """A whole fragment, whose lines may lie in one warp."""
    fragment, name = _fragment(d), d.pick("cummax", "cummin")
    if fragment.dtype is not dtypes.bool_:
        axis, reverse = d.between(0, len(fragment.shape) - 1), d.chance(40)
        d.emit(f"T.{name}({fragment.name}, dim={axis}, reverse={reverse})", "scan")
        fragment.unread = True


def _in_parallel(d, fragment, k, header):
    names, trips = [d.name("i") for _ in fragment.shape], k.high + 1
    indices, extents = zip(*(_axis(d, n, k.text, trips, j) for n, j in zip(fragment.shape, names)))
    writes, indices, shape = not header and d.chance(35), list(indices), (trips, *extents)
    if not writes and d.chance(15):
        table = d.input(extents, dtypes.int32, 64)
        indices[-1] = f"{table.at(names)} % {fragment.shape[-1]}"
    loop = f"for {', '.join(names)} in T.Parallel({', '.join(map(str, extents))})"
    source = writes and d.input(shape, fragment.dtype, min(fragment.room, 4))
    out = d.allocate("global", shape, fragment.dtype, fragment.limit)
    with d.nested(loop), ExitStack() as inner:
        if header:
            inner.enter_context(d.nested(header))
        if d.chance(15):
            inner.enter_context(d.nested(f"if {names[0]} % 3 != {d.pick(0, 1, k.text)}"))
        if not writes or d.chance(40):
            d.emit(f"{out.at([k.text, *names])} = {fragment.at(indices)}")
        if writes:
            d.emit(f"{fragment.at(indices)} = {source.at([k.text, *names])}")
            fragment.unread = True


def _one_element(d, fragment, k):
    """For the whole block, or for each thread."""
    kind, trips = d.pick("read", "write", "threads"), k.high + 1
    steps = [k.text, str(d.between(0, 99)), d.bind(expressions.within(d, 64)).text]
    steps += [d.thread.text, f"({d.thread.text} + {k.text})", f"{d.thread.text} // 4"] * (kind == "threads")
    element = fragment.at(f"{d.pick(*steps)} % {n}" for n in fragment.shape)
    if kind == "write":
        d.emit(f"{element} = {d.input((trips,), fragment.dtype, min(fragment.room, 4)).at([k.text])}")
        fragment.unread = True
    else:
        out = d.allocate("global", (trips, d.threads), fragment.dtype, fragment.limit)
        d.emit(f"{out.at([k.text, d.thread.text])} = {element}", "per-thread code")
