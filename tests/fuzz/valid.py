"""Random valid programs: free of races, with every read initialised, and with exact results."""

import math
from dataclasses import replace

import pytile

from . import (
    addresses,
    carries,
    copies,
    digits,
    extras,
    formats,
    integers,
    lanes,
    layouts,
    matrices,
    pipelines,
    quantised,
    regions,
    sorts,
    streams,
    tiles,
    vectors,
    walks,
    warps,
)
from .case import Case
from .draft import WILD, Draft, Index
from .expressions import condition, index

_SWITCHES = [key.value for key in pytile.PassConfigKey if key.value.startswith("pytile.disable_")]


def program(between):
    """A `Case`, made by the choices of `between(low, high)`."""
    d = Draft(between)
    d.kinds = _kinds(d)
    d.scope.indices.append(d.scalar(d.between(-2, 9)))
    launches = d.pick(1, 1, 1, 1, 1, 2)
    if d.chance(8):
        _scratch(d)
    if d.chance(d.rarely(8)):
        d.parameters.append(f'unused: T.Tensor(({2**31},), "int8")')
        d.arguments["unused"] = None
        d.features.add("64-bit indices")
    for _ in range(launches):
        _launch(d, most_steps=5 if launches == 1 else 2)
    if launches > 1:
        d.features.add("several launches")
    options = {key: True for key in _SWITCHES if d.chance(50 if key.endswith("stages") else d.rarely(8))}
    return Case(
        d.source("sm_90a" if d.hopper else d.pick("sm_80", "sm_90a", "sm_75", "sm_90a"), options),
        frozenset(d.features | set(options)),
    )


def _scratch(d):
    """A first launch fills scratch memory, which the rest read directly or through a view."""
    shape, dtype = d.shape(), d.dtype()
    source, name, view = d.input(shape, dtype), d.name("G"), d.name("G")
    d.emit(f'{name} = T.alloc_global({shape}, "{dtype}")', "scratch and views")
    with d.nested(f"with T.Kernel(1, threads={d.pick(32, 50)})"):
        d.emit(f"T.copy({source.name}, {name})")
    d.emit(f'{view} = T.Tensor({shape[::-1]}, "{dtype}", {name}.data)')
    d.scope.buffers += [replace(source, name=name, dynamic=False), replace(source, name=view, shape=shape[::-1])]


def _launch(d, most_steps):
    """A kernel, perhaps under host control flow. Later kernels may read all that it wrote."""
    kind, d.launches = d.pick(*["plain"] * 8, "scalar", "if", "for"), 1
    if kind == "scalar":
        d.scope.indices.append(d.bind(_host_index(d)))
    if kind == "if":
        with d.nested(f"if {_host_index(d).text} != 1", "host if"):
            _kernel(d, most_steps)
    elif kind == "for":
        name, d.launches = d.name("h"), 2
        with d.nested(f"for {name} in range({d.scalar(2).text})", "host loop") as scope:
            scope.indices.append(Index(name, 0, 1))
            _kernel(d, most_steps)
    else:
        _kernel(d, most_steps)
    d.scope.buffers += [buffer for buffer in d.finished if math.prod(buffer.shape) <= 4096]
    d.finished = []


def _host_index(d):
    outer, d.scope = d.scope, replace(d.scope, buffers=[])
    result, d.scope = index(d), outer
    d.features.add("host scalar")
    return result


def _threads(d):
    if d.hopper:
        return (d.pick(128, 128, 128, 256, 256, 384),)
    if d.chance(12):
        d.features.add("threads in 2 or 3 axes")
        return tuple(d.pick(2, 4, 8, 3, 5, 1) for _ in range(d.pick(2, 3)))
    if d.friendly and not d.chance(15):
        return (d.pick(32, 64, 128, 128, 256, 96),)
    return (d.pick(32, 1, 64, 128, d.between(2, 31), d.between(33, 130), d.between(33, 130), 192, _many(d)),)


def _many(d):
    return d.pick(384, 512, 1000, 1024, d.between(131, 1024))


def _number(names, extents):
    """One number for a point, whose first coordinate runs fastest."""
    terms = [f"{name} * {math.prod(extents[:axis])}" if axis else name for axis, name in enumerate(names)]
    return Index(f"({' + '.join(terms)})" if len(terms) > 1 else terms[0], 0, math.prod(extents) - 1)


def _kernel(d, most_steps):
    grid, threads = d.pick((1,), (1,), (1,), (2,), (3,), (2, 2), (2, 3), (3, 2), (1, 2, 2)), _threads(d)
    names = ["bx", "by", "bz"][: len(grid)]
    extents = [d.scalar(n).text if d.chance(20) else str(n) for n in grid]
    cluster = copies.cluster_dims(d, grid)
    options = f"threads={threads if len(threads) > 1 else threads[0]}" + f", cluster_dims={cluster}" * bool(cluster)
    header = f"with T.Kernel({', '.join(extents)}, {options})"
    d.block, d.threads = _number(names, grid), math.prod(threads)
    d.features.add("whole warps" if d.threads % 32 == 0 else "a partial warp")
    with d.nested(
        f"{header} as ({', '.join(names)},)", *["several blocks"] * bool(d.block.high), slot=d.block
    ) as scope:
        scope.indices += [Index(name, 0, n - 1) for name, n in zip(names, grid)]
        ids = [f"T.get_thread_binding({axis})" for axis in range(len(threads))]
        d.thread = d.bind(_number(ids, threads))._replace(varying=True)
        if d.respells:
            for hint in (f"assume(bx < {grid[0]})", "no_set_max_nreg()", "disable_warp_group_reg_alloc()"):
                d.emit(f"T.{hint}", "hints")
        if len(grid) > 1 and d.chance(40):
            d.emit(f'T.use_swizzle({d.between(1, 3)}, order="{d.pick("row", "column")}")', "use_swizzle")
        copies.begin(d, cluster)
        if not cluster and d.chance(d.rarely(6)):
            warps.grid_barriers(d)
        if not d.block.high and d.chance(12):
            _aliases(d)
        if d.chance(50):
            scope.buffers.append(d.input(d.shape()))
        if d.hopper and d.chance(90):
            _gemms(d)
            most_steps = 2
        steps(d, most_steps)
        if d.chance(8):
            lanes.per_thread(d, leaves=True)
        elif d.chance(d.rarely(6)):
            warps.returns(d)


def _gemms(d):
    """A pipeline, perhaps in loops and branches, which a producer warp must follow."""
    kind, before = d.pick("plain", "plain", "loop", "branch") if d.scope.depth < 3 else "plain", len(d.scope.buffers)
    if kind == "loop":
        with lanes.loop(d) as counter:
            d.scope.slot = pipelines.slot_within(d, counter)
            _gemms(d)
    elif kind == "branch":
        lanes.branch(d, lambda d, *_: _gemms(d), "uniform if")
    else:
        (quantised.linear if d.chance(15) else _pipeline)(d)
        _publish(d, d.scope.buffers[before:])


def _aliases(d):
    """Two arguments that overlap."""
    dtype, limit = d.dtype(), d.pick(4, WILD)
    first = d.allocate("global", d.shape(), dtype, limit)
    if "strides" not in d.arguments[first.name]:
        second = d.tensor(first.shape, dtype, first.limit, alias=first)
        second.storage = first.storage
        d.scope.buffers += [first, second] * 2
        del d.finished[-2:]


def steps(d, most=2):
    """Block-wide statements; then what they left in buffers of their own is published."""
    before = len(d.scope.buffers)
    for _ in range(d.between(1, most)):
        step(d)
    _publish(d, d.scope.buffers[before:])


def _publish(d, buffers):
    for buffer in buffers:
        if buffer.unread and buffer.scope != "global":
            regions.publish(d, buffer)


def step(d):
    may_nest = d.scope.depth < 3 and len(d.lines) < 40
    d.pick(*(kind for kind in d.kinds if may_nest or kind not in _COMPOUND))(d)


def _kinds(d):
    """The kinds of step in one program. With only a few, they meet one another more often."""
    if d.hopper and d.chance(60):
        return [_pipeline, _pipeline, tiles.gemm, tiles.gemm, d.pick(*_SIMPLE), d.pick(*_SIMPLE, *_COMPOUND)]
    if d.chance(55):
        return [d.pick(*_SIMPLE), d.pick(*_SIMPLE), *(d.pick(*_SIMPLE, *_COMPOUND) for _ in range(d.between(0, 2)))]
    return _SIMPLE + _COMPOUND


def _scalar(d):
    d.pick(lanes.define, lanes.assign)(d, False)


def _rare(d):
    kind = d.pick("barrier", "tickets", "return")
    if kind == "tickets":
        lanes.tickets(d)
    elif kind == "barrier":
        d.emit("T.sync_threads()", "sync_threads")
    else:
        with d.nested(f"if {condition(d)} and {condition(d)}"):
            d.emit("return", "uniform return")


def _branch(d):
    lanes.branch(d, steps, "uniform if")


def _loop(d):
    regions.source(d)  # something for one iteration to leave to the next
    with lanes.loop(d) as counter:
        d.scope.slot = pipelines.slot_within(d, counter)
        d.features.add("uniform loop")
        steps(d)
        if d.chance(35):
            lanes.jump(d)
            steps(d, 1)


def _crowded(d):
    layouts.crowded(d, _loop)


def _by_hand(d):
    d.pick(copies.loads, copies.loads, copies.stores)(d, lambda d: steps(d, 1))


def _carrying(d):
    carries.names(d, lambda d: steps(d, 1))


def _pipeline(d):
    pipelines.pipeline(d, lambda d: steps(d, 1))


_SIMPLE = [
    *[tiles.copy, lanes.parallel] * 4,
    *[tiles.reduce, tiles.scan, lanes.per_thread, tiles.gemm] * 3,
    *[tiles.elementwise, integers.arithmetic] * 2,
    *[tiles.fill, tiles.store, tiles.atomic_region, lanes.vectorized, lanes.one_thread, lanes.local_tiles],
    *[_scalar, _rare, extras.view, extras.view, extras.reducer, extras.reducer],
    *[addresses.indirect, addresses.indirect, addresses.inline_ptx],
    *[quantised.decode, quantised.linear],
    *[matrices.sparse_gemm, matrices.warp_mma],
    *[layouts.pinned, layouts.pinned, layouts.laid_out, layouts.sized],
    *[formats.packed, formats.packed, formats.vectors, formats.rounding],
    *[extras.annotated, extras.im2col, extras.vector_atomics],
    *[vectors.neighbours, vectors.neighbours, vectors.long_rows],
    *[streams.random_words, streams.scheduled, carries.reductions],
    *[sorts.sort] * 2,
    *[digits.exchange] * 3,
    *[walks.walk, walks.walk, walks.walk, walks.rows, walks.scan],
    *[warps.exchanges, warps.active_lanes, warps.swaps, warps.named_barriers, copies.trigger],
]
_COMPOUND = [_branch, _loop, _pipeline, _pipeline] * 3 + [_crowded, _carrying, _carrying, _by_hand, _by_hand]
