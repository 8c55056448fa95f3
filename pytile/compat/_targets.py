"""What TileLang programs ask about their target and their GPU."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pytile import backends
from pytile.api.jit import _target
from pytile.runtime import nvrtc
from pytile.target import MAX_THREADS, WARP

_entered: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())
_UNITS = {"bytes": 1, "kb": 1 << 10, "mb": 1 << 20}
_REGISTERS = 1 << 16  # of an SM, and the most of a block
_STATIC_SHARED_BYTES = 48 << 10
_PERSISTING_L2_BYTES, _L2_BYTES, _MEMORY_KILOHERTZ, _BUS_BITS = 108, 38, 36, 37  # the driver's attributes


class Target:
    """TVM's target, from its text or its dict. Within `with`, it is the one that "auto" means."""

    kind, keys = SimpleNamespace(name="cuda"), ("cuda", "gpu")

    def __init__(self, target: object = "auto", host: object = None) -> None:
        found = _target(target_text(target), None) or backends.choose().target
        self.arch, self.capability = found.arch, found.capability
        self.attrs = {"arch": self.arch, "thread_warp_size": WARP, "max_num_threads": MAX_THREADS}

    def __str__(self) -> str:
        return f"cuda -arch={self.arch}"

    __repr__ = __str__

    def __enter__(self) -> Target:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        """That of the innermost `with`; or else the GPU's, which TileLang enters while it traces."""
        return Target()


def target_text(target: Any) -> Any:
    """What pytile takes for a target. TVM's may also be objects or dicts."""
    if isinstance(target, Mapping) and target.get("kind") == "cuda":
        return f"cuda -arch={target['arch']}" if "arch" in target else "cuda"
    if target in (None, "auto") and _entered.get():
        target = _entered.get()[-1]
    return str(target) if isinstance(target, Target) else target


def determine_target(target: object = "auto", return_object: bool = False) -> Target | str:
    if isinstance(target, str) and target.partition(" ")[0] not in ("auto", "cuda"):
        raise ValueError(f'target must be "auto" or "cuda", not {target!r}')
    return Target(target) if return_object else str(Target(target))


def get_target_compute_version(target: object = None) -> str:
    return "{}.{}".format(*divmod(Target(target).capability, 10))


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")[:2]
    return int(major), int(minor)


def _capability(what: Any) -> int:
    """Of a version such as "9.0" or (9, 0), a target or a device."""
    if isinstance(what, tuple) or (isinstance(what, str) and what[:1].isdigit()):
        major, minor = what if isinstance(what, tuple) else parse_compute_version(what)
        return major * 10 + minor
    return Target(what.target if isinstance(what, CUDA) else what).capability


def _between(first: int, end: float = float("inf")) -> Callable[..., bool]:
    def test(compute_version: object = None, target: object = None, arch: object = None) -> bool:
        return first <= _capability(compute_version or target or arch) < end

    return test


def get_target_arch(compute_version: str | tuple[int, int]) -> str:
    capability = _capability(compute_version)
    return f"{capability}{'a' * (capability >= 90)}"


def _never(*_: object) -> bool:
    return False


have_fp16, have_int8, have_tensorcore, have_bf16, have_fp8, have_tma = map(_between, (53, 60, 70, 80, 89, 90))
is_volta, is_turing, is_ampere, is_hopper, is_sm120 = map(_between, (70, 75, 80, 90, 120), (75, 80, 90, 100, 130))
is_ampere_arch, is_ada_arch, is_cuda, has_ldmatrix = _between(80, 89), _between(89, 90), _between(0), _between(75)


def check_cuda_availability() -> bool:
    """Always, since the CPU back ends stand in for a GPU."""
    return True


def get_cuda_version(cuda_path: object = None) -> tuple[int, int]:
    """That of NVRTC, which is what compiles."""
    return nvrtc.version()


_nvcc = shutil.which("nvcc")
CUDA_HOME = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or (str(Path(_nvcc).parents[1]) if _nvcc else "")


def find_cuda_path() -> str:
    if not CUDA_HOME:
        raise RuntimeError("no CUDA toolkit was found, and pytile needs none; set CUDA_HOME")
    return CUDA_HOME


def _backend(device: Any) -> backends.Backend:
    """That of a GPU's number or a torch device, or of the CPU if there is no GPU."""
    usual = backends.choose()
    return usual if usual.device is None else backends.choose(getattr(device, "index", device))


def _in_unit(size: int, unit: str) -> int:
    if unit not in _UNITS:
        raise ValueError(f'format must be "bytes", "kb" or "mb", not {unit!r}')
    return size // _UNITS[unit]


def get_num_sms(device_id: int = 0) -> int:
    return _backend(device_id).sm_count


def get_max_dynamic_shared_memory(device: object = None) -> int:
    return _backend(device).target.shared_bytes


def get_max_dynamic_shared_size_bytes(device_id: int = 0, format: str = "bytes") -> int:
    return _in_unit(get_max_dynamic_shared_memory(device_id), format)


def get_shared_memory_per_block(device_id: int = 0, format: str = "bytes") -> int:
    return _in_unit(_STATIC_SHARED_BYTES, format)


def get_registers_per_block(device_id: int = 0) -> int:
    return _REGISTERS


def get_device_name(device_id: int = 0) -> str | None:
    device = _backend(device_id).device
    return device.name if device else None


def get_device_attribute(attr: int, device_id: int = 0) -> int | None:
    """The driver's attribute of that number; None without a GPU."""
    device = _backend(device_id).device
    return device.attribute(attr) if device else None


def get_persisting_l2_cache_max_size(device_id: int = 0) -> int | None:
    return get_device_attribute(_PERSISTING_L2_BYTES, device_id)


def get_cuda_device_properties(device_id: int = 0) -> Any:
    import torch

    return torch.cuda.get_device_properties(device_id) if torch.cuda.is_available() else None


def get_current_device() -> Any:
    import torch

    return torch.cuda.current_device() if torch.cuda.is_available() else None


def device_synchronize(device: Any = None) -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize(device)


def get_available_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class CUDA:
    """The first GPU, as `tilelang.carver.arch` describes one."""

    platform, warp_size, reg_cap, smem_cap = "CUDA", WARP, _REGISTERS, _STATIC_SHARED_BYTES

    def __init__(self, target: object = "cuda") -> None:
        self.target = Target(target)
        self.sm_version, self.compute_capability = self.target.capability, str(self.target.capability)
        self.name, self.compute_max_core = get_device_name(), get_num_sms()

    @property
    def l2_cache_size_bytes(self) -> int | None:
        return get_device_attribute(_L2_BYTES)

    @property
    def bytes_per_second(self) -> float | None:
        """The peak of its memory, which moves data on both edges of the clock."""
        kilohertz, bits = get_device_attribute(_MEMORY_KILOHERTZ), get_device_attribute(_BUS_BITS)
        return 2e3 * kilohertz * bits / 8 if kilohertz and bits else None

    def __repr__(self) -> str:
        return f"CUDA({self.target})"
