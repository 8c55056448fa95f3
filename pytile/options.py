"""What a compilation depends on besides the program and the target."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """The user's switches. Only the first two can change a result."""

    fast_math: bool = False
    barriers: bool = True
    vectorize: bool = True
    swizzle: bool = True
    async_copy: bool = True
    tensor_cores: bool = True
    tma: bool = True
    wgmma: bool = True
    warp_specialize: bool = True


@dataclass(frozen=True)
class Variant:
    """What the arguments of a call have in common with every call that shares its code.

    `unaligned` holds the positions, in `Program.tensors`, of the tensors whose pointer, or one of
    whose run-time strides other than the last, is not a positive multiple of 16 bytes;
    and of those with a run-time shape that is empty, which no tensor map can describe. `aliased`: a tensor
    argument that is written overlaps another. `wide`: some tensor or view reaches `target.WIDE_ELEMENTS`.
    """

    unaligned: frozenset[int] = frozenset()
    aliased: bool = False
    wide: bool = False
