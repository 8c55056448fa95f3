"""What TileLang's kernels, functions and dtypes can do that pytile's lack. Importing `tilelang` adds it to them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from pytile import ir
from pytile.api.compiled import JITKernel
from pytile.api.jit import JITFunction
from pytile.autotuner._tuned import TunedFunction
from pytile.compat._host import Target, in_threads
from pytile.compat._importer import Unsupported
from pytile.core.dtypes import DType
from pytile.frontend import KernelFunction, PrimFunc
from pytile.frontend.parameters import TensorType
from pytile.frontend.values import Value
from pytile.profiler import _inputs
from pytile.runtime import arrays
from pytile.runtime.library import Library
from pytile.support.tracebacks import entry_point

_anonymous = itertools.count()
_OWN_COMPILE: dict[type, Any] = {JITFunction: JITFunction.compile, TunedFunction: TunedFunction.compile}
# The other members of TileLang's compiled kernels, and what serves instead.
_INSTEAD = {
    "adapter torch_function": "call the kernel itself",
    "artifact prim_func out_idx get_host_source host_source": "explain() shows the program and its launches",
    "export_library from_database": "compiled code is cached on disk, and a kernel can be pickled for another process",
    "export_sources print_source_code": "use get_kernel_source()",
    "show_sass export_sass": "use get_ptx(), or ncu's source page",
    "resource_usage n_regs n_spills n_max_threads": "use resources() or explain()",
    "get_tuner_result update_tuner_result": "use its config, latency and ref_latency",
}


class _Kernel:
    _usual: Any
    _program: ir.Program
    get_profiler: Any
    get_ptx: Any

    def get_kernel_source(self, kernel_only: bool = True, _source: Any = JITKernel.get_kernel_source) -> str:
        return _source(self)

    @property
    def kernel_source(self) -> str:
        return self.get_kernel_source()

    @property
    def target(self) -> Target:
        return Target(self._usual().target)

    @property
    def params(self) -> list[Any]:
        return _inputs.parameters(self._program)

    def run_once(self, func: Any = None) -> Any:
        return self.get_profiler().run_once(func)

    def show_source(self, which: str = "kernel") -> None:
        print(self.get_kernel_source())

    def show_ptx(self) -> None:
        print(self.get_ptx())

    def export_ptx(self, path: str) -> None:
        Path(path).write_text(self.get_ptx())


class _Function:
    _front: KernelFunction

    @property
    def signature(self) -> inspect.Signature:
        return self._front.signature

    @entry_point
    def compile(self, /, *args: object, **kwargs: object) -> Any:
        """As pytile's own, and a `T.Tensor(...)` may stand for an array."""
        own = _OWN_COMPILE[type(self)]
        return own(self, *map(_stand_in, args), **{name: _stand_in(value) for name, value in kwargs.items()})

    @entry_point
    def get_kernel_source(self, /, *args: object, **kwargs: object) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    @entry_point
    def get_tir(self, /, *args: object, **kwargs: object) -> PrimFunc:
        """The program that these arguments give."""
        kernel = self.compile(*args, **kwargs)
        results = len(kernel._program.results)
        return PrimFunc(kernel._program, "none" if not results else "one" if results == 1 else "list")

    @entry_point
    def par_compile(self, configs: Iterable[Any], num_workers: int | None = None) -> list[JITKernel]:
        """`compile` for each dict of keywords, or tuple of arguments, in threads."""
        calls = (((), each) if isinstance(each, Mapping) else (each, {}) for each in configs)
        return in_threads((partial(self.compile, *args, **kwargs) for args, kwargs in calls), num_workers)


def _stand_in(value: object) -> object:
    """For a tensor's type, an array of that shape whose memory is never touched."""
    if not isinstance(value, TensorType):
        return value
    return arrays.NUMPY.allocate(tuple(ir.static(extent) or 0 for extent in value.shape), value.dtype, None).value


class _DType:
    lanes = 1

    @entry_point
    def __call__(self: Any, *value: object) -> Any:
        """A cast; or, of nothing, a new size."""
        return DType.cast(*value, self) if value else Value(ir.Var(f"size{next(_anonymous)}", self))  # type: ignore[call-arg,arg-type]

    @property
    def itemsize(self: Any) -> int:
        return self.bytes


def _torch() -> tuple[Library, int | None]:
    """TileLang's outputs are torch tensors on the current GPU, even from a call that is passed none."""
    import torch

    return arrays.TORCH, torch.cuda.current_device() if torch.cuda.is_available() else None


def _refusal(name: str, advice: str) -> property:
    """A `__getattr__` would slow every call of a kernel."""

    @entry_point
    def refuse(kernel: JITKernel) -> NoReturn:
        raise Unsupported(f"pytile does not support JITKernel.{name}; {advice}")

    return property(refuse)


def attach() -> None:
    for names, advice in _INSTEAD.items():
        for name in names.split():
            setattr(JITKernel, name, _refusal(name, advice))
    owners = {JITKernel: _Kernel, JITFunction: _Function, TunedFunction: _Function, DType: _DType}
    for owner, additions in owners.items():
        for name, member in vars(additions).items():
            if name == "__call__" or not name.startswith("_"):
                setattr(owner, name, member)
    arrays.without_arguments = _torch
