"""The environment variables that choose where kernels run, and as what code."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytile import target
from pytile.errors import BackendError, Unexported
from pytile.target import Target

_BACKEND, _ARCH, _GPU_ARCH = "PYTILE_BACKEND", "PYTILE_ARCH", "PYTILE_GPU_ARCH"


def forced_backend() -> str:
    """The name of the back end that the user asks for, or ""."""
    name = os.environ.get(_BACKEND, "")
    if name not in ("", "cuda", "interpret", "emulate"):
        raise BackendError(f"{_BACKEND} is {name!r}; set it to cuda, interpret or emulate, or leave it unset")
    return name


def gpu_probe() -> tuple[Callable[[], object], frozenset[object]]:
    """A function that is quick enough for every launch, and the values that it has while the GPU may be used."""
    variables: Any = getattr(os.environ, "_data", None)  # os.environ.get costs up to a microsecond
    if not isinstance(variables, dict):
        return forced_backend, frozenset(("", "cuda"))
    allowed = None, os.environ.encodevalue(""), os.environ.encodevalue("cuda")
    return functools.partial(variables.get, os.environ.encodekey(_BACKEND)), frozenset(allowed)


def target_without_gpu() -> Target:
    arch = os.environ.get(_ARCH) or target.DEFAULT.arch
    if arch not in target.TARGETS:
        raise BackendError(f"{_ARCH} is {arch!r}; set it to one of {', '.join(target.TARGETS)}")
    return target.TARGETS[arch]


class SettingError(BackendError, metaclass=Unexported):
    """There is a GPU, but not one that can do what the user has asked of it."""


def target_on(hardware: Target) -> Target:
    """What a GPU is treated as: its own architecture, or an older one whose PTX it is to run."""
    arch = os.environ.get(_GPU_ARCH) or hardware.arch
    older = (each for each in target.TARGETS.values() if each.capability <= hardware.capability)
    possible = {each.arch: each for each in older if each.is_portable or hardware.runs_cubins_of(each)}
    if arch not in possible:
        raise SettingError(
            f"{_GPU_ARCH} is {arch!r}, whose code an {hardware.arch} GPU cannot run; "
            f"set it to one of {', '.join(possible)}, or leave it unset"
        )
    return replace(possible[arch], shared_bytes=min(possible[arch].shared_bytes, hardware.shared_bytes))
