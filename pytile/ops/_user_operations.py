"""A user's `combine` as the operation of a scan. Functions that trace to the same program share their kernels."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pytile.language as T
from pytile import ir
from pytile.api import dependencies
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.language._scans import combined, trace_combine
from pytile.ops._scan_operations import Operation, State


class _UserOperation(Operation):
    """`function` is the latest that gave `program`, and `reads` tells whether it still would.

    Kernels take what was `traced` then, so a backward pass is that of the function as it was.
    """

    program: ir.Program
    traced: ir.Combine
    reads: dependencies.Dependencies

    def __init__(self, function: Callable[..., Any], count: int) -> None:
        self.function = function
        self.operands, self.results = (tuple(f"{name}{at}" for at in range(count)) for name in ("input", "result"))

    def carried(self, stored: Sequence[DType]) -> tuple[DType, ...]:
        return tuple(map(dtypes.accumulator, stored))

    def state(self, stored: Sequence[DType]) -> tuple[DType, ...]:
        return self.carried(stored)

    def combine(self, earlier: State, later: State) -> State:
        return combined(self.traced, earlier, later)


_KNOWN: dict[tuple[DType, ...], list[_UserOperation]] = defaultdict(list)
_BY_KEY: dict[int, Any] = {}  # functions and operations, since an operator of torch's can take neither
_PROCESS = secrets.randbits(62)  # so that a graph that is loaded elsewhere finds no other function


class Key(NamedTuple):
    number: int


def key_of(function: Any) -> int:
    """A number that stands for a function or an operation from now on."""
    _BY_KEY[key := id(function) ^ _PROCESS] = function
    return key


def operation_of(function: Any, stored: tuple[DType, ...]) -> Operation:
    """What a function, or what a key stands for, computes now for inputs of these dtypes."""
    if isinstance(function, Key):
        if function.number not in _BY_KEY:
            raise RuntimeError(
                "this graph holds an associative_scan of another process's `combine`; trace it again here"
            )
        if isinstance(function := _BY_KEY[function.number], Operation):
            return function
    known = _KNOWN[stored]
    for operation in known:
        if operation.function is function and operation.reads.untouched():
            return operation
    require_function(function)
    new = _UserOperation(function, len(stored))
    new.program, new.reads = dependencies.record(lambda: _one_step(new, stored), function, ())
    for operation in known:
        if dependencies.same_program(operation.program, new.program):
            operation.function, operation.reads = function, new.reads
            return operation
    known.append(new)
    return new


def require_function(value: object) -> None:
    if not callable(value):
        raise ArgumentError(f"`combine` must be a function of the earlier and the later scalars, not {value!r}")


def _one_step(operation: _UserOperation, stored: Sequence[DType]) -> ir.Program:
    kinds = {name: T.Tensor((2,), dtype) for name, dtype in zip(operation.operands, operation.state(stored))}

    def remember() -> None:
        operation.traced = trace_combine(operation.function, operation.state(stored))

    @T.prim_func
    def associative_scan(**pairs: kinds) -> None:
        with T.Kernel(1, threads=1):
            remember()
            joined = operation.combine(*[[pair[at] for pair in pairs.values()] for at in (0, 1)])
            for pair, value in zip(pairs.values(), joined):
                pair[0] = value

    return associative_scan.program
