"""Code written for warps: their barriers and votes, swaps and fences, named barriers, returns and grid barriers."""

from pytile.core import dtypes

from . import lanes, regions
from .draft import WILD, Index
from .expressions import condition, within

_WORDS = dtypes.int32, dtypes.uint32, dtypes.int64
_ANY = -dtypes.int32.min


def _record(d):
    """The text of an element for each thread, whose value is compared."""
    return d.tensor((d.threads,), dtypes.int32, _ANY, lead=d.block).at([d.thread.text])


def _mix(d, record, text):
    d.emit(f"{record} = T.int32({record}) * 3 + T.int32({text})")


def _choice(d, group):
    """A number below 4 on which each `group` of neighbouring threads agrees."""
    number = f"{d.thread.text} // {group}"
    if d.chance(50):
        return f"(({number} + {d.between(0, 3)}) % 4)"
    return f"({d.input((d.threads,), dtypes.int32, 4).at([number])} % 4)"


def _neighbour(d, reach):
    """A thread of the same group of `reach`."""
    t, step = d.thread.text, d.pick(1, 7, reach // 2)
    other = d.pick(f"{t} // {reach} * {reach} + ({t} + {step}) % {reach}", f"{t} // {reach} * {reach}", f"({t} ^ 1)")
    return f"T.min({other}, {d.threads - 1})"


def _slots(d):
    """An element for each thread, which any may read."""
    return regions.initialise(d, d.allocate(d.pick("shared", "shared", "global"), (d.threads,), dtypes.int32, WILD))


def _code(d, slots, record, barriers, group, depth=0):
    """Exchanges, with `barriers` that may or may not cover them. Each `group` of threads goes one way."""
    for _ in range(d.between(2, 4)):
        kind = d.pick("write", "write", "read", "read", "barrier", "barrier", "barrier", "vote", "branch", "loop")
        if kind == "write":
            d.emit(f"{slots.at([d.thread.text])} = {record} + {d.between(1, 9)}")
        elif kind == "read":
            _mix(d, record, slots.at([_neighbour(d, d.pick(32, 32, 32, 16, 64))]))
        elif kind == "barrier":
            d.emit(d.pick(*barriers))
        elif kind == "vote":
            vote = d.pick("T.ballot({} % 3 == 0)", "T.match_any_sync({} % 3)", "T.any_sync({} % 5 == 0)")
            d.emit(f"{(name := d.name('v'))} = {vote.format(record)}")
            _mix(d, record, name)
        elif kind == "branch" and depth < 2:
            for header in (f"if {_choice(d, group)} < 2", "else")[: d.pick(1, 2)]:
                with d.nested(header):
                    _code(d, slots, record, barriers, group, depth + 1)
        elif kind == "loop" and depth < 2:
            with d.nested(f"for {(k := d.name('k'))} in range({d.pick(2, _choice(d, group))})"):
                _code(d, slots, record, barriers, group, depth + 1)
                if d.chance(30):
                    with d.nested(f"if {k} == {_choice(d, group)}"):
                        d.emit(d.pick("break", "continue", "T.loop_break()"))
                    _code(d, slots, record, barriers, group, depth + 1)


def exchanges(d):
    slots, record = _slots(d), _record(d)
    with lanes.as_thread(d):
        d.features.add("T.sync_warp")
        fence = f"T.threadfence{d.pick('', '_block', '_system')}()"
        _code(d, slots, record, ["T.sync_warp()"] * 4 + [fence], d.pick(32, 32, 64, 1024))


def active_lanes(d):
    """Lanes go their own ways, and vote among those that are there."""
    record = _record(d)

    def code(depth):
        for _ in range(d.between(1, 3)):
            kind = d.pick("vote", "vote", "branch", "loop", "jump") if depth < 3 else "vote"
            if kind == "branch":
                lanes.branch(d, lambda _: code(depth + 1), "per-thread if")
            elif kind == "loop":
                with d.nested(f"for {(k := d.name('k'))} in range({_choice(d, 1)})", jumps=True) as scope:
                    scope.indices.append(Index(k, 0, 2, True))
                    code(depth + 1)
            elif kind == "jump" and d.scope.jumps:
                lanes.jump(d)
            else:
                d.emit(f"{(mask := d.name('m'))} = T.tvm_warp_activemask()", "T.activemask")
                calls = f"T.ballot({condition(d)}, {mask})", f"T.shfl_sync({record}, T.ffs({mask}) - 1, mask={mask})"
                d.emit(f"{(name := d.name('v'))} = {d.pick(mask, *calls)}")
                _mix(d, record, name)

    with lanes.as_thread(d) as scope:
        scope.indices.append(d.thread)
        code(0)
        scope.indices.pop()


def swaps(d):
    """Each thread swaps an element of its own, and all change one in ways that have no order."""
    dtype, record = d.pick(*_WORDS), _record(d)
    own = regions.initialise(
        d, d.allocate(d.pick("shared", "global"), (d.threads,), d.pick(*_WORDS, dtypes.int16), WILD)
    )
    common = regions.initialise(d, d.allocate(d.pick("shared", "global"), (3,), dtype, WILD))
    own.unread = common.unread = True
    mine, ours = own.at([d.thread.text]), common.at([f"{d.thread.text} % 3"])
    order = repr(d.pick(None, None, "acq_rel", "seq_cst"))
    with lanes.as_thread(d):
        expected = d.pick(mine, f"{mine} + {_choice(d, 1)}")
        call = d.pick(
            f"T.atomic_exch({mine}, {record}, {order})", f"T.atomic_cas({mine}, {expected}, {record}, {order})"
        )
        d.emit(f"{(old := d.name('old'))} = {call}", "atomic swaps")
        _mix(d, record, old)
        if d.threads > 128 or d.chance(60):
            d.emit(f"T.atomic_{d.pick('and', 'or', 'xor')}({ours}, {record}, {order})", "bitwise atomics")
            return
        with d.nested("while True", "compare-and-swap loop"):
            d.emit(f'{(seen := d.name("old"))} = T.atomic_load({ours}, "relaxed")')
            with d.nested(f"if T.atomic_cas({ours}, {seen}, {seen} + 5) == {seen}"):
                d.emit("break")


def named_barriers(d, leaves=False):
    """Each pair of warps exchanges across a barrier of its own. If it `leaves`, some lanes of each warp return."""
    if -d.threads % 64 >= 32 or d.threads > 256:
        return
    slots, record = _slots(d), _record(d)
    with lanes.as_thread(d), d.nested(f"for {d.name('k')} in range({d.pick(1, 2, _choice(d, 64))})"):
        with d.nested(f"if {leaves} and {d.thread.text} % 32 > 0 and ({record} + {_choice(d, 1)}) % 4 == 0"):
            d.emit("T.thread_return()")
        barrier = f"T.sync_threads(1 + {d.thread.text} // 64, 64)"
        d.emit(f"{slots.at([d.thread.text])} = {record}")
        d.emit(barrier, "named barriers")
        _mix(d, record, slots.at([_neighbour(d, 64)]))
        d.emit(barrier)


def returns(d):
    """The end of a kernel, in which threads return while the others go on with votes and barriers."""
    if d.chance(25):
        return named_barriers(d, leaves=True)
    slots, record, t = _slots(d), _record(d), d.thread.text
    fragment = regions.initialise(d, d.allocate("fragment", (4, 32), dtypes.int32, 4))
    by_index = d.chance(35)  # the whole block then still helps with a tile operation
    with lanes.as_thread(d):
        for _ in range(d.pick(1, 1, 2)):
            leaves = (
                f"{t} % {d.pick(3, 32, 64)} >= {d.pick(1, 2, 20)}" if by_index else f"{_choice(d, d.pick(1, 32))} == 0"
            )
            with d.nested(f"if {leaves}"):
                d.emit("T.thread_return()", "T.thread_return")
            whole = ["T.sync_threads()", f"{record} += T.syncthreads_count({t} % 2 == 0)"] * d.chance(50)
            _code(d, slots, record, ["T.sync_warp()", *whole], 1024 if whole else 32)
        if by_index:
            sums = d.tensor((4,), dtypes.int32, _ANY, lead=d.block)
            d.emit(f"T.reduce_sum({fragment.name}, {sums.at([':'])})")


def grid_barriers(d):
    """At the start of a kernel, which no block has left yet, each block reads what another wrote."""
    blocks, shape = d.block.high + 1, d.shape()[-1:]
    posts, heard = d.tensor((blocks, *shape), dtypes.int32, _ANY), d.tensor(shape, dtypes.int32, _ANY, lead=d.block)
    own = regions.initialise(d, d.allocate(d.pick("shared", "fragment", "global"), shape, dtypes.int32, WILD))
    whole = f"0:{shape[0]}"
    with d.nested(d.pick("if True", f"for {d.name('k')} in range({within(d, 1).text} + 2)"), "per-thread code"):
        d.emit(f"T.copy({own.at([whole])}, {posts.at([d.block.text, whole])})")
        d.emit("T.sync_grid()", "T.sync_grid")
        d.emit(f"T.copy({posts.at([f'({d.block.text} + 1) % {blocks}', whole])}, {heard.at([whole])})")
        d.emit("T.sync_grid()")
        d.emit(f"T.copy({heard.at([whole])}, {own.at([whole])})")
    if own.scope != "global":
        regions.publish(d, own)
