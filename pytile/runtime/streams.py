"""Order a call with the work of each library that owns one of its arrays."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pytile.errors import ArgumentError
from pytile.runtime.binding import Call
from pytile.runtime.driver import Device


@contextmanager
def joined(call: Call, device: Device) -> Iterator[int]:
    """Give the stream to launch on. It waits for the arrays' other streams, and afterwards they wait for it.

    A library that cannot be made to wait might read an array, or reuse its memory, as soon as the
    call returns. So then the call itself waits.
    """
    stream = call.library.stream(device.ordinal)
    others, blocks = set(), False
    for buffer, array in call.arrays.items():
        own = stream if array.library.ordering == "none" else array.library.stream(device.ordinal)
        if own != stream or array.library.ordering == "blocking":
            if device.is_capturing(stream) or device.is_capturing(own):
                raise ArgumentError(
                    f"`{buffer.name}` is not on the stream of the other arrays, so a CUDA graph cannot capture this "
                    "call; convert them all to the capturing library beforehand, as with torch.from_dlpack"
                )
            others.add(own)
            blocks |= array.library.ordering == "blocking"
    others.discard(stream)
    for other in others:
        device.order(other, stream)
    try:
        yield stream
    finally:
        if blocks:
            device.synchronize(stream)
        else:
            for other in others:
                device.order(stream, other)
