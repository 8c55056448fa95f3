"""Threads that pass values through memory, at indices made of the digits of their numbers.

Each access is one-to-one, so no statement races with itself. Its digits are nearly those of the others, so that threads
keep their elements, or trade them within a warp, or across warps: each needs another barrier, or none.
"""

import math
from contextlib import ExitStack

from pytile.core import dtypes

from .case import Case
from .draft import EXACT, WILD, Draft


def exchange(d):
    if d.chance(25):
        return running_totals(d)
    slots = d.pick(1, 2, 4, 4, 8, 6) if d.threads <= 256 else d.pick(1, 2)
    trade = _Trade(d, slots)
    for buffer in trade.buffers:
        d.emit(f"T.copy({d.input(buffer.shape, buffer.dtype, WILD).name}, {_whole(buffer)})", "digit indices")
    trade.steps([])
    for buffer in trade.buffers:
        buffer.unread = True
        d.scope.buffers.append(buffer)


def _whole(buffer):
    return buffer.at(f"0:{n}" for n in buffer.shape)


def _factors(number):
    prime = next((p for p in range(2, number + 1) if number % p == 0), None)
    return [prime, *_factors(number // prime)] if prime else []


class _Trade:
    def __init__(self, d, slots):
        self.d, self.slots, self.size, self.is_fixed = d, slots, slots * d.threads, False
        own = [("slot", n, math.prod(_factors(slots)[:at])) for at, n in enumerate(_factors(slots))]
        others = [("thread", n, math.prod(_factors(d.threads)[:at])) for at, n in enumerate(_factors(d.threads))]
        self.usual = own[: (cut := d.pick(len(own), 0, d.between(0, len(own))))] + others + own[cut:]
        columns = math.prod(n for _, n, _ in self.usual[: d.between(0, len(self.usual))])
        shape, dtype = d.pick((self.size,), (self.size // columns, columns)), d.pick(dtypes.int32, dtypes.int16)
        self.stages = d.pick(0, 0, 2, 2, 3) if self.size <= 1024 else 0
        shape = (self.stages, *shape) if self.stages else shape
        self.buffers = [d.allocate(d.pick("shared", "shared", "global"), shape, dtype, WILD) for _ in range(2)]

    def steps(self, counters):
        d = self.d
        for _ in range(d.between(1, 3)):
            kind = d.pick(
                "threads",
                "threads",
                "threads",
                "parallel",
                "loop",
                "loop",
                "branch",
                "sync",
                "pipeline",
                "barrier",
                "pace",
            )
            if kind == "loop" and len(counters) < 2:
                name, bounds = d.name("k"), d.scalar(3).text if d.chance(30) else d.pick("2", "3", "1, 8, 3")
                with d.nested(f"for {name} in range({bounds})"):
                    self.steps([*counters, name])
            elif kind == "pace":
                self.at_own_pace(counters)
            elif kind == "pipeline":
                self.pipeline(counters)
            elif kind == "barrier":
                self.threads(counters)
                d.emit("T.sync_threads()", "sync_threads")
                self.threads(counters)
            elif kind == "parallel":
                self.parallel(counters)
            elif kind == "sync" and d.threads % 32 == 0:
                with d.nested(f"if {d.pick('True', f'{d.thread.text} // 32 % 2 == 0')}"):
                    d.emit("T.sync_warp()", "per-thread code")
            elif kind == "branch":
                with d.nested(f"if {self.condition(counters)}"):
                    self.threads(counters)
                    self.threads(counters)
                with d.nested("else"):
                    self.threads(counters)
            else:
                self.threads(counters)

    def at_own_pace(self, counters):
        """A loop that warps, or lanes, leave at different times."""
        d, k = self.d, self.d.name("k")
        with d.nested(f"if {self.condition(counters) if d.chance(25) else True}"):
            with d.nested(f"for {k} in range({d.thread.text} // {d.pick(32, 32, 32, 64, 8)} % 3 + 1)"):
                for _ in range(d.between(1, 2)):
                    self.threads([*counters, k])

    def condition(self, counters):
        d, thread = self.d, self.d.thread.text
        tests = f"{thread} < 32", f"{thread} // 32 % 2 == 1", f"{thread} % 32 == 0", f"{thread} % 4 < 2"
        return d.pick(*tests, f"{thread} < {d.between(1, d.threads)}", *(f"{thread} // 32 == {k}" for k in counters))

    def place(self, buffer, numbers, counters):
        """An element for each thread and slot. A digit may turn with a loop's counter, or with the top digit."""
        d, digits = self.d, list(self.usual)
        if len(digits) > 1 and d.chance(35):
            a, b = (d.between(0, min(len(digits) - 1, d.pick(3, 5, 12))) for _ in range(2))
            digits[a], digits[b] = digits[b], digits[a]
        values = [f"{numbers[kind]} // {unit} % {extent}" for kind, extent, unit in digits]
        if len(digits) > 1 and d.chance(35):
            at = d.between(0, len(digits) - 2)
            values[at] = f"({values[at]} + {d.pick('1', values[-1], *counters * 3)}) % {digits[at][1]}"
        flat = " + ".join(f"{value} * {math.prod(n for _, n, _ in digits[:at])}" for at, value in enumerate(values))
        flat = f"({flat or 0})"
        if counters and d.chance(15):
            flat = f"(({flat} + {d.pick(*counters)} * {d.pick(1, self.slots, 32)}) % {self.size})"
        return self.element(buffer, flat, counters)

    def element(self, buffer, flat, counters):
        columns, stage = buffer.shape[-1], self.stage(counters)
        is_flat = len(buffer.shape) == len(stage) + 1
        return buffer.at([*stage, *([flat] if is_flat else [f"{flat} // {columns}", f"{flat} % {columns}"])])

    def stage(self, counters):
        """The leading index, if the buffers have stages."""
        d = self.d
        return [f"({d.pick('0', *counters * 4)} + {d.pick(0, 0, 1, 2)}) % {self.stages}"] if self.stages else []

    def pipeline(self, counters):
        """Copies that land later, in a tile that the threads then read."""
        d, (target, tile) = self.d, self.buffers
        if tile.scope == "shared" and not self.stages:
            source, k = d.input((3, *tile.shape), tile.dtype, WILD), d.name("k")
            fresh = d.allocate("shared", tile.shape, tile.dtype, WILD)
            with d.nested(f"for {k} in T.Pipelined(3, num_stages={d.pick(0, 2, 2, 4)})"):
                d.emit(f"T.copy({source.at([k, *[':'] * len(tile.shape)])}, {fresh.name}, disable_tma=True)")
                self.buffers, self.is_fixed = [target, fresh], True
                d.pick(self.threads, self.parallel)([*counters, k])
                self.buffers, self.is_fixed = [target, tile], False

    def pair(self):
        """The buffer to write, and the one to read."""
        return self.buffers if self.is_fixed else self.d.shuffled(self.buffers)

    def assign(self, numbers, counters, salt):
        d = self.d
        target, source = self.pair()
        written = self.place(target, numbers, counters)
        read = d.pick(self.place(source, numbers, counters), self.place(source, numbers, counters), written, "7")
        d.emit(f'{written} = T.cast({read} ^ ({" + ".join([salt, *counters])}), "{target.dtype}")')

    def threads(self, counters):
        d, slot = self.d, self.d.name("e")
        with ExitStack() as nests:
            if d.chance(15):
                nests.enter_context(d.nested(f"if {self.condition(counters)}"))
            kind = d.pick("T.vectorized", "T.unroll", "range")
            if self.slots > 1 and d.chance(12):  # each thread's run overlaps the next one's
                target, source = self.pair()
                step = d.pick(1, 2, self.slots // 2)
                nests.enter_context(d.nested(f"for {slot} in {kind}({self.slots})", "per-thread code"))
                to, at = (
                    self.element(b, f"({d.thread.text} * {n} + {slot})", counters)
                    for b, n in [(target, step), (source, self.slots)]
                )
                d.emit(f"{to} = {at}")
                return
            nests.enter_context(d.nested(f"for {slot} in {kind}({self.slots})", "per-thread code"))
            for _ in range(d.pick(1, 1, 2)):
                self.assign({"thread": d.thread.text, "slot": slot}, counters, f"{d.thread.text} * 8 + {slot}")

    def parallel(self, counters):
        d, point = self.d, self.d.name("i")
        width = d.pick("", "", *(f", coalesced_width={n}" for n in (1, 2, 4)))
        if d.chance(30):
            target, source = self.pair()
            d.emit(f"T.copy({_whole(source)}, {_whole(target)}{width})")
            return
        by_slots = {"thread": f"({point} // {self.slots})", "slot": f"({point} % {self.slots})"}
        by_threads = {"thread": f"({point} % {d.threads})", "slot": f"({point} // {d.threads})"}
        with d.nested(f"for {point} in T.Parallel({self.size}{width})"):
            self.assign(d.pick(by_slots, by_threads), counters, point)


def running_totals(d):
    """Reductions in a loop, side by side or one after the other, whose results it may or may not read."""
    shape, dtype = (d.pick(1, 2, 3, 8), d.pick(64, 256, 100, 250)), d.pick(dtypes.int32, dtypes.float32)
    dim, source, k = d.pick(0, 1, 1), d.input((7, *shape), dtype, 4), d.name("k")
    tile = d.allocate("fragment", shape, dtype, 4)
    totals = [d.allocate("fragment", (shape[1 - dim],), dtype, EXACT) for _ in range(d.pick(1, 1, 2, 3))]
    seen = d.tensor((7, shape[1 - dim]), dtype, EXACT, lead=d.block)
    for total in totals:
        d.emit(f"T.fill({total.name}, 2)")
    with d.nested(f"for {k} in range({d.pick('4', '1, 7, 2', d.scalar(3).text)})", "running totals"):
        d.emit(f"T.copy({source.at([k, ':', ':'])}, {tile.name})")
        for total in totals:
            op = d.pick("sum", "sum", "max", "min", "absmax")
            d.emit(f"T.reduce_{op}({tile.name}, {total.name}, dim={dim}, clear={d.chance(30)})")
            if d.chance(40):
                d.emit(f"T.copy({total.name}, {seen.at([k, ':'])})")
            if d.chance(10):
                with d.nested(f"if {k} == 1"):
                    d.emit(d.pick("break", "continue"))
    for total in totals:
        d.emit(f"T.copy({total.name}, {_whole(d.tensor(total.shape, dtype, EXACT, lead=d.block))})")


def meeting_program(between):
    """Two roles that trade values within tiles of their own, between the arrivals and waits of common mbarriers."""
    d = Draft(between)
    sizes = d.pick(64, 128), d.pick(32, 64)
    out = d.tensor((2, 2, 128), dtypes.int32, -dtypes.int32.min)
    trips = d.pick("4", d.scalar(3).text)
    # Who arrives at each mbarrier, and by how many phases their waits lag. Only two that lag by none make a barrier.
    plans = [d.pick({0: 0, 1: 0}, {0: 0, 1: 0}, {0: 0}, {1: 0}, {0: 1}) for _ in range(d.between(1, 3))]
    with d.nested(f"with T.Kernel(1, threads={sum(sizes)})"):
        d.emit("t = T.get_thread_binding()")
        for number, plan in enumerate(plans):
            d.emit(f"m{number} = T.alloc_barrier({sum(sizes[role] for role in plan)})")
        for role, size in enumerate(sizes):
            d.emit(f's{role} = T.alloc_shared((2, {size}), "int32")')
            d.emit(f"T.fill(s{role}, {role + 1})")
        for role, size in enumerate(sizes):
            own = f"(t - {role * sizes[0]})"

            def trade(role=role, size=size, own=own):
                for _ in range(d.pick(0, 1, 1, 2)):
                    to, flip = d.between(0, 1), d.pick(0, 1, size - 1, size - 1)
                    d.emit(f"s{role}[{to}, {own}] = s{role}[{1 - to}, {own} ^ {flip}] * 3 + t + k")

            with d.nested("else" if role else f"if t < {size}"):
                with d.nested(f"for k in range({trips})"):
                    for number, plan in enumerate(plans):
                        lag = plan.get(role)
                        lines = [f"T.barrier_arrive(m{number})", f"T.barrier_wait(m{number}, (k + {lag}) % 2)"]
                        for line in [] if lag is None else lines[::-1] if lag else lines:
                            trade()
                            d.emit(line)
                    trade()
                d.emit(f"T.copy(s{role}, {out.at([str(role), ':', f':{size}'])})")
    return Case(d.source("sm_90a", {}), frozenset(d.features))
