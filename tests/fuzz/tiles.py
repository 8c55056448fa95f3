"""Tile operations, each on operands at random places: copies, fills, reductions, scans, atomics and GEMMs."""

import math

from pytile.core import dtypes

from . import lanes, regions
from .draft import EXACT, MOST_ELEMENTS, WILD, Value
from .expressions import condition, tamed, value, value_for

GEMM_DTYPES = [
    *[("float16", "float16", "float32")] * 6,
    *[("bfloat16", "bfloat16", "float32"), ("tfloat32", "tfloat32", "float32"), ("int8", "int8", "int32")] * 2,
    ("float16", "float16", "float16"),
    ("bfloat16", "bfloat16", "bfloat16"),
    ("float32", "float32", "float32"),
    ("float64", "float64", "float64"),
    ("float16", "bfloat16", "float32"),
    ("float8_e4m3fn", "float8_e4m3fn", "float32"),
    ("float8_e5m2", "float8_e4m3fn", "float32"),
    ("uint8", "int8", "int32"),
    ("uint8", "uint8", "int32"),
    ("int16", "int32", "int32"),
]
_NO_TENSOR_CORES = [("float32",) * 3, ("float16", "bfloat16", "float32"), ("int16", "int32", "int32")]


def _result_dtype(d, src):
    return d.dtype() if d.chance(30) else src.dtype


def _consume(d, buffer):
    buffer.unread &= d.chance(50)


def copy(d):
    transposed = d.chance(25)
    src = regions.source(d, lambda buffer: len(buffer.shape) > transposed)
    shape = regions.part(d, src.shape)
    transposed &= len(shape) > 1
    counts = None if transposed else regions.lengths(d, shape, least=-1)
    turned = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    if src.writable and regions.fits(src, turned) and src.accepts(src.limit) and d.chance(15):
        dst = src
    else:
        dst = regions.destination(d, turned, src.limit, _result_dtype(d, src), covered=not counts)
    if dst.storage == src.storage:
        d.features.add("overlapping copy")
    _consume(d, src)
    # An origin takes its shape from the other side, axis for axis if the two buffers have one rank.
    plain = len(src.shape) + len(src.prefix) == len(dst.shape) + len(dst.prefix) == len(shape)
    operands = f"{regions.region(d, src, shape, counts)}, {regions.written(d, dst, turned, counts, point=plain)}"
    d.emit(
        *(f"T.transpose({operands})", "transpose")
        if transposed
        else (f"T.copy({operands}{regions.copy_hint(d)})", "copy")
    )


def fill(d):
    dst = regions.source(d, lambda buffer: buffer.writable)
    shape = regions.part(d, dst.shape)
    place = regions.written(d, dst, shape, regions.lengths(d, shape, least=-1))
    d.emit(f"T.clear({place})" if d.chance(25) else f"T.fill({place}, {value_for(d, dst, 1)})", "fill")


def elementwise(d):
    """A new buffer, computed from those that there are."""
    shape, dtype = regions.source(d).shape, d.dtype()
    shape = shape if math.prod(shape) <= 2 * MOST_ELEMENTS else d.shape()
    dst = d.allocate(d.pick("fragment", "fragment", "shared"), shape, dtype, d.pick(64, 1024, WILD))
    with regions.loop_over(d, shape) as scope:
        d.emit(f"{dst.at(i.text for i in scope.point)} = {value_for(d, dst, 3)}", "parallel")
    regions.written(d, dst, shape)


def store(d):
    """One element, written once for the block."""
    dst = regions.source(d, lambda buffer: buffer.writable)
    dst.unread = True
    d.emit(f"{dst.at([regions.offset(d, n - 1) for n in dst.shape])} = {value_for(d, dst)}", "uniform store")


def _fold_operand(d, adds):
    def suits(buffer):
        return buffer.dtype is not dtypes.bool_ and (not adds or buffer.dtype.is_integer or buffer.limit <= 1024)

    src = regions.source(d, suits)
    shape = regions.part(d, src.shape)
    return src, shape, d.between(0, len(shape) - 1)


def _fold_result(d, src, shape, limit, adds, covered):
    """A destination whose dtype keeps a reduction or a scan exact."""
    dtype = _result_dtype(d, src)
    dst = regions.destination(d, shape, limit, src.dtype if dtype is dtypes.bool_ else dtype, covered)
    exact = not adds or limit <= EXACT or (src.dtype.is_integer and dst.dtype.is_integer)
    if exact and dst.dtype is not dtypes.bool_:
        return dst
    return regions.initialise(d, d.allocate(regions.any_scope(d), shape, src.dtype, max(limit, 4)))


def reduce(d):
    name = d.pick("sum", "sum", "max", "min", "abssum", "absmax")
    adds = "sum" in name
    src, shape, axis = _fold_operand(d, adds)
    keeps = len(shape) == 1 or d.chance(20)
    kept = (*shape[:axis], *[1] * keeps, *shape[axis + 1 :])
    limit, clear = src.limit * (shape[axis] if adds else 1), not d.chance(30)
    counts = regions.lengths(d, shape)
    kept_counts = counts and [*counts[:axis], *[None] * keeps, *counts[axis + 1 :]]
    if adds and not clear and 4 * limit * d.scope.repeats * d.launches < EXACT:
        spare = limit * d.scope.repeats * d.launches
        dst = regions.initialise(d, d.allocate(regions.any_scope(d), kept, src.dtype, 4, spare))
    else:
        clear |= adds
        dst = _fold_result(d, src, kept, limit, adds, covered=clear and not counts)
    _consume(d, src)
    operands = f"{regions.region(d, src, shape, counts)}, {regions.written(d, dst, kept, kept_counts)}"
    options = ("" if clear else ", clear=False") + (", nan_propagate=True" if d.chance(20) else "")
    d.emit(f"T.reduce_{name}({operands}, dim={axis - len(shape) * d.chance(30)}{options})", "reduce")


def scan(d):
    name = d.pick("cumsum", "cumsum", "cumsum", "cummax", "cummin", "cumprod")
    adds = name == "cumsum"
    src, shape, axis = _fold_operand(d, adds)
    limit, counts = src.limit * (shape[axis] if adds else 1), regions.lengths(d, shape)
    if name == "cumprod":  # only products that wrap are the same in any order
        name, limit, adds = ("cumprod", WILD, True) if src.dtype.is_integer else ("cummin", limit, False)
    if src.accepts(limit) and d.chance(35):
        operands = regions.written(d, src, shape, counts)
    else:
        dst = _fold_result(d, src, shape, limit, adds, covered=not counts)
        _consume(d, src)
        operands = f"{regions.region(d, src, shape, counts)}, {regions.written(d, dst, shape, counts)}"
    options = (", reverse=True" if d.chance(35) else "") + (", nan_propagate=True" if d.chance(20) else "")
    d.emit(f"T.{name}({operands}, dim={axis}{options})", "scan")


def atomic_region(d):
    src = regions.source(d, lambda buffer: buffer.limit <= 1024)
    shape, kind = regions.part(d, src.shape), d.pick("add", "add", "max", "min")
    dst = lanes.counter_buffer(d, regions.padded(d, shape), src.limit * d.scope.repeats)
    counts = regions.lengths(d, shape)
    operands = f"{regions.region(d, dst, shape, counts)}, {regions.region(d, src, shape, counts)}"
    d.emit(f"T.atomic_{kind}({operands})", "atomic region")


def gemm_extent(d):
    if d.friendly or d.chance(40):
        return d.pick(16, 16, 32, 32, 64, 8, 48, d.pick(64, 16, 80, 128))
    return d.pick(d.between(1, 9), d.between(1, 40), 24, 17, 33)


def gemm_sizes(d):
    """M, N and K."""
    if d.hopper:
        columns = d.pick(48, 96) if d.threads == 384 else d.pick(16, 32, 64, 64, 8, 48, 128)
        return d.pick(64, 64, 128), columns, d.pick(32, 32, 64, 64, 16)
    return gemm_extent(d), gemm_extent(d), gemm_extent(d)


def gemm_dtypes(d):
    fast = [names for names in GEMM_DTYPES if names[2] in ("float32", "int32") and names not in _NO_TENSOR_CORES]
    return [dtypes.lookup(name) for name in d.pick(*(GEMM_DTYPES if d.chance(d.rarely(100)) else fast))]


def gemm_turns(d, dtype):
    """Whether each operand is transposed. wgmma reads only 16-bit ones across K."""
    return (False, True) if d.hopper and dtype.bytes != 2 and d.chance(85) else (d.chance(25), d.chance(40))


def accumulator(d, shape, dtype, total, blank=False):
    """A fragment to which `total` may be added."""
    buffer = d.allocate("fragment", regions.padded(d, shape) if d.chance(10) else shape, dtype, 4, total)
    if blank and buffer.shape == shape:
        return buffer
    if d.chance(40):
        return regions.initialise(d, buffer)
    d.emit(f"T.clear({buffer.name})")
    d.scope.buffers.append(buffer)
    return buffer


def multiply(d, a, b, c, sizes, turns, clear=""):
    (m, n, k), turn_a, turn_b = sizes, *turns
    left, right = regions.region(d, a, (k, m) if turn_a else (m, k)), regions.region(d, b, (n, k) if turn_b else (k, n))
    options = ", transpose_A=True" * turn_a + ", transpose_B=True" * turn_b + (clear and f", clear_accum={clear}")
    policy = d.pick("", "", ", policy=T.GemmWarpPolicy.FullRow", ", policy=T.GemmWarpPolicy.FullCol")
    a.unread = b.unread = False
    d.emit(f"T.gemm({left}, {right}, {regions.written(d, c, (m, n))}{options}{policy})", "gemm", f"gemm {a.dtype}")
    if "fragment" in (a.scope, b.scope):
        d.features.add("gemm operand in a fragment")


def _gemm_operand(d, shape, dtype):
    suitable = [b for b in d.scope.buffers if b.dtype is dtype and b.scope != "global" and regions.fits(b, shape)]
    suitable = [b for b in suitable if b.limit <= 16 or dtype is dtypes.uint8]
    if suitable and d.chance(40):
        return d.pick(*suitable)
    parent = regions.padded(d, shape) if d.chance(25) else shape
    return regions.initialise(d, d.allocate(d.pick("shared", "shared", "shared", "fragment"), parent, dtype, 4))


def gemm(d):
    """A GEMM, whose result may feed a row reduction and the next GEMM as in attention."""
    (m, n, k), (x, y, z) = gemm_sizes(d), gemm_dtypes(d)
    turns = gemm_turns(d, x)
    a = _gemm_operand(d, (k, m) if turns[0] else (m, k), x)
    while True:
        b = _gemm_operand(d, (n, k) if turns[1] else (k, n), y)
        clear, twice = d.pick("", "", "True", "run-time"), d.chance(15)
        c = accumulator(d, (m, n), z, a.limit * b.limit * k * (1 + twice), blank=clear == "True")
        multiply(d, a, b, c, (m, n, k), turns, condition(d) if clear == "run-time" else clear)
        if twice:
            multiply(d, a, b, c, (m, n, k), turns)
        if c.shape != (m, n) or not d.chance(30):
            return
        a, k, n, turns = _next_operand(d, c, x), n, gemm_extent(d), (False, d.chance(40))


def _next_operand(d, c, dtype):
    d.features.add("chained gemm")
    top = d.allocate("fragment", c.shape[:1], c.dtype, c.limit)
    d.emit(f"T.reduce_max({c.name}, {regions.written(d, top, top.shape)}, dim=1)", "reduce")
    a = d.allocate("fragment", c.shape, dtype, 4)
    with regions.loop_over(d, c.shape) as scope:
        i, j = (variable.text for variable in scope.point)
        v = Value(f"({c.name}[{i}, {j}] - {top.name}[{i}])", c.dtype, 2 * c.limit)
        d.emit(f"{a.name}[{i}, {j}] = {tamed(value(d, c.dtype) if d.chance(20) else v, 4).text}")
    regions.written(d, a, a.shape)
    return a
