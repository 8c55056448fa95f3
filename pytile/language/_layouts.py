"""`T.Layout` and `T.Fragment`: where elements lie, in memory or among the threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pytile import ir
from pytile.core.layout import joined, split
from pytile.core.thread_map import ThreadMap, digit_formula
from pytile.errors import CompileError
from pytile.frontend.arrangements import Formula
from pytile.frontend.formulas import applied, formula_of
from pytile.frontend.values import Value, as_tuple, describe, static_int
from pytile.support.tracebacks import entry_point
from pytile.target import MAX_THREADS

Function = Callable[..., Any]


def _extents(shape: object, what: str) -> tuple[int, ...]:
    return tuple(static_int(extent, what, least=1) for extent in as_tuple(shape))


def _coordinates(number: Any, shape: Sequence[int]) -> list[Any]:
    return split(number, shape[::-1])[::-1]


class Layout:
    """`T.Layout(shape, forward_fn)`: element `(i, j, ...)` of `shape` lies at the indices `forward_fn(i, j, ...)`.

    Those are indices into a dense array that is just large enough for them.
    """

    @entry_point
    def __init__(self, shape: object, forward_fn: Callable[..., object]) -> None:
        if not callable(forward_fn):
            raise CompileError(f"T.Layout takes a shape and a function of the indices, not {describe(forward_fn)}")
        self.shape, self.forward_fn = as_tuple(shape), forward_fn

    def __call__(self, *indices: object) -> tuple[Any, ...]:
        return as_tuple(self.forward_fn(*indices))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {list(self.shape)}>"

    @cached_property
    def formula(self) -> Formula:
        return formula_of(self, _extents(self.shape, "an extent of this layout"))

    def get_input_shape(self) -> list[Any]:
        return list(self.shape)

    def get_output_shape(self) -> list[int]:
        return list(self.formula.extents)

    def get_forward_vars(self) -> list[Any]:
        return [Value(var) for var in self.formula.point]

    def get_forward_index(self) -> list[Any]:
        return [Value(place) for place in self.formula.places]

    def get_linearized_forward_index(self) -> Any:
        return Value(ir.as_index(joined(self.formula.places, self.formula.extents)))

    input_size = property(get_input_shape)
    index = forward_index = property(get_forward_index)

    @entry_point
    def map_forward_index(self, indices: Sequence[object]) -> list[Any]:
        if len(indices) != len(self.shape):
            raise CompileError(f"this layout takes {len(self.shape)} indices, not {len(indices)}")
        return list(self(*indices))

    def is_equal(self, other: Layout) -> bool:
        return type(other) is type(self) and np.array_equal(self.formula.tables, other.formula.tables)

    @entry_point
    def repeat(self, dim: Any, factor: Any) -> Layout:
        """`factor` copies along an axis, one after another in memory."""
        axis, count, shape = static_int(dim, "dim"), static_int(factor, "factor", least=1), list(self.shape)
        if not -len(shape) <= axis < len(shape):
            raise CompileError(f"dim={axis} is out of range for a layout of {len(shape)} axes")
        size, shape[axis] = shape[axis], shape[axis] * count

        def place(*indices: Any) -> tuple[Any, ...]:
            inner = list(indices)
            copy, inner[axis] = indices[axis] // size, indices[axis] % size
            return copy, *self(*inner)

        return Layout(shape, place) if count > 1 else self

    @entry_point
    def expand(self, leading_shape: object) -> Layout:
        """With more axes in front, which stay as they are."""
        count = len(leading := as_tuple(leading_shape))
        return Layout((*leading, *self.shape), lambda *at: (*at[:count], *self(*at[count:]))) if count else self

    @entry_point
    def reshape(self, shape: object, rescale_num: int = 1, rescale_den: int = 1) -> Layout:
        """For the same elements in another row-major shape; each old one is `rescale_num / rescale_den` new ones."""
        new, old = self._reshaped(shape, rescale_num, rescale_den), self.formula

        def place(*indices: Any) -> tuple[Any, ...]:
            number = joined(indices, new) * rescale_den
            *outer, last = self(*_coordinates(number // rescale_num, old.shape))
            return *outer, (last * rescale_num + number % rescale_num) // rescale_den

        return Layout(new, place)

    def _reshaped(self, shape: object, numerator: int, denominator: int) -> tuple[int, ...]:
        new = _extents(shape, "an extent of a layout")
        if math.prod(new) * denominator != math.prod(self.formula.shape) * numerator:
            raise CompileError(f"a layout of {list(self.shape)} cannot take the shape {list(new)}")
        return new

    @entry_point
    def inverse(self) -> Layout:
        """From each place to the element that lies there."""
        return _inverse(self.formula.offsets, self.formula.extents)


def _inverse(offsets: Any, extents: tuple[int, ...]) -> Layout:
    if not np.array_equal(np.sort(offsets, None), np.arange(math.prod(extents))):
        raise CompileError("only a layout with one element in each place has an inverse")
    numbers = np.argsort(offsets, None).reshape(extents)
    formula = digit_formula(numbers)

    def element(*indices: Any) -> list[Any]:
        if all(isinstance(index, (int, np.integer)) for index in indices):
            return _coordinates(int(numbers[indices]), offsets.shape)
        if formula is None:
            raise CompileError("the inverse of this layout has no formula, so it takes only constant indices")
        return _coordinates(formula(indices), offsets.shape)

    return Layout(extents, element)


class Fragment(Layout):
    """Which thread holds each element of a fragment, or runs each point of a loop, and in which of its slots.

    `forward_fn(i, j, ...)` gives both; or `forward_thread_fn` gives the thread, and `forward_index_fn`, if there is
    one, the slot. With `replicate` above 1, the first two take the replica's number as a last argument.
    """

    @entry_point
    def __init__(
        self,
        shape: object,
        forward_fn: Function | None = None,
        forward_thread_fn: Function | None = None,
        replicate: int = 1,
        forward_index_fn: Function | None = None,
    ) -> None:
        extents, replicas = _extents(shape, "an extent of T.Fragment"), static_int(replicate, "replicate", least=1)
        if not callable(given := forward_fn or forward_thread_fn):
            raise CompileError("T.Fragment takes a shape, and a forward_fn or a forward_thread_fn of the indices")

        def both(*arguments: Any) -> tuple[Any, ...]:
            found = as_tuple(given(*(arguments if replicas > 1 else arguments[:-1])))
            if len(found) != (2 if forward_fn else 1):
                raise CompileError("a forward_fn gives a thread and a slot, and a forward_thread_fn one thread")
            slot = found[1] if forward_fn else forward_index_fn and forward_index_fn(*arguments[:-1])
            return found[0], *(() if slot is None else as_tuple(slot))

        self._both = whole = formula_of(both, (*extents, replicas))
        threads, slots = whole.tables[0], whole._replace(tables=whole.tables[1:])
        self.shape, self.replicate_size = extents, replicas
        self.thread_map = ThreadMap.of(threads, slots.offsets[..., 0] if slots.tables else None)
        if self.thread_map.thread_count > MAX_THREADS:
            raise CompileError(f"this T.Fragment names thread {threads.max()}, and a block has at most {MAX_THREADS}")

    def __call__(self, *indices: Any) -> tuple[Any, ...]:
        """The slot."""
        if len(self._both.places) > 1:
            return self._at(*indices, 0)[1:]
        if not (formula := digit_formula(self.thread_map.slots)):
            raise CompileError("the slots of this T.Fragment have no formula; give it a forward_index_fn")
        return (formula(indices),)

    def _at(self, *arguments: Any) -> tuple[Any, ...]:
        return applied(self._both, arguments)

    @property
    def thread(self) -> Any:
        return Value(self._both.at((*self.formula.point, self._both.point[-1]))[0])

    forward_thread = thread

    def get_thread_size(self) -> int:
        return self.thread_map.thread_count

    @entry_point
    def map_forward_thread(self, indices: Sequence[object]) -> list[Any]:
        """The thread of an element's first replica, as a list of one."""
        if len(indices) != len(self.shape):
            raise CompileError(f"this layout takes {len(self.shape)} indices, not {len(indices)}")
        return [self._at(*indices, 0)[0]]

    def is_equal(self, other: Layout) -> bool:
        return isinstance(other, Fragment) and self.thread_map == other.thread_map

    def _derived(self, shape: Sequence[int], replicas: int, both: Function) -> Fragment:
        """`both` always takes a replica."""
        return Fragment(shape, both if replicas > 1 else lambda *at: both(*at, 0), replicate=replicas)

    def _slot(self, indices: Sequence[Any]) -> Any:
        return joined(self(*indices), self.formula.extents)

    @entry_point
    def repeat(self, repeats: Any, repeat_on_thread: bool = False, lower_dim_first: bool = True) -> Fragment:  # type: ignore[override]
        """Copies along each axis, in further slots or on further threads. The last axis counts first, or the first."""
        counts = _extents(repeats, "a count of repeats")
        if len(counts) != len(self.shape):
            raise CompileError(
                f"this layout has {len(self.shape)} axes, so it takes as many repeats, not {len(counts)}"
            )
        order = slice(None, None, 1 if lower_dim_first else -1)
        threads, slots = self.get_thread_size(), math.prod(self.formula.extents)

        def both(*at: Any) -> tuple[Any, Any]:
            inner = [index % size for index, size in zip(at, self.shape, strict=False)]
            copy = joined([index // size for index, size in zip(at, self.shape, strict=False)][order], counts[order])
            thread, slot = self._at(*inner, at[-1])[0], self._slot(inner)
            return (thread + copy * threads, slot) if repeat_on_thread else (thread, slot + copy * slots)

        return self._derived([a * b for a, b in zip(self.shape, counts, strict=True)], self.replicate_size, both)

    @entry_point
    def replicate(self, replicate: int) -> Fragment:
        """With this many copies of everything, on further threads."""
        old, threads = self.replicate_size, self.get_thread_size()

        def both(*at: Any) -> tuple[Any, Any]:
            return self._at(*at[:-1], at[-1] % old)[0] + at[-1] // old * threads, self._slot(at[:-1])

        return self._derived(self.shape, old * static_int(replicate, "replicate", least=1), both)

    def condense_rep_var(self) -> Fragment:
        """Without the replicas that repeat a thread."""
        kept = np.sort(np.unique(self.thread_map.threads.reshape(-1, self.replicate_size)[0], return_index=True)[1])
        if not (old := digit_formula(kept)):
            return self
        return self._derived(
            self.shape, len(kept), lambda *at: (self._at(*at[:-1], old(at[-1:]))[0], self._slot(at[:-1]))
        )

    @entry_point
    def reshape(self, shape: object, rescale_num: int = 1, rescale_den: int = 1) -> Fragment:
        new = self._reshaped(shape, rescale_num, rescale_den)

        def both(*at: Any) -> tuple[Any, Any]:
            number = joined(at[:-1], new) * rescale_den
            old = _coordinates(number // rescale_num, self.shape)
            return self._at(*old, at[-1])[0], (self._slot(old) * rescale_num + number % rescale_num) // rescale_den

        return self._derived(new, self.replicate_size, both)

    @entry_point
    def inverse(self) -> Layout:
        """From a slot and a thread to the element and its replica."""
        pin = self.thread_map
        return _inverse(
            pin.slots[..., None] * pin.thread_count + pin.threads, (*self.formula.extents, pin.thread_count)
        )


def thread_map_of(layout: object, what: str) -> ThreadMap | None:
    if layout is not None and not isinstance(layout, Fragment):
        raise CompileError(f"{what} must be a T.Fragment, not {describe(layout)}")
    return layout.thread_map if isinstance(layout, Fragment) else None
