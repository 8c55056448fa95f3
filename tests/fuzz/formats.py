"""Steps on 4-bit elements, on vectors, and with rounding modes. Each reads and writes tensors of its own."""

import math

from pytile.core import dtypes
from pytile.core.rounding import MODES

from . import regions
from .draft import WILD, Buffer
from .expressions import condition

_NOT_PYTHON = "scratch and views"  # which plain.py does not run


def _packed_tensor(d, shape, dtype, writable):
    """Random bytes, and a 4-bit view of them. None if they do not lie densely."""
    halved = (*shape[:-1], shape[-1] // 2)
    octets = d.tensor(halved, dtypes.uint8, 255, lead=d.block if writable else None, writable=writable)
    if "strides" in d.arguments[octets.name]:
        return None
    view = Buffer(d.name("V"), "global", shape, dtype, WILD, prefix=octets.prefix)
    d.emit(f'{view.name} = T.view({octets.name}, (*{octets.name}.shape[:-1], {shape[-1]}), "{dtype}")', _NOT_PYTHON)
    return view


def _move(d, src, dst, shape):
    """From a region of one buffer to a region of another, in one of the ways that the language has."""
    way, counts = d.pick("copy", "copy", "copy", "loop", "loop", "mirror", "threads", "fill"), regions.lengths(d, shape)
    if way in ("copy", "fill"):
        target = regions.region(d, dst, shape, counts)
        d.emit(
            f"T.fill({target}, 3)" if way == "fill" else f"T.copy({regions.region(d, src, shape, counts)}, {target})"
        )
        return
    starts = [[regions.offset(d, size - n) for size, n in zip(each.shape, shape)] for each in (src, dst)]

    def assign(point):
        read = [*point[:-1], f"{shape[-1] - 1} - {point[-1]}"] if way == "mirror" else point
        old, new = (
            buffer.at([f"{start} + {i}" for start, i in zip(origin, at)])
            for buffer, origin, at in zip((src, dst), starts, (read, point))
        )
        d.emit(d.pick(f"{new} = {old}", f"{new} = -{old}", f"{new} = {old} if {old} > {new} else {new}"))

    if way == "threads" and "fragment" not in (src.scope, dst.scope):
        k, size = d.name("k"), math.prod(shape)
        d.emit("T.sync_threads()", "per-thread code")
        with d.nested(f"for {k} in range({d.thread.text}, {size}, {d.threads})"):
            assign([f"{k} // {math.prod(shape[axis + 1 :])} % {n}" for axis, n in enumerate(shape)])
        d.emit("T.sync_threads()")
        return
    with regions.loop_over(d, shape, counts) as scope:
        point = [i.text for i in scope.point]
        with d.nested(f"if {d.pick(True, True, f'{point[-1]} % 3', f'{point[-1]} < {shape[-1] // 2}')}"):
            assign(point)


def packed(d):
    """4-bit elements go from a tensor, through some tiles, to another."""
    shape, kind = d.shape()[-2:], d.pick(dtypes.int4, dtypes.uint4, dtypes.float4_e2m1fn)

    def room():
        return tuple(n + d.pick(0, 0, 0, 8, 1, 3) for n in shape)

    def even():
        *rows, length = room()
        return (*rows, length + length % 2)

    src, out = _packed_tensor(d, even(), kind, False), _packed_tensor(d, even(), kind, True)
    if not (src and out):
        return
    for _ in range(d.between(0, 2)):
        scope, dtype = d.pick("shared", "shared", "fragment"), d.pick(kind, kind, kind, dtypes.float16, dtypes.int4)
        tile = Buffer(d.name("P"), scope, room(), dtype, WILD)
        d.emit(f'{tile.name} = T.alloc_{scope}({tile.shape}, "{dtype}")')
        d.emit(f"T.fill({tile.name}, {d.between(0, 6)})")
        _move(d, src, tile, shape)
        src = tile
    d.features.add("4-bit elements")
    _move(d, src, out, shape)


def vectors(d):
    """Each point of a loop loads vectors, combines them, and stores one."""
    dtype = d.pick(dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.int8, dtypes.int64)
    lanes, count = d.pick(2, 2, 4, 8, 3, 16), min(d.extent(), 48)
    src = d.input((count * lanes + d.pick(0, 0, 8, -1),), dtype, 4)
    out = d.tensor((count * lanes - d.pick(0, 0, 1),), dtype, WILD if dtype.is_float else -dtype.min, lead=d.block)
    with regions.loop_over(d, (count,)) as scope:
        start, a, b = f"{scope.point[0].text} * {lanes}", d.name("v"), d.name("v")

        def keys(shift, stride=1):
            first = f"{start} + {shift}"
            return [d.pick(f"T.Ramp({first}, {stride}, {lanes})", f"{first} : {first} + {lanes * stride} : {stride}")]

        d.emit(f"{a} = {src.at(keys(0))} + 0", "vectors", _NOT_PYTHON)
        d.emit(f"{b} = T.Shuffle([{src.at(keys(d.pick(0, 1, lanes), d.pick(1, 1, 2)))}], {d.shuffled(range(lanes))})")
        result = d.pick(f"{a} * {b}", f"{a} - {b}", f"T.max({a}, T.abs({b}))", f"T.if_then_else({a} < {b}, -{a}, 2)")
        d.emit(f"{out.at(keys(0))} = {d.pick(result, f'{result} if {condition(d)} else {b}')}")


def rounding(d):
    """Exactly rounded operations and casts, on any bits."""
    shape, dtype = d.shape(), d.pick(dtypes.float32, dtypes.float32, dtypes.float64, dtypes.float16, dtypes.bfloat16)
    operands = [d.input(shape, dtype, WILD) for _ in range(3)]
    out = d.tensor(shape, dtypes.float64, WILD, lead=d.block)
    name, arity = d.pick(("add", 2), ("sub", 2), ("mul", 2), ("fdiv", 2), ("fmaf", 3), ("fsqrt", 1), ("frcp", 1))
    narrow = d.pick(dtype, dtype, "float16", "bfloat16", "float8_e5m2", "float4_e2m1fn", "int16")
    with regions.loop_over(d, shape) as scope:
        point = [i.text for i in scope.point]
        result = f'T.ieee_{name}({", ".join(each.at(point) for each in operands[:arity])}, "{d.pick(*MODES)}")'
        d.emit(f'{out.at(point)} = T.cast({result}, "{narrow}", "{d.pick(*MODES)}")', "rounding modes", _NOT_PYTHON)
