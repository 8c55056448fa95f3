"""Steps that the front end rewrites into others: views, annotations, reducers, im2col and vector atomics."""

import math
from dataclasses import replace

from pytile.core import dtypes

from . import lanes, regions
from .draft import EXACT, WILD, Buffer, converted
from .expressions import condition, element, tamed, value, within

_INTEGERS = [dtype for dtype in dtypes.ALL if dtype.is_integer]


def _factored(d, size):
    shape = []
    for _ in range(d.between(0, 2)):
        shape.append(d.pick(*(n for n in range(size, 0, -1) if size % n == 0)))
        size //= shape[-1]
    return tuple(d.shuffled([*shape, size]))


def view(d):
    """A second name for an on-chip buffer. Only integers change their dtype, since any bits are one of those."""
    if d.chance(35):
        old = d.allocate(d.pick("shared", "fragment"), d.shape(), d.pick(*_INTEGERS), WILD)
        size = math.prod(old.shape) * old.dtype.bytes
        dtype = d.pick(*(dtype for dtype in _INTEGERS if size % dtype.bytes == 0 and size // dtype.bytes <= 4096))
        new = Buffer(d.name("V"), old.scope, _factored(d, size // dtype.bytes), dtype, converted(WILD, dtype))
        regions.initialise(d, old)
        d.emit(f'{new.name} = T.view({old.name}, {new.shape}, "{dtype}")', "view of another dtype")
    else:
        old = regions.source(d)
        if old.scope == "global":
            return
        new = replace(old, name=d.name("V"), shape=_factored(d, math.prod(old.shape)))
        d.emit(f"{new.name} = T.reshape({old.name}, {new.shape})", "reshape")
    new.storage, new.unread, old.unread = old.storage, True, True
    d.scope.buffers += [new] * 2


def annotated(d):
    """A tensor that is read with a safe value, a layout, or both."""
    tensor = d.input(d.shape())
    if d.chance(60):
        d.emit(f"T.annotate_safe_value({{{tensor.name}: {min(tensor.limit, d.between(1, 4))}}})", "safe value")
    if d.chance(60) and "strides" not in d.arguments[tensor.name]:
        names = list("ijk"[: len(tensor.shape)])
        n = d.pick(*(n for n in (1, 2, 3, 4, 8) if tensor.shape[-1] % n == 0))
        places = ", ".join(d.shuffled([*names[:-1], f"{names[-1]} // {n}", f"{names[-1]} % {n}"]))
        d.emit(f"T.annotate_layout({{{tensor.name}: lambda {', '.join(names)}: [{places}]}})", "layout of a tensor")
    d.scope.buffers += [tensor] * 2
    shape = tuple(n + d.pick(0, 0, 3) for n in tensor.shape)
    dst = regions.destination(d, shape, tensor.limit, tensor.dtype, covered=True)
    d.emit(f"T.copy({tensor.at(f'0:{n}' for n in shape)}, {regions.written(d, dst, shape)})")


def reducer(d):
    """One or two reducers, updated by one loop that may be repeated, and may write other buffers too."""
    shape, trips, reducers = regions.part(d, regions.source(d).shape), d.pick(1, 1, 2, 3), []
    for _ in range(d.pick(1, 1, 2)):
        op = d.pick("sum", "sum", "sum", "max", "min", "bitand", "bitor", "bitxor")
        dtype = d.pick(*_INTEGERS) if "bit" in op or d.chance(30) else d.pick(dtypes.float32, dtypes.float16)
        kept = tuple(n + d.pick(0, 0, 0, 2) for n in d.shuffled(shape) if d.chance(45)) or (1,)
        limit = WILD if dtype.is_integer or op != "sum" else min(4 * math.prod(shape) * trips + 4, EXACT)
        reducers.append((Buffer(d.name("R"), "fragment", kept, dtype, converted(limit, dtype)), op))
        name = reducers[-1][0].name
        d.emit(f'{name} = T.alloc_reducer({kept}, "{dtype}", "{op}")', "reducer")
        d.emit(f"T.reducer_init({name}{d.pick('', ', 3')})")
    targets = [lanes.target(d, shape) for _ in range(d.pick(0, 0, 1))]
    with d.nested(f"for {d.name('k')} in range({trips})" if trips > 1 else "if True"):
        with regions.loop_over(d, shape, regions.lengths(d, shape, least=-1)) as scope:
            lanes.claim(scope, targets)
            for buffer, op in reducers:
                with d.nested(f"if {condition(d) if d.chance(25) else True}"):
                    v = value(d, buffer.dtype) if buffer.dtype.is_integer else tamed(value(d, buffer.dtype), 4)
                    d.emit(f"T.reducer_update({element(d, buffer)}, {v.text})")
            for owned in scope.targets:
                lanes.store(d, owned)
    for buffer, _ in reducers:
        dst = regions.destination(d, buffer.shape, buffer.limit, buffer.dtype, covered=True)
        d.emit(f"T.finalize_reducer({buffer.name}, {regions.written(d, dst, buffer.shape)})")


def im2col(d):
    size, stride, dilation, pad = d.pick(3, 1, 2), d.pick(1, 2), d.pick(1, 2), d.pick(1, 0, 2)
    least = dilation * (size - 1) + 1
    image = d.input((d.between(1, 3), least + d.between(0, 4), least + d.between(0, 4), d.pick(8, 16, 32, 3, 4)))
    shape = d.pick(16, 64, 5), d.pick(16, 32, 8, 7)
    col = regions.destination(d, shape, image.limit, image.dtype, covered=True, scopes=("shared", "fragment"))
    steps = ", ".join(d.bind(within(d, 4)).text for _ in range(2))
    place = regions.written(d, col, shape)
    d.emit(f"T.im2col({image.name}, {place}, {steps}, {size}, {stride}, {dilation}, {pad})", "im2col")


def vector_atomics(d):
    n, count = d.pick(2, 4), min(d.extent(), 64)
    src = d.input((count * n - d.pick(0, 0, 1),), limit=4)
    if src.limit > 4:
        return
    dst, shift = lanes.counter_buffer(d, (count * n + 4,), 4 * d.scope.repeats), d.pick(0, 0, 4, 1)
    with regions.loop_over(d, (count,)) as scope:
        first = f"{scope.point[0].text} * {n}"
        d.emit(f"T.atomic_addx{n}({dst.at([f'{first} + {shift}'])}, {src.at([first])})", "vector atomics")
