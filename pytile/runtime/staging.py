"""Move a call's arrays to where the back end works, and what it wrote back again.

A stand-in keeps its array's strides, its distance from a 16-byte boundary and its overlap with
other arguments, so the kernel behaves as it would have in place. Only an array's own elements
are written back, never the gaps between them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from pytile.ir import Buffer
from pytile.runtime import arrays
from pytile.runtime.arrays import Array
from pytile.runtime.binding import Call, Signature
from pytile.runtime.driver import Device
from pytile.runtime.library import host_bytes
from pytile.target import VECTOR_BYTES


@dataclass
class _Block:
    """A run of addresses that holds one array, or several that overlap."""

    start: int
    stop: int
    members: list[Buffer]


@contextmanager
def on_device(signature: Signature, call: Call, device: Device) -> Iterator[dict[Buffer, int]]:
    """Give the address on `device` of each host array that the program touches."""
    addresses = {}
    with device.current(), ExitStack() as memory:
        for block in _blocks(signature, call):
            nbytes, skew = block.stop - block.start, block.start % VECTOR_BYTES
            start = memory.enter_context(device.memory(skew + nbytes)) + skew
            if not signature.unset.issuperset(block.members):
                device.upload(start, block.start, nbytes)
            for buffer in block.members:
                addresses[buffer] = start + call.arrays[buffer].address - block.start
        yield addresses
        device.synchronize()
        for buffer in _outputs(signature, call):
            array = call.arrays[buffer]
            low, high = array.bounds
            source = addresses[buffer] + low - array.address
            if array.as_numpy().flags.forc:
                device.download(low, source, high - low)
            else:
                stand_in = _stand_ins(_Block(low, high, [buffer]), call)[buffer]
                device.download(stand_in.bounds[0], source, high - low)
                array.as_numpy()[...] = stand_in.as_numpy()


@contextmanager
def on_host(signature: Signature, call: Call) -> Iterator[dict[Buffer, Array]]:
    """Give each array that the program touches as a host array."""
    touched = {buffer: array for buffer, array in call.arrays.items() if buffer in signature.touched}
    if call.device is None:
        yield touched
        return
    for block in _blocks(signature, call):
        for buffer, stand_in in _stand_ins(block, call).items():
            array, touched[buffer] = touched[buffer], stand_in
            stand_in.as_numpy()[...] = array.library.read(array)
    yield touched
    for buffer in _outputs(signature, call):
        array = call.arrays[buffer]
        array.library.write(array, touched[buffer].as_numpy())


def _blocks(signature: Signature, call: Call) -> list[_Block]:
    blocks: list[_Block] = []
    bounds = {
        buffer: array.bounds for buffer, array in call.arrays.items() if buffer in signature.touched and array.size
    }
    for buffer, (start, stop) in sorted(bounds.items(), key=lambda item: item[1]):
        if blocks and start < blocks[-1].stop:
            blocks[-1].stop = max(blocks[-1].stop, stop)
            blocks[-1].members.append(buffer)
        else:
            blocks.append(_Block(start, stop, [buffer]))
    return blocks


def _stand_ins(block: _Block, call: Call) -> dict[Buffer, Array]:
    """The block's arrays, laid over fresh host memory."""
    memory = host_bytes(block.stop - block.start, like=block.start)
    shift = memory.ctypes.data - block.start
    members = {buffer: call.arrays[buffer] for buffer in block.members}
    return {
        buffer: array._replace(
            value=memory, library=arrays.NUMPY, address=array.address + shift, device=None, writable=True
        )
        for buffer, array in members.items()
    }


def _outputs(signature: Signature, call: Call) -> list[Buffer]:
    """The arrays that may have been written and that the caller can see."""
    visible = {*signature.inputs, *signature.program.results}
    return [buffer for buffer, array in call.arrays.items() if buffer in visible & signature.written and array.size]
