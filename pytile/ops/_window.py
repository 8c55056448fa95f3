"""Moving any stretch of a flat array to shared memory and back, in aligned vectors."""

from __future__ import annotations

from typing import Any

import pytile.language as T
from pytile.core.dtypes import DType
from pytile.target import VECTOR_BYTES


class Window:
    """The `size` elements from a vector's boundary on, of flat arrays that have `end` elements.

    Its vectors, and by default its tiles, have `dtype`; a tensor of another is converted on the way.
    It starts with the vector that holds element `start`. Only its places from `low` to `high` are its own:
    they are what `store` writes, and what lies at the others after `fetch` is of no meaning.
    """

    def __init__(self, end: Any, dtype: DType, start: Any, low: Any, high: Any, size: int) -> None:
        self.dtype, self.end, self.size = dtype, end, size
        self.vector = VECTOR_BYTES // dtype.bytes
        # The clamps give these the ranges that keep the guards below in 32 bits.
        self.base = T.bind(T.clamp(start // self.vector, 0, self.end // self.vector)) * self.vector
        self.low, self.high = T.bind(low), T.bind(T.clamp(self.end - self.base, 0, high))

    def _exists(self, place: Any) -> Any:
        """Whether the array holds all of the vector at a place. Said this way, it spares a guard for each element."""
        return self.base + (place // self.vector + 1) * self.vector <= self.end

    @T.macro
    def fetch(self, tensor: Any, dtype: DType | None = None, eviction_policy: str | None = None) -> Any:
        """A shared tile with the whole vectors. Fetches that follow one another are in flight together."""
        held = T.alloc_shared(self.size, dtype or self.dtype)
        for k in T.Parallel(self.size, eviction_policy=eviction_policy):
            held[k] = tensor[self.base + k] if k // self.vector * self.vector < self.high and self._exists(k) else 0
        return held

    @T.macro
    def finish(self, tensor: Any, held: Any) -> None:
        """Add the last elements of an array that ends within a vector."""
        if self.base + self.high > self.end // self.vector * self.vector:
            last = self.high // self.vector * self.vector
            T.copy(tensor[self.base + last : self.base + last + self.vector], held[last : last + self.vector])

    @T.macro
    def store(self, held: Any, tensor: Any, eviction_policy: str | None = None) -> None:
        vector = self.vector
        first, stop = T.ceildiv(self.low, vector), self.high // vector
        for k in T.Parallel(self.size, eviction_policy=eviction_policy):
            if first <= k // vector < stop and self._exists(k):
                tensor[self.base + k] = held[k]
        for is_tail, k in T.Parallel(2, vector, coalesced_width=1):  # the vectors that it shares with its neighbours
            place = (stop if is_tail else first - 1) * vector + k
            if self.low <= place < self.high and (is_tail or first <= stop):
                tensor[self.base + place] = held[place]
