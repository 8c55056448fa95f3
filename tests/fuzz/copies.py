"""Copies that the program waits for itself, with any work in between; dependent launch; and clusters."""

import math

from . import regions
from .draft import WILD

_BY_HAND = "per-thread code"  # which plain Python cannot run


def _ring(d):
    """A few stages that no other step knows, a tensor with a tile for each trip, and one for the results."""
    stages, trips, (*outer, last) = d.between(1, 3), d.between(1, 4), d.shape()
    shape, dtype = (*outer, last + -last % d.pick(8, 8, 1)), d.dtype()
    shape = shape if math.prod(shape) <= 1024 else shape[-1:]
    ring, source = d.allocate("shared", (stages, *shape), dtype, WILD), d.input((trips, *shape), dtype, WILD)
    return ring, source, d.tensor((trips, *shape), dtype, source.limit, lead=d.block)


def _whole(buffer, first):
    return buffer.at([first, *(f"0:{n}" for n in buffer.shape[1:])])


def _trips(d, count):
    name = d.name("k")
    bound = d.scalar(count).text if d.chance(30) else count
    return name, d.nested(f"for {name} in range({bound})", jumps=False, repeats=d.scope.repeats * count)


def _start(d, ring, source, trip, takers):
    stage, (*outer, last) = f"({trip}) % {ring.shape[0]}", ring.shape[1:]
    if d.chance(65) or takers != "True" or "strides" in d.arguments[source.name]:
        with d.nested(f"if {takers}"):
            d.emit(f"T.async_copy({_whole(source, trip)}, {_whole(ring, stage)})", "async_copy")
        return
    count, at = math.gcd(last, d.pick(8, 4, 1, 16)), d.name("r")
    with d.nested(f"for {at} in range({d.thread.text}, {math.prod(outer) * last // count}, {d.threads})"):
        point = [
            f"{at} * {count} // {math.prod(ring.shape[axis + 2 :])} % {n}" for axis, n in enumerate(ring.shape[1:])
        ]
        pointers = f"T.address_of({ring.at([stage, *point])}), T.access_ptr({source.at([trip, *point])})"
        d.emit(f"T.ptx_cp_async({pointers}, {count}, {d.pick('None', f'{at} % 3 != 1')})", "ptx_cp_async")
    d.emit("T.ptx_commit_group()")


def loads(d, step):
    """A software pipeline by hand. Its last loads are past the tensor's edge, and nothing waits for them."""
    ring, source, out = _ring(d)
    stages, takers = ring.shape[0], f"{d.thread.text} < {d.pick(1, 32)}" if d.chance(20) else "True"
    for trip in range(stages - 1):
        _start(d, ring, source, str(trip), takers)
    k, loop = _trips(d, source.shape[0])
    with loop:
        _start(d, ring, source, f"{k} + {stages - 1}", takers)
        if d.chance(50):
            step(d)
        with d.nested(f"if {takers}"):
            d.emit(f"T.ptx_wait_group({d.pick(stages - 1, stages - 1, 0, f'{k} % {stages}')})", _BY_HAND)
        d.emit(f"T.copy({_whole(ring, f'{k} % {stages}')}, {_whole(out, k)}{regions.copy_hint(d)})")


def stores(d, step):
    ring, source, out = _ring(d)
    stages, (k, loop) = ring.shape[0], _trips(d, source.shape[0])
    with loop:
        with d.nested(f"if {d.pick('True', 'True', f'{d.thread.text} == 0', f'{d.thread.text} == {d.threads - 1}')}"):
            d.emit(f"T.tma_store_wait({d.between(0, stages - 1)}, read={d.chance(70)})", "tma_store_wait", _BY_HAND)
        d.emit(f"T.copy({_whole(source, k)}, {_whole(ring, f'{k} % {stages}')}{regions.copy_hint(d)})")
        policy = d.pick(None, None, "evict_first", "evict_last")
        d.emit(f"T.tma_copy({_whole(ring, f'{k} % {stages}')}, {_whole(out, k)}, eviction_policy={policy!r})")
        if d.chance(20):
            d.emit("T.tma_store_arrive()")
        if d.chance(50):
            step(d)
    d.emit("T.tma_store_wait(0, read=False)")


def trigger(d):
    """A wait here would come too late for what the kernel has read already."""
    d.emit("T.pdl_trigger()", "dependent launch", _BY_HAND)


def cluster_dims(d, grid):
    return tuple(d.pick(n, n, 1) for n in grid) if d.hopper and d.chance(20) else None


def begin(d, dims):
    """What stands at the start of a kernel, where every block of a cluster still goes the same way."""
    if d.chance(8):
        d.emit("T.pdl_sync()", "dependent launch", _BY_HAND)
    if not dims:
        return
    size, shape, dtype = math.prod(dims), d.shape(), d.dtype()
    own = regions.initialise(d, d.allocate("shared", shape, dtype, WILD))
    heard = d.allocate("shared", shape, dtype, WILD)
    peer = f"(T.block_rank_in_cluster() + {d.between(0, size)}) % {size}" if size > 1 else 0
    if d.chance(50):
        full = d.name("b")
        d.emit(f"{full} = T.alloc_barrier(1)")
        d.emit(f"T.copy_cluster({own.name}, {heard.name}, dst_block={peer}, remote_barrier={full})")
        d.emit(f"T.barrier_wait({full}, 0)", "clusters", _BY_HAND)
    else:
        d.emit(f"T.copy_cluster({own.name}, {heard.name}, dst_block={peer})")
        d.emit(d.pick("T.cluster_sync()", "T.cluster_arrive(); T.cluster_wait()"), "clusters", _BY_HAND)
    regions.publish(d, heard)
    d.scope.buffers.append(heard)
