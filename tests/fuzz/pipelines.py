"""T.Pipelined loops: tiles loaded in every spelling, and all that may keep a load from being pipelined."""

import math

from pytile.core import dtypes

from . import lanes, regions, tiles
from .draft import WILD, Index
from .expressions import condition, within


def pipeline(d, step):
    """`step` writes any block-wide statement."""
    stages = d.pick(1, 1, 0) if d.chance(33) else d.pick(2, 3, 2, 4)
    trips = d.between(0, 2 * max(stages, 2) + 1)
    repeats = d.scope.repeats * max(trips, 1)
    if multiplies := d.chance(92 if d.hopper else 45):
        (m, n, k), (x, y, z) = tiles.gemm_sizes(d), tiles.gemm_dtypes(d)
        turns = tiles.gemm_turns(d, x)
        wanted = [((k, m) if turns[0] else (m, k), x, 4), ((n, k) if turns[1] else (k, n), y, 4)]
    else:
        wanted = [(_aligned(d, d.shape()), d.dtype(), d.pick(4, WILD)) for _ in range(d.pick(1, 1, 2))]
    loads = [_plan(d, *each, trips) for each in wanted]
    if multiplies:
        c = tiles.accumulator(d, (m, n), z, loads[0][0].limit * loads[1][0].limit * k * max(trips, 1))

    table = _table(d, max(trips, 1)) if d.chance(20) else None

    def consume(d, counter):
        for tile, source, axis in loads:
            if tile in d.scope.buffers and d.chance(d.rarely(25)):
                with d.nested(f"if {condition(d)}", "guarded pipeline load"):
                    _load(d, tile, source, axis, counter)
            else:
                _load(d, tile, source, axis, _looked_up(table, counter) if table and d.chance(50) else counter)
                if tile not in d.scope.buffers:
                    d.scope.buffers.append(tile)
        if d.chance(d.rarely(8)):
            lanes.jump(d)
        if multiplies:
            clear = f"{counter.text} == {d.between(0, 1)}" if d.chance(15) else ""
            tiles.multiply(d, loads[0][0], loads[1][0], c, (m, n, k), turns, clear)
            if c.shape == (m, n) and d.chance(40):
                _mask(d, c, counter)
        for tile, source, axis in loads:
            if d.chance(15 if multiplies else 85):
                regions.publish(d, tile)
            if source.writable and source.accepts(tile.limit) and d.chance(70):
                ahead = f"({counter.text} + {d.pick(1, 2, 0)}) * {tile.shape[axis]}"
                box = [f"{ahead}:{ahead} + {n}" if at == axis else f"0:{n}" for at, n in enumerate(tile.shape)]
                d.emit(f"T.copy({tile.name}, {source.at(box)})", "pipeline writes its source")
        for _ in range(d.pick(0, 0, 1, 2)):
            step(d)

    for _ in range(2 if d.chance(12) and not multiplies else 1):
        name, start = d.name("k"), d.pick(0, 0, 0, 1, 3)
        stop = d.pick(str(start + trips), d.scalar(start + trips).text, f"{start} + {within(d, trips + 1).text}")
        header = f"for {name} in T.Pipelined({f'{start}, ' if start else ''}{stop}, num_stages={stages})"
        counter = Index(f"({name} - {start})" if start else name, 0, max(trips - 1, 0))
        features = "T.Pipelined", f"{stages} stages", *["zero-trip pipeline"] * (trips == 0)
        with d.nested(header, *features, jumps=True, repeats=repeats, slot=slot_within(d, counter)) as scope:
            scope.indices += [counter] * 2
            if d.chance(15):
                step(d)
            if d.chance(25):
                with d.nested(f"if {f'{table}[{counter.text}] != 1' if table else condition(d)}"):
                    consume(d, counter)
            else:
                consume(d, counter)
    for tile, _, _ in loads:
        tile.unread = d.chance(d.rarely(50))


def _table(d, size):
    """The name of a tile of small integers that is filled once, from a tensor."""
    source, name, scope = d.input((size,), dtypes.int32, 4), d.name("table"), d.pick("shared", "fragment", "local")
    d.emit(f'{name} = T.alloc_{scope}(({size},), "int32")', "table")
    with d.nested(f"for {(i := d.name('i'))} in T.{'serial' if scope == 'local' else 'Parallel'}({size})"):
        d.emit(f"{name}[{i}] = {source.at([i])}{d.pick('', ' // 2')}")
    return name


def _looked_up(table, counter):
    return counter._replace(text=f"({table}[{counter.text}] % {counter.high + 1})")


def _mask(d, c, counter):
    """As attention's, which hides nothing in some trips."""
    rows, columns = c.shape
    i, j, edge = (
        d.name("i"),
        d.name("j"),
        d.pick(0, 1, columns - 1, columns - 2, 2 * columns, d.between(0, 4 * columns)),
    )
    edge, key = d.scalar(edge).text if d.chance(50) else edge, f"{counter.text} * {columns} + {j}"
    tests = (
        f"{key} <= {edge} + {i}",
        f"{key} < {edge}",
        f"{key} + {edge} >= {rows} + {i}",
        f"{i} < {rows - d.pick(0, 0, 1)}",
    )
    kept, element = f"{d.pick(*tests)} and {d.pick(*tests)}", c.at([i, j])
    with d.nested(f"for {i}, {j} in T.Parallel({rows}, {columns})", "mask"):
        d.emit(f"{element} = " + d.pick(f"{element} if {kept} else 0", f"T.if_then_else(not ({kept}), 0, 1)"))


def slot_within(d, counter):
    """The scope's slot, told apart by a loop's counter too unless that makes the outputs large."""
    slot, count = d.scope.slot, counter.high - counter.low + 1
    if count == 1 or (slot.high + 1) * count > 24:
        return slot
    return Index(f"({slot.text} * {count} + {counter.text} - {counter.low})", 0, (slot.high + 1) * count - 1)


def _aligned(d, shape):
    """Most often a shape whose rows cp.async can take."""
    rounded = (*shape[:-1], shape[-1] + -shape[-1] % d.pick(8, 4, 16, 1))
    return rounded if math.prod(rounded) <= 2048 else shape


def _plan(d, shape, dtype, limit, trips):
    """A shared tile, the tensor that it is loaded from, and the axis along which the loop walks that."""
    tile, axis = d.allocate("shared", shape, dtype, limit), d.between(0, len(shape) - 1)
    if d.chance(25):
        regions.initialise(d, tile)
    whole = [n * max(trips, 1) if at == axis else n for at, n in enumerate(shape)]
    whole = tuple(max(n + d.pick(0, 0, 0, 8, -8, *[16] if d.hopper else [-4, -1, 3]), 1) for n in whole)
    if d.chance(d.rarely(15)):
        source = regions.initialise(d, d.allocate("global", whole, dtype, limit))
    else:
        source = d.input(whole, d.dtype() if d.chance(d.rarely(5)) and limit < WILD else dtype, limit)
    return tile, source, axis


def _load(d, tile, source, axis, counter):
    shift = d.pick(counter.text, counter.text, counter.text, within(d, counter.high + 2).text)
    reads_tile = any(f"{each.name}[" in shift for each in d.scope.buffers if each.storage == tile.storage)
    if d.chance(25) or reads_tile:  # a loop that read it while writing it would race
        shift = d.bind(Index(shift, 0, 0)).text
    starts = ["0", "0", "0", "8", "1"]
    if not d.chance(d.rarely(100)):  # a negative constant would count from the end
        starts = ["0", "0", "16", d.bind(Index(f"({within(d, 3).text} - 1) * 16", -16, 16)).text]
    origin = [f"{shift} * {n}" if at == axis else d.pick(*starts) for at, n in enumerate(tile.shape)]
    spelling = d.pick("origin", "slices", "origin", "loop", "if", "if_then_else", "conditional", "partial", "non-zero")
    if (spelling == "partial" and tile not in d.scope.buffers) or (d.hopper and d.chance(85)):
        spelling = "origin"
    d.features.add(f"load by {spelling}")
    if spelling in ("origin", "slices"):
        keys = origin if spelling == "origin" else [f"{o}:{o} + {n}" for o, n in zip(origin, tile.shape)]
        d.emit(f"T.copy({source.at(keys)}, {tile.name}{regions.copy_hint(d)})")
        return
    bounds = [d.between(0, n) for n in source.shape]
    bounds = [d.scalar(bound).text if d.chance(50) else bound for bound in bounds]
    with regions.loop_over(d, tile.shape) as scope:
        scope.claims = {tile.storage: None}
        indices = [f"{o} + {i.text}" for o, i in zip(origin, scope.point)]
        tests = [f"{i} {d.pick('<', '<', '<', '<=', '>=')} {bound}" for i, bound in zip(indices, bounds)]
        guard = d.pick(tests[-1], " and ".join(tests), tests[0], condition(d))
        place, read = tile.at(i.text for i in scope.point), source.at(indices)
        other = 1 if spelling == "non-zero" else 0
        if spelling == "loop":
            d.emit(f"{place} = {read}")
        elif spelling == "if_then_else":
            d.emit(f"{place} = T.if_then_else({guard}, {read}, 0)")
        elif spelling == "conditional":
            d.emit(f"{place} = " + d.pick(f"{read} if {guard} else 0", f"0 if not ({guard}) else {read}"))
        else:
            with d.nested(f"if {guard}"):
                d.emit(f"{place} = {read}")
            if spelling != "partial":
                with d.nested("else"):
                    d.emit(f"{place} = {other}")
