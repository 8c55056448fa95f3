"""Values that one block hands to another while both run.

A link is 64-bit words, each holding a state above 32 bits of the value, so it needs no fence. State 0 is empty.
A block may wait only for blocks that have drawn earlier tickets: no others are sure to have started.
"""

from __future__ import annotations

import math
from typing import Any

import pytile.language as T
from pytile.core.dtypes import DType


def _words(dtype: DType) -> int:
    return max(1, dtype.bytes // 4)


def _unsigned(dtype: DType) -> DType:
    return T.dtype(f"uint{dtype.bits}")


@T.macro
def empty_links(shape: tuple[Any, ...], dtype: DType) -> tuple[Any, Any]:
    """An array of links for values of `dtype`, and a counter of tickets. This is a launch of its own."""
    *outer, columns = shape
    size = math.prod(shape) * _words(dtype)
    words, counter = T.alloc_global((size,), T.uint64), T.alloc_global((1,), T.int32)
    with T.Kernel(T.ceildiv(size, 1024), threads=256) as block:
        T.clear(words[block * 1024 : (block + 1) * 1024])
        if block == 0:
            counter[0] = 0
    return T.Tensor((*outer, columns * _words(dtype)), T.uint64, words.data), counter


@T.macro
def draw_ticket(counter: Any, tickets: Any) -> Any:
    """The block's place in the order in which blocks have started."""
    ticket = T.alloc_shared(1, T.int32)
    if T.get_thread_binding() == 0:
        ticket[0] = T.atomic_add(counter[0], 1, return_prev=True)
    return T.max(T.min(ticket[0], tickets - 1), 0)  # which gives it the range and the width of an index


@T.macro
def publish(links: Any, row: Any, column: Any, value: Any, state: Any = 1) -> None:
    bits = T.uint64(T.reinterpret(value, _unsigned(value.dtype)) if value.dtype.is_float else value)
    count = _words(value.dtype)
    for word in list(range(count)):
        T.atomic_store(
            links[row, column * count + word], bits >> 32 * word & 0xFFFFFFFF | T.uint64(state) << 32, "relaxed"
        )


@T.macro
def receive(links: Any, row: Any, column: Any, otherwise: Any) -> tuple[Any, Any]:
    """Wait for a link, and give its state and its value. A negative row gives state 0 and `otherwise` at once."""
    dtype = otherwise.dtype
    state, value, count = T.alloc_var(T.int32), T.alloc_var(dtype, init=otherwise), _words(dtype)
    while row >= 0:
        words = [T.atomic_load(links[row, column * count + word], "relaxed") for word in range(count)]
        if words[0] >> 32 != 0 and words[0] >> 32 == words[-1] >> 32:
            bits = words[0] & 0xFFFFFFFF | words[-1] << 32 if count > 1 else words[0] & 0xFFFFFFFF
            state = words[0] >> 32
            value = T.reinterpret(_unsigned(dtype)(bits), dtype) if dtype.is_float else dtype(bits)
            break
    return state, value
