"""What a kernel leaves in its outputs, and which of their elements it never writes.

An allocator hands back memory that may hold the right answer already, and so may the caller's own output. So both are
poisoned first. No value is safe from being a right one, above all among integers: an element is unwritten if it
still holds the poison after each of two runs, with different poisons. A kernel that leaves none of the first, and never
reads what was poisoned, needs no second run.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.irtools import visit
from pytile.profiler._runs import Effects, Kernel, copy_of, preserved
from pytile.runtime import arrays, autograd, binding, driver
from pytile.runtime.library import Array, dense_strides
from pytile.testing._compare import on_gpu, on_host
from pytile.testing._report import NDArray

# In every byte. The first is NaN or -1; the second is a large number, which `max` does not skip as it does those.
POISONS = (0xFF, 0x7B)


class Output(NamedTuple):
    """A result, or a written argument. `runs` has its values after each run, and `position` is that of an argument."""

    name: str
    is_result: bool
    position: int | None
    runs: list[Any]
    unwritten: NDArray | None  # a mask, unless there is no such element


def observe(kernel: Kernel, args: Sequence[Any], effects: Effects, spare_arguments: bool = False) -> list[Output]:
    """The results, then the written arguments, which are left as they were."""
    program = kernel._program
    spoiled = () if spare_arguments else overwritten(program, args, effects)
    buffers = [*program.results, *(program.params[at] for at in effects.written)]
    poisoned = {*(program.params[at] for at in spoiled), *(set(program.tensors) - set(program.params))}
    reads_poison = any(each.reads and each.buffer.storage in poisoned for each in visit.accesses(program.body))

    runs: list[list[Any]] = []
    masks: dict[int, NDArray] = {}
    suspects: Iterable[int] = [at for at, buffer in enumerate(buffers) if buffer in poisoned]
    for byte in POISONS:
        with autograd.suspended(), preserved(args, effects):
            poison_arguments(args, spoiled, byte)
            results = _call_on_poison(kernel, args, byte)
            if effects.written:  # a result may be an argument
                results = [copy_of(result) for result in results]
            runs.append([*results, *(copy_of(args[at]) for at in effects.written)])
        found = {at: mask for at in suspects if (mask := _holding(runs[-1][at], byte)) is not None}
        suspects = masks = {at: both for at, mask in found.items() if (both := mask & masks.get(at, True)).any()}
        if not masks and not reads_poison:
            break

    count = len(program.results)
    names = [f"result {at}" if count > 1 else "the result" for at in range(count)]
    names += [f"`{buffer.name}`" for buffer in buffers[count:]]
    positions = [program.params.index(buffer) if buffer in program.params else None for buffer in buffers]
    return [
        Output(name, at < count, positions[at], [run[at] for run in runs], masks.get(at))
        for at, name in enumerate(names)
    ]


def overwritten(program: ir.Program, args: Sequence[Any], effects: Effects) -> tuple[int, ...]:
    """The positions of the written arguments that the kernel reads under no name."""
    read = {access.buffer.storage for access in visit.accesses(program.body) if access.reads}
    tensors = {at: arrays.describe(arg, "input") for at, arg in enumerate(args) if arrays.library_of(arg)}
    inputs = [array for at, array in tensors.items() if program.params[at] in read]
    return tuple(at for at in effects.written if not any(_overlap(tensors[at], other) for other in inputs))


def _overlap(a: Array, b: Array) -> bool:
    return max(a.bounds[0], b.bounds[0]) < min(a.bounds[1], b.bounds[1])


def poison_of(dtype: DType, byte: int) -> NDArray:
    """One element. A bool has only two values to choose from."""
    bits = int(byte == POISONS[0]) if dtype is dtypes.bool_ else byte
    return np.full(dtype.bytes, bits, np.uint8).view(dtype.numpy)


def poison_arguments(args: Sequence[Any], positions: Iterable[int], byte: int) -> None:
    for at in positions:
        _poison(arrays.describe(args[at], "input"), byte)


def _poison(array: Array, byte: int) -> None:
    element = poison_of(array.dtype, byte)
    if array.device is None:
        array.as_numpy()[...] = element[0]
    elif array.strides != dense_strides(array.shape):
        array.library.write(array, np.broadcast_to(element[0], array.shape))
    elif array.size:
        with (device := driver.get().device(array.device)).current():
            stream = array.library.stream(array.device)
            device.clear(array.address, array.size * array.dtype.bytes, stream, element.tobytes()[0])


def _holding(value: Any, byte: int) -> NDArray | None:
    """A mask of the elements that have the poison's bits; None if there is none."""
    if value is None:
        return None
    dtype = arrays.describe(value, "output").dtype
    word = poison_of(dtype, byte).view(f"i{dtype.bytes}")
    if on_gpu(value):
        mask = value.detach().view(getattr(arrays.TORCH.module, str(word.dtype))) == word.item()
        return mask.cpu().numpy() if mask.any() else None
    mask = np.asarray(on_host(value, "output").view(word.dtype) == word[0])
    return mask if mask.any() else None


def _call_on_poison(kernel: Kernel, args: Sequence[Any], byte: int) -> list[Any]:
    """Call the kernel, with its new outputs and its scratch poisoned."""
    signature, call, backend, code = kernel._prepare(args)
    for buffer in signature.unset:
        _poison(call.arrays[buffer], byte)
    if backend.device is None or call.device is None:
        signature = copy.copy(signature)
        signature.unset = set()  # or the poison would stay behind, or give way to the back end's own
    results = kernel._run(signature, call, backend, code)
    if backend.device:
        with backend.device.current():  # so that a fault is this kernel's, and not the error of whoever comes next
            backend.device.synchronize(call.library.stream(backend.device.ordinal))
    return binding.listed(results)


def working_formats(program: ir.Program) -> set[str]:
    """The floats that a program's values are rounded to. Inputs of 8 bits are exact, unless it makes such operands."""
    stmts = visit.walk(program.body)
    formats = {access.buffer.dtype for access in visit.accesses(program.body) if access.buffer.dtype.bits > 8}
    nodes = visit.nodes(*visit.expressions(program.body))
    made = {node.dtype for node in nodes if isinstance(node, ir.Op) and node.name == "cast"}
    copies = [stmt for stmt in stmts if isinstance(stmt, ir.Copy)]
    made |= {each.dst.buffer.dtype for each in copies if each.dst.buffer.dtype is not each.src.buffer.dtype}
    gemms = [stmt for stmt in stmts if isinstance(stmt, ir.Gemm)]
    formats |= made & {region.buffer.dtype for gemm in gemms for region in (gemm.a, gemm.b)}
    names = {str(dtype.numpy) for dtype in formats if dtype.is_float}
    may_round = any(gemm.a.buffer.dtype.is_float for gemm in gemms) or visit.contains(program.body, ir.Extern)
    return names | {"tfloat32"} if names and (may_round or any(each.is_narrow_float for each in made)) else names
