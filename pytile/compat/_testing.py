"""`tilelang.testing`: pytest marks for what a test needs, and its helpers."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import operator
import random
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from pytile import backends

# fmt: off
__all__ = [
    "main", "set_random_seed", "without_kernel_cache", "default_target_is_cutedsl", "requires_package",
    "requires_cuda", "requires_cuda_or_cdna", "requires_cuda_compute_version", "requires_cuda_compute_version_eq",
    "requires_cuda_compute_version_ge", "requires_cuda_compute_version_gt", "requires_cuda_compute_version_le",
    "requires_cuda_compute_version_lt", "requires_ascend", "requires_cdna", "requires_cutedsl", "requires_gfx950",
    "requires_llvm", "requires_metal", "requires_rocm",
]
# fmt: on


def main() -> NoReturn:
    """Run pytest on the calling file."""
    import pytest

    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def set_random_seed(seed: int = 42) -> None:
    random.seed(seed)
    np.random.seed(seed)
    with contextlib.suppress(ModuleNotFoundError):
        import torch

        torch.manual_seed(seed)


without_kernel_cache = contextlib.nullcontext


def default_target_is_cutedsl() -> bool:
    return False


class _Requirement:
    """A decorator, with or without parentheses, that skips a test unless `is_met()`."""

    def __init__(self, what: str, is_met: Callable[[], bool] = lambda: False) -> None:
        self._what, self._is_met = what, is_met

    def marks(self, **_: object) -> list[Any]:
        import pytest

        return [pytest.mark.skipif(not self._is_met(), reason=f"needs {self._what}")]

    def __call__(self, test: Any = None, **_: object) -> Any:
        return self if test is None else self.marks()[0](test)


def _capability() -> tuple[int, int] | None:
    device = backends.choose().device
    return None if device is None else divmod(device.target.capability, 10)


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> _Requirement:
    if mode not in ("eq", "ge", "gt", "le", "lt"):
        raise ValueError(f"mode must be eq, ge, gt, le or lt, not {mode!r}")
    wanted, actual = (major_version, minor_version), _capability()
    what = f"a GPU whose compute capability is {mode} {major_version}.{minor_version}"
    return _Requirement(what, lambda: actual is not None and getattr(operator, mode)(actual, wanted))


def requires_package(*packages: str) -> _Requirement:
    return _Requirement(" and ".join(packages), lambda: all(map(importlib.util.find_spec, packages)))


requires_cuda = requires_cuda_or_cdna = _Requirement("an NVIDIA GPU", lambda: _capability() is not None)
requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")
requires_rocm = requires_cdna = requires_gfx950 = _Requirement("an AMD GPU")
requires_ascend = requires_cutedsl = requires_llvm = requires_metal = _Requirement("a target other than CUDA C")
