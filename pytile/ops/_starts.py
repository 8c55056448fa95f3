"""Where packed sequences start, as a bit for each place of a line in the order of the scan.

The scans read only these bits, so no value in `offsets` can take them outside their tensors.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import pytile.language as T

_WORD = 32


@T.macro
def mark_starts(offsets: Any, length: Any, reverse: bool, beyond: int) -> Any:
    """The bits, from two launches. They begin a word early, and repeat for `beyond` places past the end."""
    count, size = offsets.shape[0], (length + beyond) // _WORD + 3
    marks = T.alloc_global((size,), T.uint32)
    with T.Kernel(T.ceildiv(size, 4096), threads=256) as block:
        T.clear(marks[block * 4096 : (block + 1) * 4096])
    with T.Kernel(count // 256 + 1, threads=256) as block:
        number = block * 256 + T.get_thread_binding()
        start = T.int64(offsets[number])  # the 0 past the end makes sure that a line starts a sequence
        if number <= count and 0 <= start <= length:
            first = (length - start if reverse else start) % length
            for place in T.serial(first + _WORD, length + beyond + _WORD, T.max(length, 1)):
                T.atomic_or(marks[place // _WORD], T.uint32(1) << T.uint32(place % _WORD))
    return marks


class Starts:
    """The bits of `count` places from `first`, which may be -1. A thread loads them at once, to hide their latency."""

    def __init__(self, marks: Any, first: Any, count: int) -> None:
        words = T.ceildiv(count, _WORD)
        loaded = [T.uint64(marks[first // _WORD + 1 + word]) for word in range(words + 1)]
        pairs = zip(loaded, loaded[1:])
        self._words = [T.bind(T.uint32((high << _WORD | low) >> T.uint64(first % _WORD))) for low, high in pairs]

    def any(self, first: int, stop: int) -> Any:
        """Whether a sequence starts at a step in that range."""
        mask = (1 << stop) - (1 << first)
        parts = [self._words[at // _WORD] & T.uint32(mask >> at & 0xFFFFFFFF) for at in range(0, stop, _WORD)]
        return functools.reduce(operator.or_, parts) != 0

    def __getitem__(self, step: Any) -> Any:
        """One of them. It is cheapest at a `step` that unrolling makes constant."""
        return self._word(step // _WORD) & T.uint32(1) << T.uint32(step % _WORD) != 0

    def bits(self, step: Any) -> Any:
        """A word of them, from such a `step`."""
        low, high = T.uint64(self._word(step // _WORD)), T.uint64(self._word(step // _WORD + 1))
        return T.uint32((high << _WORD | low) >> T.uint64(step % _WORD))

    def _word(self, number: Any) -> Any:
        word = T.uint32(0)
        for at, each in enumerate(self._words):
            word = T.Select(number == at, each, word)
        return word
