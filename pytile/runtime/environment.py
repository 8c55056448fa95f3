"""The environment variables that choose where kernels run. They are read at every call."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from pytile import target
from pytile.errors import BackendError
from pytile.target import Target

_BACKEND, _ARCH = "PYTILE_BACKEND", "PYTILE_ARCH"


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
