"""Values that one block hands to another while both run.

A link is 64-bit words, each holding a state above 32 bits of its values, so it needs no fence. State 0 is empty.
A block may wait only for blocks that have drawn earlier tickets: no others are sure to have started.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pytile.language as T
from pytile.core.dtypes import DType


def link_words(*dtypes: DType) -> int:
    return sum(max(1, dtype.bytes // 4) for dtype in dtypes)


def _unsigned(dtype: DType) -> DType:
    return T.dtype(f"uint{dtype.bits}")


@T.macro
def empty_links(shape: tuple[Any, ...], *dtypes: DType) -> tuple[Any, Any]:
    """An array of links, each for a value of each dtype, and a counter of tickets. This is a launch of its own."""
    *outer, columns = shape
    size = math.prod(shape) * link_words(*dtypes)
    words, counter = T.alloc_global((size,), T.uint64), T.alloc_global((1,), T.int32)
    with T.Kernel(T.ceildiv(size, 1024), threads=256) as block:
        T.clear(words[block * 1024 : (block + 1) * 1024])
        if block == 0:
            counter[0] = 0
    return T.Tensor((*outer, columns * link_words(*dtypes)), T.uint64, words.data), counter


@T.macro
def draw_ticket(counter: Any, tickets: Any) -> Any:
    """The block's place in the order in which blocks have started."""
    ticket = T.alloc_shared(1, T.int32)
    if T.get_thread_binding() == 0:
        ticket[0] = T.atomic_add(counter[0], 1, return_prev=True)
    return T.max(T.min(ticket[0], tickets - 1), 0)  # which gives it the range and the width of an index


def publish(links: Any, row: Any, column: Any, *values: Any, state: Any = 1) -> None:
    halves = []
    for value in values:
        bits = T.uint64(T.reinterpret(value, _unsigned(value.dtype)) if value.dtype.is_float else value)
        halves += [bits >> 32 * word & 0xFFFFFFFF for word in range(link_words(value.dtype))]
    for word, half in enumerate(halves):
        T.atomic_store(links[row, column * len(halves) + word], half | T.uint64(state) << 32, "relaxed")


def peek(links: Any, row: Any, column: Any, dtypes: Sequence[DType]) -> tuple[Any, list[Any]]:
    """A link's state and its values, without waiting. One that is half written has state 0."""
    return decoded(load_words(links, row, column, link_words(*dtypes)), dtypes)


def load_words(links: Any, row: Any, column: Any, count: int) -> list[Any]:
    return [T.atomic_load(links[row, column * count + word], "relaxed") for word in range(count)]


def decoded(words: Sequence[Any], dtypes: Sequence[DType]) -> tuple[Any, list[Any]]:
    state, values = T.int32(words[0] >> 32), []
    for word in words[1:]:
        state = T.if_then_else(T.int32(word >> 32) == state, state, 0)
    for number, dtype in enumerate(dtypes):
        at = link_words(*dtypes[:number])
        bits = words[at] & 0xFFFFFFFF | words[at + 1] << 32 if link_words(dtype) > 1 else words[at] & 0xFFFFFFFF
        values.append(T.reinterpret(_unsigned(dtype)(bits), dtype) if dtype.is_float else dtype(bits))
    return state, values


@T.macro
def receive(links: Any, row: Any, column: Any, otherwise: Any) -> tuple[Any, Any]:
    """Wait for a link of one value, and give its state and that. A negative row gives 0 and `otherwise` at once."""
    state, value = T.alloc_var(T.int32), T.alloc_var(otherwise.dtype, init=otherwise)
    while row >= 0 and state == 0:
        found, values = peek(links, row, column, [otherwise.dtype])
        state, value = found, values[0]
    return state, value
