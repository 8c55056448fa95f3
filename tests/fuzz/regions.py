"""Operands of tile operations: buffers that hold values already, and regions at odd places in them."""

import math

from pytile.core import dtypes

from . import expressions
from .draft import MOST_ELEMENTS, WILD, Index


def fits(buffer, shape):
    last = buffer.shape[len(buffer.shape) - len(shape) :]
    return len(buffer.shape) >= len(shape) and all(n <= size for n, size in zip(shape, last))


def padded(d, shape):
    """The shape of a parent that has room around a tile."""
    pads = (0, 0, 8, 16) if d.friendly else (0, 1, 2, 5)
    parent = tuple(n + d.pick(*pads, n) for n in shape)
    parent = (d.between(1, 3), *parent) if d.chance(20) else parent
    return parent if math.prod(parent) <= 2 * MOST_ELEMENTS else shape


def part(d, shape):
    """The shape of some region of a buffer, most often the whole."""
    if not d.chance(35):
        return shape
    shape = shape[d.between(0, len(shape) - 1) if d.chance(30) else 0 :]
    return tuple(d.pick(n, max(n // 2, 1), max(n // 2, 1) if d.friendly else d.between(1, n)) for n in shape)


def offset(d, slack, unbounded=False):
    """Where a region starts: at most `slack`, unless it may hang over an edge."""
    unit = d.pick(8, 8, 8, 4, 1) if d.friendly else 1
    if unbounded and d.chance(15):
        d.features.add("past the edge")
        return d.bind(Index(f"({expressions.within(d, 4).text} - 1) * {unit}", -unit, 2 * unit)).text
    if slack >= unit and d.chance(40):
        d.features.add("run-time offset")
        start = expressions.within(d, slack // unit + 1)
        return d.bind(start._replace(text=start.text if unit == 1 else f"{start.text} * {unit}")).text
    return str(d.between(0, slack // unit) * unit)


def lengths(d, shape, least=1):
    """None, or for each axis None or the name of a run-time extent from `least` to the tile's."""
    if not d.chance(18):
        return None
    d.features.add("run-time extent")

    def length(n):
        if d.chance(35):  # the compiler knows no bound for it
            return d.scalar(d.pick(n, d.between(least, n))).text
        return d.bind(Index(f"{expressions.within(d, n - least + 1).text} + {least}", least, n)).text

    return [length(n) if d.chance(60) else None for n in shape]


def region(d, buffer, shape, counts=None, point=False):
    """The text of a region of `buffer` with this shape, or with `counts` in its place. `point` allows an origin."""
    if buffer.shape == shape and not (buffer.prefix or buffer.dynamic or counts) and not d.chance(12):
        return buffer.name
    if buffer.shape == shape and buffer.dynamic and not (buffer.prefix or counts or 1 in shape) and d.chance(50):
        d.features.add("whole dynamic tensor")
        return buffer.name
    is_global, extra = buffer.scope == "global", len(buffer.shape) - len(shape)
    keys = [offset(d, size - 1) for size in buffer.shape[:extra]]
    if point and not counts and d.chance(30):
        return buffer.at(
            keys + [offset(d, max(size - n, 0), is_global) for size, n in zip(buffer.shape[extra:], shape)]
        )
    for size, n, count in zip(buffer.shape[extra:], shape, counts or [None] * len(shape)):
        step = d.pick(-1, 2, 3, -2) if d.chance(6 if d.friendly else 25) else 1
        step = step if (n - 1) * abs(step) < size else 1
        reach = (n - 1) * abs(step)
        first = offset(d, max(size - 1 - reach, 0), is_global)
        if step != 1:
            d.features.add("strided region" if step > 0 else "reversed region")
        if step < 0 and count and first.isdigit():
            start, stop = int(first) + reach, f"{int(first) + reach} - {count} * {-step}"
        elif step < 0 and first.isdigit():
            start, stop = int(first) + reach, int(first) - 1 if int(first) else ""
        elif step < 0:
            start, stop = f"{first} + {reach}", f"{first} + {reach} - {count or n} * {-step}"
        elif count:
            start, stop = first, f"{first} + {count} * {step}"
        else:
            start, stop = first, int(first) + reach + 1 if first.isdigit() else f"{first} + {reach + 1}"
        keys.append(f"{start}:{stop}" + (f":{step}" if step != 1 else ""))
    return buffer.at(keys)


def loop_over(d, shape, counts=None):
    """The block of a T.Parallel over `shape`."""
    point = tuple(Index(d.name("i"), 0, n - 1) for n in shape)
    extents = [count or str(n) for n, count in zip(shape, counts or [None] * len(shape))]
    names = ", ".join(i.text for i in point)
    return d.nested(f"for {names} in T.Parallel({', '.join(extents)}{width_hint(d)})", point=point, jumps=False)


def width_hint(d):
    if not d.chance(10):
        return ""
    d.features.add("coalesced_width")
    return f", coalesced_width={d.pick(1, 2, 4, 8, 16, 3)}"


def copy_hint(d):
    if not d.chance(60 if d.friendly else 15):
        return width_hint(d)
    d.features.add("prefer_instruction")
    return ', prefer_instruction="tma"'


def initialise(d, buffer):
    """Write the whole of a new buffer, and bring it into scope."""
    kind = "given" if buffer.scope == "global" else d.pick("copy", "copy", "loop", "fill")
    if kind == "copy":
        dtype = d.dtype() if d.chance(20) else buffer.dtype
        shape = padded(d, buffer.shape) if d.chance(40) else buffer.shape
        source = d.input(shape, dtype, WILD if buffer.accepts(WILD) and d.chance(50) else min(buffer.room, 4))
        d.emit(f"T.copy({region(d, source, buffer.shape, point=True)}, {buffer.name}{copy_hint(d)})", "copy")
    elif kind == "loop":
        with loop_over(d, buffer.shape) as scope:
            d.emit(f"{buffer.at(i.text for i in scope.point)} = {expressions.value_for(d, buffer)}", "parallel")
    elif kind == "fill":
        d.emit(f"T.fill({buffer.name}, {expressions.value_for(d, buffer, 0)})", "fill")
    d.scope.buffers.append(buffer)
    return buffer


def any_scope(d):
    return d.pick(*d.scopes)


def source(d, suits=lambda buffer: True):
    """A buffer with values in it, for which `suits` holds. It must hold for a writable matrix of small floats."""
    found = [buffer for buffer in reversed(d.scope.buffers) if suits(buffer)]
    while not found or d.chance(12):
        buffer = initialise(d, d.allocate(any_scope(d), d.shape(), d.dtype(), d.pick(4, 4, 4, 64, WILD)))
        if suits(buffer):
            return buffer
        if not found:
            return initialise(d, d.allocate(any_scope(d), (d.extent(), 8), dtypes.float32, 4))
    return d.pick(*found, *(buffer for buffer in found if buffer.unread))


def destination(d, shape, limit, dtype, covered=False, scopes=None):
    """A buffer with room for a tile whose values reach `limit`. If the caller has it `covered`, it may be blank."""
    found = [b for b in d.scope.buffers if fits(b, shape) and b.accepts(limit) and b.scope in (scopes or b.scope)]
    if found and d.chance(d.reuse):
        buffer = d.pick(*reversed(found))
    else:
        scope, parent = d.pick(*scopes) if scopes else any_scope(d), padded(d, shape) if d.chance(35) else shape
        buffer = d.allocate(scope, parent, dtype, max(limit, 4))
        if covered and parent == shape and scope != "global":
            return buffer
        initialise(d, buffer)
    return buffer


def written(d, buffer, shape, counts=None, point=False):
    """The region that an operation writes, of a buffer from `destination`. Call it after naming what is read."""
    buffer.unread = True
    if buffer in d.scope.buffers:
        return region(d, buffer, shape, counts, point)
    d.scope.buffers.append(buffer)
    return buffer.name


def publish(d, buffer):
    """Copy a buffer to a tensor of its own, so that its values are compared."""
    buffer.unread = False
    slot, shape = d.scope.slot, buffer.shape
    if slot.high and d.chance(40):  # tiles one after another, the last of them cut short
        whole = (shape[0] * (slot.high + 1) - d.between(0, shape[0] - 1), *shape[1:])
        out = d.tensor(whole, buffer.dtype, buffer.limit)
        place = out.at([f"{slot.text} * {shape[0]}", *["0"] * (len(shape) - 1)])
    else:
        place = d.tensor(shape, buffer.dtype, buffer.limit, lead=slot).at(f"0:{n}" for n in shape)
    d.emit(f"T.copy({buffer.name}, {place}{copy_hint(d)})")
