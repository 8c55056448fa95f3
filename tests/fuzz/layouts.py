"""Steps that pin layouts, size shared tiles at run time, or leave so little shared memory that tiles must share it."""

import math

from pytile.core import dtypes

from . import regions
from .draft import converted

_PLACES = "i, j", "j, i", "i * {pitch} + j", "i, (i + j) % {columns}", "j // 2, i, j % 2"


def _digits(d, shape):
    """A random map: the text of a thread and of a slot, and the number of replicas."""
    digits = []
    for name, extent in zip("ijk", shape, strict=False):
        stride = 1
        while stride < extent:
            size = d.pick(2, 2, 4, 8, 32, 3, extent)
            digits.append((f"{name} // {stride} % {size}", size))
            stride *= size
    if len(shape) == 2 and d.chance(20):
        size = d.pick(1, 2, 4, 3)
        digits = [(f"(i * {shape[1]} + j) // {size} % {d.threads}", d.threads)]
    replicas = d.pick(1, 1, 1, 2, 4, 32)
    thread, slot, threads, slots = ["0"], ["0"], 1, 1
    for text, size in d.shuffled([*digits, ("rep", replicas)]):
        if threads * size <= d.threads and (text == "rep" or d.chance(80)):
            thread.append(f"({text}) * {threads}")
            threads *= size
        elif text == "rep":
            replicas = 1
        else:
            slot.append(f"({text}) * {slots}")
            slots *= size
    return " + ".join(thread).replace("rep", "rep" if replicas > 1 else "0"), " + ".join(slot), replicas


def _fragment(d, shape):
    thread, slot, replicas = _digits(d, shape)
    names = ", ".join("ijk"[: len(shape)])
    slots = f", forward_index_fn=lambda {names}: {slot}" if f"* {shape[-1]} + j" not in thread and d.chance(70) else ""
    rep = ", rep" if replicas > 1 else ""
    return f"T.Fragment({shape}, forward_thread_fn=lambda {names}{rep}: {thread}, replicate={replicas}{slots})"


def pinned(d):
    """A fragment or a loop with a layout, and perhaps a loop that can tell. A copy goes on to the later steps."""
    source = regions.source(d)
    shape = regions.part(d, source.shape)
    if not 0 < len(shape) <= 3 or (d.hopper and math.prod(shape) > 1024):
        return
    tile = d.allocate("fragment", shape, source.dtype, source.limit)
    on_loop = d.chance(35)
    if not on_loop:
        d.emit(f"T.annotate_layout({{{tile.name}: {_fragment(d, shape)}}})", "pinned fragment")
    hint = f", loop_layout={_fragment(d, shape)}" if d.chance(25) else ""
    d.emit(f"T.copy({regions.region(d, source, shape)}, {tile.name}{hint})")
    if on_loop or d.chance(50):
        who, point = d.tensor(shape, dtypes.int32, d.threads, lead=d.scope.slot), [d.name("i") for _ in shape]
        option = f", loop_layout={_fragment(d, shape)}" if on_loop else ""
        with d.nested(f"for {', '.join(point)} in T.Parallel({', '.join(map(str, shape))}{option})", "pinned loop"):
            d.emit(f"{who.at(point)} = {d.thread.text} if {tile.at(point)} > 0 else 0", "per-thread code")
    target = regions.destination(d, shape, tile.limit, tile.dtype, covered=True)
    d.emit(f"T.copy({tile.name}, {regions.written(d, target, shape)})")


def laid_out(d):
    """A shared tile with a layout, which the later steps use as any other."""
    dtype, (rows, columns) = d.dtype(), (d.extent(), d.extent())
    rows = min(rows, max(2048 // columns, 1))
    tile = d.allocate("shared", (rows, columns), dtype, min(4, converted(4, dtype)))
    places = [place.format(pitch=columns + d.pick(1, 4, 8), columns=columns) for place in _PLACES]
    if rows % 8 == 0 and columns * dtype.bytes % 128 == 0:
        width, unit = 128 // dtype.bytes, 16 // dtype.bytes
        places += [f"j // {width}, i, (j % {width} // {unit} ^ i % 8) * {unit} + j % {unit}"] * 5
    d.emit(f"T.annotate_layout({{{tile.name}: lambda i, j: [{d.pick(*places)}]}})", "layout of a shared tile")
    regions.initialise(d, tile).unread = True


def sized(d):
    """A shared tile as wide as a tensor whose extent is dynamic."""
    rows, columns, source, tile = d.between(1, 4), d.extent(), d.name("G"), d.name("S")
    d.parameters.append(f'{source}: T.Tensor(({d.size("dynamic shared tile")},), "int32")')
    d.arguments[source] = {"shape": (columns,), "dtype": "int32", "limit": 64}
    out, width = d.tensor((rows, columns), dtypes.int32, 128, lead=d.scope.slot), f"{source}.shape[0]"
    d.emit(f'{tile} = T.alloc_shared(({rows}, {width}{d.pick("", " + 1", " * 2")}), "int32")')
    i, j = d.name("i"), d.name("i")
    with d.nested(f"for {i} in range({rows})"):
        d.emit(f"T.copy({source}, {tile}[{i}, 0:{width}])")
    with d.nested(f"for {i}, {j} in T.Parallel({rows}, {width})"):
        d.emit(f"{out.at([i, j])} = {tile}[{rows - 1} - {i}, {width} - 1 - {j}] + {i}")


def crowded(d, steps):
    """Some steps, while one tile holds all but a few kilobytes of shared memory."""
    if d.chance(30):
        d.emit(f"T.annotate_min_blocks_per_sm({d.pick(2, 4, 32)})", "hints")
    if "crowded shared memory" in d.features:
        return
    name, size = d.name("S"), ((227 if d.hopper else 163) - d.pick(8, 16, 32, 64)) * 256
    d.emit(f'{name} = T.alloc_shared(({size},), "int32")', "crowded shared memory")
    d.emit(f"{name}[{size - 1}] = 3")
    steps(d)
    d.emit(f"{d.tensor((1,), dtypes.int32, 3, lead=d.scope.slot).at(['0'])} = {name}[{size - 1}]")
