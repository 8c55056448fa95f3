"""What the profiler needs of a `JITKernel`, which lies above it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from pytile import ir
from pytile.backends import Backend
from pytile.backends.specialisation import Specialisation
from pytile.runtime.binding import Call, Signature


class Kernel(Protocol):
    _program: ir.Program

    def __call__(self, /, *args: object, **kwargs: object) -> Any: ...

    def _arrange(self, args: Sequence[object], /, **kwargs: object) -> list[object]: ...

    def _prepare(self, args: Sequence[object]) -> tuple[Signature, Call, Backend, Specialisation]: ...

    def _run(self, signature: Signature, call: Call, backend: Backend, code: Specialisation) -> Any: ...
