"""Threads that pass values through memory, at indices made of the digits of their numbers.

Each access is one-to-one, so no statement races with itself. Its digits are nearly those of the others, so that threads
keep their elements, or trade them within a warp, or across warps: each needs another barrier, or none.
"""

import math
from contextlib import ExitStack

from pytile.core import dtypes

from .draft import WILD


def exchange(d):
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
        self.d, self.slots, self.size = d, slots, slots * d.threads
        own = [("slot", n, math.prod(_factors(slots)[:at])) for at, n in enumerate(_factors(slots))]
        others = [("thread", n, math.prod(_factors(d.threads)[:at])) for at, n in enumerate(_factors(d.threads))]
        self.usual = own[: (cut := d.pick(len(own), 0, d.between(0, len(own))))] + others + own[cut:]
        columns = math.prod(n for _, n, _ in self.usual[: d.between(0, len(self.usual))])
        shape, dtype = d.pick((self.size,), (self.size // columns, columns)), d.pick(dtypes.int32, dtypes.int16)
        self.buffers = [d.allocate(d.pick("shared", "shared", "global"), shape, dtype, WILD) for _ in range(2)]

    def steps(self, counters):
        d = self.d
        for _ in range(d.between(1, 3)):
            kind = d.pick("threads", "threads", "threads", "parallel", "loop", "loop", "branch", "sync")
            if kind == "loop" and len(counters) < 2:
                name, bounds = d.name("k"), d.scalar(3).text if d.chance(30) else d.pick("2", "3", "1, 8, 3")
                with d.nested(f"for {name} in range({bounds})"):
                    self.steps([*counters, name])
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
        columns = buffer.shape[-1]
        return buffer.at([flat] if len(buffer.shape) == 1 else [f"{flat} // {columns}", f"{flat} % {columns}"])

    def assign(self, numbers, counters, salt):
        d = self.d
        target, source = d.shuffled(self.buffers)
        written = self.place(target, numbers, counters)
        read = d.pick(self.place(source, numbers, counters), self.place(source, numbers, counters), written, "7")
        d.emit(f'{written} = T.cast({read} ^ ({" + ".join([salt, *counters])}), "{target.dtype}")')

    def threads(self, counters):
        d, slot = self.d, self.d.name("e")
        with ExitStack() as nests:
            if d.chance(15):
                nests.enter_context(d.nested(f"if {self.condition(counters)}"))
            kind = d.pick("T.vectorized", "T.unroll", "range")
            nests.enter_context(d.nested(f"for {slot} in {kind}({self.slots})", "per-thread code"))
            for _ in range(d.pick(1, 1, 2)):
                self.assign({"thread": d.thread.text, "slot": slot}, counters, f"{d.thread.text} * 8 + {slot}")

    def parallel(self, counters):
        d, point = self.d, self.d.name("i")
        width = d.pick("", "", *(f", coalesced_width={n}" for n in (1, 2, 4)))
        if d.chance(30):
            target, source = d.shuffled(self.buffers)
            d.emit(f"T.copy({_whole(source)}, {_whole(target)}{width})")
            return
        by_slots = {"thread": f"({point} // {self.slots})", "slot": f"({point} % {self.slots})"}
        by_threads = {"thread": f"({point} % {d.threads})", "slot": f"({point} // {d.threads})"}
        with d.nested(f"for {point} in T.Parallel({self.size}{width})"):
            self.assign(d.pick(by_slots, by_threads), counters, point)
