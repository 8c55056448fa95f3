"""Scalar code: the bodies of T.Parallel, and what each thread runs by itself.

An iteration of T.Parallel owns one element of each buffer that the loop writes, and reads no other
element of those. So does a thread within a loop whose trip count differs between threads. Other
per-thread code runs in lockstep, and may read anything.
"""

import math
from contextlib import contextmanager

from pytile.core import dtypes

from . import regions
from .draft import EXACT, WILD, Buffer, Index, Value, converted
from .expressions import cast, condition, element, index, tamed, value, value_for, within

_EXACT_SUMS = {dtypes.float16: 2048, dtypes.bfloat16: 256}
_PUT = "template <class T> __device__ void put(T* place, T value) { *place = value; }"
ATOMIC_DTYPES = [dtypes.int32, dtypes.float32, *(dtype for dtype in dtypes.ALL if dtype.bits >= 16)]


def loop_header(d, most=4):
    """A loop with any kind of bounds: (its header, its variable, the most trips)."""
    name, trips, kind = d.name("k"), d.between(0, most), d.pick("range", "T.serial", "T.unroll")
    form = d.pick("count", "count", "steps", "run-time count", "run-time count", "run-time steps")
    if form == "count":
        return f"for {name} in {kind}({trips})", Index(name, 0, max(trips - 1, 0)), trips
    if form == "run-time count" and kind == "T.serial" and trips:
        d.features.add("T.Persistent")
        tiles = f"[{within(d, most + 1).text}, 3], 3, {trips % 3}, group_size={1 + trips % 2}"
        return f"for {name}, {name}_column in T.Persistent({tiles})", Index(name, 0, most - 1), most
    if form == "run-time count":
        return f"for {name} in {kind}({within(d, most + 1).text})", Index(name, 0, most - 1), most
    step = d.pick(1, 2, 3, -1, -2)
    if form == "steps":
        start = Index(str(first := d.between(-3, 5)), first, first)
    else:
        start = d.bind(index(d, 1))
        d.features.add("run-time step")
    stride = step if form == "steps" else f"({within(d, 2).text} + 1) * {step}"
    variable = Index(name, start.low + min(step * trips, 0), start.high + max(step * trips, 0))
    return f"for {name} in {kind}({start.text}, {start.text} + {step * trips}, {stride})", variable, trips


@contextmanager
def loop(d, varying=False, **changes):
    """The block of a `for` or a `while`, which may be left early."""
    if d.chance(20):
        counter = Index(d.name("w"), 0, 4, varying)
        d.emit(f'{counter.text} = T.alloc_var("int32", 0)')
        header, variable, trips = f"while {counter.text} < {within(d, 5).text}", counter, 4
    else:
        header, variable, trips = loop_header(d)
    repeats = d.scope.repeats * max(trips, 1)
    with d.nested(header, header.split()[0], jumps=True, repeats=repeats, **changes) as scope:
        if header.startswith("while"):
            d.emit(f"{variable.text} += 1")
        scope.indices += [variable._replace(varying=varying)] * 2
        yield variable


def jump(d):
    with d.nested(f"if {condition(d)}"):
        word = d.pick("break", "continue")
        d.emit(word, word)


def branch(d, body, feature):
    with d.nested(f"if {condition(d)}", feature):
        body(d)
    if d.chance(15):
        with d.nested(f"elif {condition(d)}"):
            body(d)
    if d.chance(45):
        with d.nested("else"):
            body(d)


def define(d, varying):
    """A snapshot or a mutable scalar. Only code with the same `varying` assigns it; None is T.Parallel's own."""
    v, name = value(d, d.dtype()), d.name("v")
    if d.chance(55):
        d.emit(f'{name} = T.alloc_var("{v.dtype}", {v.text})', "alloc_var")
        d.scope.values.append(Value(name, v.dtype, converted(max(v.limit, 64), v.dtype), varying, True))
    else:
        d.emit(f'{name} = T.cast({v.text}, "{v.dtype}")')
        d.scope.values.append(v._replace(text=name, varying=varying))


def assign(d, varying):
    variables = [v for v in d.scope.values if v.mutable and v.varying == varying and (d.scope.personal or not varying)]
    if not variables:
        return define(d, varying)
    variable = d.pick(*variables)
    v = value(d, variable.dtype)
    if variable.dtype is not dtypes.bool_ and d.chance(60):
        v = Value(f"({variable.text} + {v.text})", v.dtype, converted(variable.limit + v.limit, v.dtype))
    d.emit(f'{variable.text} = T.cast({tamed(v, variable.limit).text}, "{variable.dtype}")')


def _placement(d, extents):
    """A one-to-one map from points to a tile: (the tile's shape, a function from a point's names to indices)."""
    kind = d.pick("same", "same", "same", "same", "permuted", "flat", "split")
    if kind == "flat":
        strides = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
        return (math.prod(extents),), lambda at: ["(" + " + ".join(f"{i} * {s}" for i, s in zip(at, strides)) + ")"]
    if kind == "split":
        n = d.pick(2, 4, 8, 3, 32)
        return (*extents[:-1], -(-extents[-1] // n), n), lambda at: [
            *at[:-1],
            f"({at[-1]} // {n})",
            f"({at[-1]} % {n})",
        ]
    order = d.shuffled(range(len(extents))) if kind == "permuted" else range(len(extents))
    return tuple(extents[axis] for axis in order), lambda at: [at[axis] for axis in order]


def target(d, extents, scopes=None):
    """A buffer, and a function that gives each point its own element of it."""
    shape, place = _placement(d, extents)
    buffer = regions.destination(d, shape, d.pick(4, 64, WILD), d.dtype(), scopes=scopes)
    extra = len(buffer.shape) - len(shape)
    leading, forms = [regions.offset(d, size - 1) for size in buffer.shape[:extra]], []
    for size, n in zip(buffer.shape[extra:], shape):
        turned = f"({{}} + {d.between(1, 9)}) % {n}"  # which for n = 1 would drop the variable, and so be refused
        odd = [f"{n - 1} - {{}}", turned if n > 1 else "{}", "{} * 2" if 2 * n <= size else "{}"]
        form = d.pick(*odd, "({} ^ 1)" if n % 2 == 0 else "{}") if d.chance(20) else "{}"
        start = regions.offset(d, 0 if "*" in form else size - n, buffer.scope == "global")
        forms.append(form if start == "0" else f"{start} + {form}")
    buffer.unread = True
    return buffer, lambda point: buffer.at(
        leading + [f.format(i) for f, i in zip(forms, place([i.text for i in point]))]
    )


def counter_buffer(d, shape, total):
    """A buffer for atomics to which `total` may be added in any order, and whether all blocks share it."""
    dtype = d.pick(*ATOMIC_DTYPES)
    dtype = dtypes.int32 if dtype.is_float and 4 * total * (d.block.high + 1) > _EXACT_SUMS.get(dtype, EXACT) else dtype
    if d.chance(35):
        total *= (d.block.high + 1) * d.launches
        if not dtype.is_float or 4 * total <= _EXACT_SUMS.get(dtype, EXACT):
            d.features.add("atomics across blocks")
            limit = converted(4 + total, dtype)
            return d.tensor(shape, dtype, limit, limit - 4)
    scope = d.pick("shared", "global") if d.launches == 1 else "shared"
    buffer = regions.initialise(d, d.allocate(scope, shape, dtype, 4, total))
    buffer.unread = True
    return buffer


def statements(d, varying=True, most=3):
    """A few statements for an iteration or a thread, which store to the scope's targets."""
    for _ in range(d.between(1, most)):
        deep = d.scope.depth > 4
        kind = d.pick("store", "store", "store", "define", "assign", "assign", "branch", "loop", "jump", "local")
        if kind == "define":
            define(d, varying)
        elif kind == "assign":
            assign(d, varying)
        elif kind == "branch" and not deep:
            branch(d, lambda d: statements(d, varying, 2), "scalar if")
        elif kind == "loop" and not deep:
            with loop(d, bool(varying)):
                statements(d, varying, 2)
        elif kind == "jump" and d.scope.jumps:
            jump(d)
        elif kind == "local" and d.chance(40):
            _local_array(d)
        else:
            store(d)


def store(d, owned=None):
    buffer, text = owned or d.pick(*d.scope.targets)
    if d.chance(10) and buffer.scope in ("shared", "global") and buffer.dtype.bits >= 16 and buffer.limit < WILD:
        name, kind = d.name("old"), d.pick("max", "min")
        d.emit(f"{name} = T.atomic_{kind}({text}, {value_for(d, buffer)}, return_prev=True)", "atomic result")
        d.scope.values.append(Value(name, buffer.dtype, buffer.limit, d.scope.personal))
    elif d.chance(6) and buffer.scope == "shared":
        d.emit(f"T.import_source({_PUT!r})", "call_extern")
        v = f'T.cast({value_for(d, buffer)}, "{buffer.dtype}")'
        d.emit(f'T.call_extern("handle", "put", T.access_ptr({text}, "w"), {v})  # means {text} = {v}')
    else:
        d.emit(f"{text} = {value_for(d, buffer)}")


def _local_array(d):
    n, dtype = d.pick(4, 2, 8, 3), d.dtype()
    local = Buffer(d.name("L"), "local", (n,), dtype, converted(64, dtype))
    d.emit(f'{local.name} = T.alloc_local(({n},), "{dtype}")', "local")
    lane = Index(d.name("e"), 0, n - 1)
    with d.nested(f"for {lane.text} in {d.pick('T.vectorized', 'T.serial', 'T.unroll')}({n})") as scope:
        scope.indices += [lane] * 3
        d.emit(f"{local.at([lane.text])} = {value_for(d, local, 1)}")
    if d.chance(50):
        d.emit(f"{element(d, local)} = {value_for(d, local, 1)}")
    name = d.name("v")
    d.emit(f"{name} = {element(d, local)}")
    d.scope.values.append(Value(name, dtype, local.limit, d.scope.personal))


def claim(scope, targets):
    scope.targets = tuple({buffer.storage: (buffer, at(scope.point)) for buffer, at in targets}.values())
    scope.claims = {buffer.storage: (buffer, text) for buffer, text in scope.targets}


def _histogram(d, counts, kind):
    order = d.pick("", "", "", ', memory_order="acq_rel"')
    v = tamed(value(d, d.dtype(), 1), 4)
    d.emit(f"T.atomic_{kind}({element(d, counts)}, {v.text}{order})", f"atomic_{kind}")


def parallel(d):
    """A T.Parallel whose body branches, loops, gathers, and may count with atomics."""
    shape = regions.part(d, regions.source(d).shape)
    targets = [target(d, shape) for _ in range(d.pick(1, 2, 2, 3))]
    counts = counter_buffer(d, d.shape(), 4 * math.prod(shape) * d.scope.repeats) if d.chance(15) else None
    with regions.loop_over(d, shape, regions.lengths(d, shape, least=-1)) as scope:
        d.features.add("parallel")
        claim(scope, targets)
        scope.personal = "per-thread code" in d.features and d.chance(15)
        if counts:
            scope.claims[counts.storage] = None
            _histogram(d, counts, d.pick("add", "add", "max", "min"))
        if d.chance(10):
            with d.nested(f"if {condition(d)}"):
                d.emit("continue", "continue in T.Parallel")
        if d.chance(50):
            statements(d, varying=True if scope.personal else None)
        for owned in scope.targets:
            store(d, owned)


def tickets(d):
    """Old values that form a permutation, whatever order the iterations take."""
    shape = d.shape()
    counter = d.allocate("shared", (1,), d.pick(dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.int16), WILD)
    d.emit(f"T.clear({counter.name})")
    out = d.tensor((math.prod(shape) + 1,), dtypes.int32, -dtypes.int32.min, lead=d.block)
    with regions.loop_over(d, shape), d.nested(f"if {condition(d)}"):
        old = d.name("old")
        d.emit(f"{old} = T.atomic_add({counter.name}[0], 1, return_prev=True)", "atomic result")
        d.emit(f"{out.at([old])} = {old}")


@contextmanager
def as_thread(d):
    scope = d.scope
    scope.point, scope.personal, jumps, scope.jumps = (d.thread,), True, scope.jumps, False
    d.features.add("per-thread code")
    yield scope
    scope.point, scope.personal, scope.jumps, scope.targets, scope.claims = (), False, jumps, (), {}


def per_thread(d, leaves=False):
    """Statements that every thread runs with its own number. If it `leaves`, some threads return."""
    active = d.pick(d.threads, d.threads, d.between(1, d.threads), min(d.threads, d.extent()))
    targets = [target(d, (active,), ("global",) if leaves else None) for _ in range(d.pick(1, 2))]
    counts = counter_buffer(d, d.shape(), 4 * d.threads * d.scope.repeats) if d.chance(15) else None

    def lockstep(d):
        for _ in range(d.between(1, 3)):
            kind, scope = d.pick("store", "store", "store", "define", "assign", "branch", "loop", "even loop"), d.scope
            chosen = [d.pick(*targets)]
            if kind == "branch" and scope.depth < 4:
                branch(d, lockstep, "per-thread if")
            elif kind == "even loop" and scope.depth < 4:
                k = Index(d.name("k"), 0, 1, True)
                with d.nested(f"for {k.text} in range({d.pick('2', d.scalar(2).text)})", "lockstep loop") as inner:
                    inner.indices.append(k)
                    lockstep(d)
                    if d.chance(30):
                        with d.nested(f"if {k.text} == {d.scalar(d.between(0, 1)).text}"):
                            d.emit(d.pick("break", "continue"))
                        lockstep(d)
            elif kind == "loop" and scope.depth < 4 and d.chance(30):
                with d.nested(f"for _ in range({d.thread.text} % 3)", "loop that threads leave apart"):
                    lockstep(d)
            elif kind in ("define", "assign"):
                (define if kind == "define" else assign)(d, True)
            elif kind == "loop":
                claim(scope, chosen)
                with loop(d, True):
                    d.features.add("per-thread loop")
                    statements(d)
                scope.claims = {}
            else:
                buffer, at = chosen[0]
                d.emit(f"{at(scope.point)} = {value_for(d, buffer)}")

    with as_thread(d) as scope:
        if d.chance(25):
            _shuffle(d)
        if counts:
            scope.claims = {counts.storage: None}
            _histogram(d, counts, d.pick("add", "add", "max", "min"))
            scope.claims = {}
        if leaves:
            with d.nested(f"if {condition(d)}"):
                d.emit("return", "per-thread return")
        if active == d.threads:
            lockstep(d)
        else:
            with d.nested(f"if {d.thread.text} < {active}", point=(d.thread._replace(high=active - 1),)):
                lockstep(d)


def _shuffle(d):
    v, name, width = value(d, d.dtype(), 1), d.name("v"), d.pick(32, 32, 16, 4)
    calls = [f"T.shfl_up({v.text}, {d.between(0, 5)}, {width})", f"T.shfl_sync({v.text}, 0, {width})"]
    if d.respells:
        calls[1] = f"T.tvm_warp_shuffle(0xFFFFFFFF, {v.text}, 0, {width}, 32)"
    if d.threads % 32 == 0:  # in a partial warp these would read lanes that are not there
        calls += [f"T.shfl_{kind}({v.text}, {within(d, width).text}, {width})" for kind in ("xor", "down", "sync")]
    if d.chance(20):
        calls, v = [f"T.ballot({condition(d)})"], Value("", dtypes.uint32, dtypes.uint32.max)
    elif d.chance(30):
        votes = [
            f"T.{name}({condition(d)})" for name in ("any_sync", "all_sync", "syncthreads_count", "syncthreads_or")
        ]
        reductions = [f"T.{name}({tamed(v, 4).text})" for name in ("warp_reduce_sum", "warp_reduce_max")]
        calls, v = [f'T.cast({call}, "int32")' for call in votes + reductions], Value("", dtypes.int32, 1024)
        d.features.add("vote")
    d.emit(f"{name} = {d.pick(*calls)}", "shuffle")
    d.scope.values += [Value(name, v.dtype, v.limit, True)] * 2


def vectorized(d):
    """Each thread, or each iteration of a T.Parallel, moves a run of neighbouring elements."""
    n, by_thread = d.pick(4, 8, 2, 16, 3, 6), d.threads <= 256 and d.chance(60)
    count = d.threads if by_thread else min(d.extent(), 128)
    src = regions.source(d, lambda buffer: len(buffer.shape) <= 2)
    src = src if d.chance(40) else d.input((count * n + d.pick(0, 0, -1, 5),))
    dst = regions.destination(d, (count * n,), src.limit, d.pick(src.dtype, d.dtype()), scopes=("shared", "global"))
    if dst.storage == src.storage:
        return
    dst.unread = True
    leads = [[regions.offset(d, size - 1) for size in buffer.shape[:-1]] for buffer in (src, dst)]
    starts = [regions.offset(d, max(b.shape[-1] - count * n, 0), b.scope == "global") for b in (src, dst)]
    with as_thread(d) if by_thread else regions.loop_over(d, (count,)) as scope:
        scope.claims = {dst.storage: None}
        lane = Index(d.name("e"), 0, n - 1)
        flat = Index(f"({scope.point[0].text} * {n} + {lane.text})", 0, count * n - 1)
        wrap = f" % {src.shape[-1]}" if src.scope != "global" and src.shape[-1] < count * n else ""
        read = Value(src.at([*leads[0], f"{starts[0]} + {flat.text}{wrap}"]), src.dtype, src.limit)
        with d.nested(f"for {lane.text} in T.vectorized({n})", "T.vectorized", point=(flat,)):
            line = f"{dst.at([*leads[1], f'{starts[1]} + {flat.text}'])} = "
            if d.chance(35):
                with d.nested(f"if {condition(d)}"):
                    d.emit(line + read.text)
            else:
                d.emit(line + (value_for(d, dst) if d.chance(35) else cast(read, dst.dtype).text))


def one_thread(d):
    """One thread walks a buffer in order, so it may read what it has just written."""
    buffer = regions.source(d, lambda buffer: buffer.writable)
    buffer.unread = True
    with as_thread(d), d.nested(f"if {d.thread.text} == {d.between(0, d.threads - 1)}", "one thread"):
        k = Index(d.name("k"), 0, min(buffer.shape[-1], 16) - 1, True)
        kind = d.pick("range", "T.unroll", "T.vectorized")
        with d.nested(f"for {k.text} in {kind}({k.high + 1})", point=(k,)):
            for _ in range(d.pick(1, 1, 2)):
                d.emit(f"{element(d, buffer)} = {value_for(d, buffer)}")


def local_tiles(d):
    """Each thread copies a run of elements to a local, reduces or scans it, and copies it out."""
    n, dtype = d.pick(4, 8, 2, 3, 16) if d.threads <= 128 else 2, d.pick(dtypes.float32, dtypes.float16, dtypes.int32)
    src, size = d.input((d.threads * n - d.pick(0, 0, 1, n),), dtype, 4), d.threads * n
    dst = regions.destination(d, (size,), 4 * n, dtype, scopes=("shared", "global"))
    dst.unread, local, start = True, d.name("L"), f"{d.thread.text} * {n}"
    lead = [regions.offset(d, size - 1) for size in dst.shape[:-1]]
    with as_thread(d):
        d.emit(f'{local} = T.alloc_local(({n},), "{dtype}")', "local tile operations")
        d.emit(f"T.copy({src.at([d.pick(start, f'{start}:{start} + {n}')])}, {local})")
        calls = f"T.cumsum({local})", f"T.cummax({local}, reverse=True)", f"T.reduce_sum({local}, {local}[0:1])"
        d.emit(d.pick(*calls, f"T.copy({local}[::-1], {local})", f"T.fill({local}[1:], {within(d, 4).text})"))
        d.emit(f"T.copy({local}, {dst.at([*lead, f'{start}:{start} + {n}'])})")
