"""Each architecture's limits, as data."""

from __future__ import annotations

from dataclasses import dataclass

from pytile.errors import CompileError

WARP = 32
WARPGROUP = 128
MAX_THREADS = 1024
MAX_GRID_X = 2**31 - 1
MAX_GRID_YZ = 65535
MAX_PARAMETER_BYTES = 4096  # what every CUDA 12 driver accepts
TENSOR_MAP_BYTES = 128
MAX_TENSOR_MAPS = 24  # which leave a quarter of the parameter space to the rest
MAX_HOISTED = 32  # values that the host computes for a kernel, beside those that the program names
MAX_REGISTERS = 255  # of a thread
REGISTER_FILE = 65536  # of an SM
RESERVED_SHARED_BYTES = 1024  # what the driver adds to each block's shared memory, from sm_80 on
USUAL_SHARED_BYTES = 99 << 10  # what a block can have on every GPU from sm_80 on
HOPPER_SMS, FEWEST_HOPPER_SMS = 132, 78  # of an H100 or an H200, and of an H20
VECTOR_BYTES = 16  # the widest access by one thread
BANK_ROW_BYTES = 128  # 32 banks of 4 bytes
LINE_BYTES, SECTOR_BYTES = 128, 32  # of L2: what a prefetch brings, and the unit that is written

# A tensor with an extent, a stride or a span of this many elements needs 64-bit indices. The
# distance from 2^31 leaves room for tiles that overhang the tensor's edge.
WIDE_ELEMENTS = 2**31 - 2**24


@dataclass(frozen=True)
class Target:
    """One GPU architecture. `capability` is 10 x major + minor.

    `sm_count` and `l2_bytes` only steer heuristics. They are the GPU's own, or else those of a common one of its kind.
    """

    arch: str
    capability: int
    shared_bytes: int  # the most that one block can have
    sm_count: int
    l2_bytes: int

    @property
    def fewest_sms(self) -> int:
        """For a choice that must not hurt a smaller GPU with wgmma, on which the code might yet run."""
        return min(self.sm_count, FEWEST_HOPPER_SMS)

    @property
    def l2_share(self) -> float:
        """Its L2 as a part of an H100's, and at most 1: what scales an amount that was measured to stay in that."""
        return min(self.l2_bytes / DEFAULT.l2_bytes, 1)

    @property
    def reserved_shared_bytes(self) -> int:
        return RESERVED_SHARED_BYTES if self.capability >= 80 else 0

    @property
    def sm_shared_bytes(self) -> int:
        """What the blocks on one SM divide among them."""
        return self.shared_bytes + self.reserved_shared_bytes

    def blocks_with(self, shared_bytes: int) -> int:
        """How many blocks of that much shared memory an SM holds."""
        return min(self.sm_shared_bytes // max(shared_bytes + self.reserved_shared_bytes, 1), self.sm_blocks)

    def shared_bytes_among(self, blocks: int) -> int:
        """The most that each of so many blocks on an SM can have."""
        return self.sm_shared_bytes // blocks - self.reserved_shared_bytes

    @property
    def sm_threads(self) -> int:
        """The most threads that one SM holds."""
        return 2048 if self.capability in (80, 90, 100, 103) else 1024 if self.capability == 75 else 1536

    @property
    def sm_blocks(self) -> int:
        """And the most blocks."""
        return 32 if self.capability in (80, 90, 100, 103) else 16 if self.capability < 89 else 24

    @property
    def is_portable(self) -> bool:
        """Whether later GPUs can run its PTX."""
        return not self.arch.endswith("a")

    def runs_cubins_of(self, other: Target) -> bool:
        have, want = self.capability, other.capability
        return have == want or (other.is_portable and have // 10 == want // 10 and have > want)

    @property
    def has_cp_async(self) -> bool:
        return self.capability >= 80

    @property
    def has_redux(self) -> bool:
        return self.capability >= 80

    @property
    def has_bfloat16(self) -> bool:
        """Instructions for it. Without those, it is worked on as float32."""
        return self.capability >= 80

    @property
    def has_ampere_mma(self) -> bool:
        """Tensor cores for bfloat16, tf32, float64 and sparse operands, and instructions over 32 bytes of K."""
        return self.capability >= 80

    @property
    def has_tma(self) -> bool:
        """TMA, and with it mbarriers that count bytes, clusters and stmatrix."""
        return self.capability >= 90

    @property
    def has_wgmma(self) -> bool:
        """Warpgroup GEMMs and setmaxnreg."""
        return self.arch == "sm_90a"

    @property
    def has_multicast(self) -> bool:
        """TMA loads into several blocks at once. On sm_120 and sm_121 the driver stands in, with gigabytes of stack."""
        return self.has_tma and self.capability // 10 != 12

    @property
    def has_tensor_map_erratum(self) -> bool:
        """The driver's maps of small tensors need `tensormaps.confined`."""
        return self.capability >= 100

    @property
    def has_vector_atomics(self) -> bool:
        """Atomic adds of several float32s, or of two bfloat16s, at once."""
        return self.capability >= 90

    @property
    def has_fp8_mma(self) -> bool:
        return self.capability >= 89


_SIZES = {  # KiB of shared memory for a block, SMs, and MiB of L2
    75: (64, 40, 4),  # T4
    80: (163, 108, 40),  # A100
    **dict.fromkeys((86, 88), (99, 72, 6)),  # A10
    87: (163, 16, 4),  # Orin
    89: (99, 58, 48),  # L4
    90: (227, HOPPER_SMS, 50),  # H100
    **dict.fromkeys((100, 103, 107), (227, 148, 126)),  # B200
    110: (227, 20, 32),  # Thor
    120: (99, 170, 96),  # RTX 5090
    121: (99, 48, 24),  # GB10
}
TARGETS = {
    f"sm_{capability}{suffix}": Target(f"sm_{capability}{suffix}", capability, kib << 10, sms, mib << 20)
    for capability, (kib, sms, mib) in sorted(_SIZES.items())
    for suffix in (("", "a") if capability >= 90 else ("",))
}
DEFAULT = TARGETS["sm_90a"]  # where neither the user nor a GPU names one


def named(arch: object) -> Target:
    """The target called `arch`."""
    if not isinstance(arch, str) or arch not in TARGETS:
        raise CompileError(f"unknown architecture {arch!r}; choose one of {', '.join(TARGETS)}")
    return TARGETS[arch]


def of_device(major: int, minor: int) -> Target:
    """The target that makes the most of a GPU of this compute capability."""
    return named("sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}")
