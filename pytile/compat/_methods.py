"""What TileLang's kernels, functions and dtypes can do that pytile's lack. Importing `tilelang` adds it to them."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import os
import shutil
import subprocess
import tempfile
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from pytile import ir
from pytile.api.compiled import JITKernel
from pytile.api.jit import JITFunction, _finished
from pytile.api.pass_configs import options_from
from pytile.autotuner._tuned import TunedFunction
from pytile.compat import _dtypes
from pytile.compat._host import in_threads
from pytile.compat._importer import Unsupported
from pytile.compat._keywords import with_barriers
from pytile.compat._targets import CUDA_HOME, Target
from pytile.core.dtypes import DType
from pytile.errors import BackendError, CompileError
from pytile.frontend import KernelFunction, PrimFunc
from pytile.frontend.buffers import Array
from pytile.frontend.builder import current
from pytile.frontend.parameters import TensorType
from pytile.frontend.values import Value
from pytile.irtools import printer, visit
from pytile.language import GemmWarpPolicy
from pytile.profiler import _inputs
from pytile.runtime import arrays
from pytile.runtime.library import Library
from pytile.support.tracebacks import entry_point
from pytile.testing import _tolerances

_anonymous = itertools.count()
_OWN_COMPILE: dict[type, Any] = {JITFunction: JITFunction.compile, TunedFunction: TunedFunction.compile}
# The other members of TileLang's compiled kernels, and what serves instead.
_INSTEAD = {
    "adapter": "call the kernel itself",
    "artifact out_idx get_host_source host_source": "explain() shows the program and its launches",
    "export_library from_database": "use pytile.export(kernel, folder) and pytile.load_export(folder)",
    "resource_usage n_regs n_spills n_max_threads": "use resources() or explain()",
}


class _Kernel:
    _usual: Any
    _program: ir.Program
    _returns: Any
    config: Any
    latency: float | None
    ref_latency: float | None
    get_profiler: Any
    get_ptx: Any

    def get_kernel_source(self, kernel_only: bool = True, _source: Any = JITKernel.get_kernel_source) -> str:
        return _source(self)

    @property
    def kernel_source(self) -> str:
        return self.get_kernel_source()

    @property
    def target(self) -> Target:
        return Target(f"cuda -arch={self._usual().target.arch}")

    @property
    def params(self) -> list[Any]:
        return _inputs.parameters(self._program)

    @property
    def prim_func(self) -> PrimFunc:
        """Its outputs are results here, and no longer parameters."""
        return PrimFunc(self._program, self._returns)

    @property
    def torch_function(self) -> Any:
        return self

    def get_tuner_result(self) -> dict[str, Any]:
        if self.latency is None:
            raise ValueError(f"{self._program.name} has not been tuned")
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}

    def update_tuner_result(self, latency: float, config: dict[str, Any], ref_latency: float) -> Any:
        self.latency, self.config, self.ref_latency = latency, config, ref_latency
        return self

    def run_once(self, func: Any = None) -> Any:
        return self.get_profiler().run_once(func)

    def show_source(self, which: str = "kernel") -> None:
        print(self.get_kernel_source())

    def print_source_code(self, which: str = "kernel", file: str | None = None) -> None:
        self.show_source(which) if file is None else self.export_sources(file)

    @entry_point
    def export_sources(self, kernel_path: str | None = None, host_path: str | None = None) -> None:
        if host_path is not None or kernel_path is None:
            raise Unsupported("a kernel has no host source, so export_sources takes a kernel_path alone")
        _write(kernel_path, self.get_kernel_source())

    def show_ptx(self) -> None:
        print(self.get_ptx())

    def export_ptx(self, path: str) -> None:
        _write(path, self.get_ptx())

    @entry_point
    def show_sass(self) -> None:
        print(_disassembled(self._usual().binary().cubin))

    @entry_point
    def export_sass(self, path: str) -> None:
        _write(path, _disassembled(self._usual().binary().cubin))


def _write(path: str, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, "utf-8")


def _disassembled(cubin: bytes) -> str:
    tool = shutil.which("nvdisasm") or shutil.which("nvdisasm", path=Path(CUDA_HOME or os.devnull, "bin"))
    if tool is None:
        raise BackendError("SASS needs the CUDA toolkit's nvdisasm; put it on the PATH, or use get_ptx()")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
        done = subprocess.run([tool, file], capture_output=True, text=True)
    if done.returncode:
        raise BackendError(f"{tool} cannot read the kernel: {done.stderr.strip()}")
    return done.stdout


class _Program:
    program: ir.Program

    @property
    def attrs(self) -> dict[str, Any]:
        return {"global_symbol": self.program.name}

    def script(self, **style: object) -> str:
        """The tile IR, in pytile's notation."""
        program = self.program
        body = textwrap.indent(printer.show(program.body), "    ")
        return f"def {program.name}({', '.join(param.name for param in program.params)}):\n{body}"

    def show(self, *args: object, **style: object) -> None:
        print(self.script())

    @entry_point
    def with_attr(self: Any, attr_key_or_dict: Any, attr_value: Any = None) -> PrimFunc:
        """A copy with another name, other options or outputs."""
        attrs = attr_key_or_dict if isinstance(attr_key_or_dict, Mapping) else {attr_key_or_dict: attr_value}
        return functools.reduce(lambda function, attr: _with_attr(function, *attr), attrs.items(), self)

    with_attrs = with_attr


def _with_attr(function: PrimFunc, key: str, value: Any) -> PrimFunc:
    program = function.program
    if key == "global_symbol":
        body = visit.rewrite(program.body, lambda s: (replace(s, name=value),) if isinstance(s, ir.Kernel) else None)
        return replace(function, program=replace(program, name=value, body=body))
    if key == "tilelang_out_idx":
        return PrimFunc(*_finished(function, value))  # type: ignore[arg-type]
    if key in ("tilelang_pass_configs", "tilelang_compile_flags"):
        given = {"pass_configs": None, **with_barriers({key.removeprefix("tilelang_"): value})}
        options = options_from(given.pop("pass_configs"), **given).over(program.options)
        return replace(function, program=replace(program, options=options))
    if key not in ("tir.noalias", "tirx.noalias", "tirx.is_entry_func"):
        raise CompileError(f"pytile cannot honour the attribute {key!r}; give target to `compile`", program.loc)
    return function


class _Function:
    _front: KernelFunction

    @property
    def signature(self) -> inspect.Signature:
        return self._front.signature

    @property
    def func(self) -> Any:
        return self._front.function

    @property
    def mode(self) -> str:
        return "lazy" if self._front.is_factory else "eager"

    def is_lazy_mode(self) -> bool:
        return self._front.is_factory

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
        return self.compile(*args, **kwargs).prim_func

    @entry_point
    def par_compile(
        self, configs: Iterable[Any], num_workers: int | None = None, ignore_error: bool = False
    ) -> list[JITKernel]:
        """`compile` for each dict of keywords, or tuple of arguments, in threads."""
        calls = (((), each) if isinstance(each, Mapping) else (each, {}) for each in configs)
        builds = (functools.partial(self.compile, *args, **kwargs) for args, kwargs in calls)
        return in_threads(builds, num_workers, (CompileError,) if ignore_error else ())


class _Tuned:
    jit_impl = property(operator.attrgetter("_inner"))
    configs = property(operator.attrgetter("_configs"))


class _Policy:
    def is_square(self: Any) -> bool:
        return self is GemmWarpPolicy.Square

    def is_full_row(self: Any) -> bool:
        return self is GemmWarpPolicy.FullRow

    def is_full_col(self: Any) -> bool:
        return self is GemmWarpPolicy.FullCol

    @staticmethod
    def from_warp_partition(m_warp: int, n_warp: int) -> GemmWarpPolicy:
        if (m_warp == 1) == (n_warp == 1):
            return GemmWarpPolicy.Square
        return GemmWarpPolicy.FullRow if n_warp == 1 else GemmWarpPolicy.FullCol


class _Buffer:
    name = property(operator.attrgetter("buffer.name"))

    def same_as(self: Any, other: object) -> bool:
        return isinstance(other, Array) and other.buffer is self.buffer


class _Range(NamedTuple):
    min: Any
    extent: Any


class _Region:
    def __iter__(self: Any) -> Iterator[_Range]:
        """A slice's `region` has a range for each axis of its buffer."""
        extents = {span.axis: span.extent for span in self.spans}
        for axis, start in enumerate(self.origin):
            bounds = start, extents.get(axis, ir.const(1))
            yield _Range(*(x.value if isinstance(x, ir.Const) else Value(x, current().block) for x in bounds))


class _Value:
    @property
    def name(self: Any) -> str:
        if not isinstance(self.expr, ir.Var):
            raise AttributeError("only a variable or a T.dynamic size has a name")
        return self.expr.name

    def same_as(self: Any, other: object) -> bool:
        return isinstance(other, Value) and other.expr == self.expr


def _stand_in(value: object) -> object:
    """For a tensor's type, an array of that shape whose memory is never touched."""
    if not isinstance(value, TensorType):
        return value
    return arrays.NUMPY.allocate(tuple(ir.static(extent) or 0 for extent in value.shape), value.dtype, None).value


class _DType:
    @entry_point
    def __call__(self: Any, *value: object) -> Any:
        """A cast; or, of nothing, a new size."""
        if not value:
            return Value(ir.Var(f"size{next(_anonymous)}", self))
        return DType.cast(value if value[1:] else value[0], self)

    @property
    def itemsize(self: Any) -> int:
        return self.bytes

    @property
    def type_code(self: Any) -> int:
        return _dtypes.type_code(self)

    def is_float4(self: Any) -> bool:
        return self.element == "float4_e2m1fn"

    is_float4_e2m1fn = is_float4

    def is_float4_e2m1_unpacked(self) -> bool:
        return False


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


_ADDITIONS = [
    (JITKernel, _Kernel), (JITFunction, _Function), (TunedFunction, _Function), (TunedFunction, _Tuned),
    (PrimFunc, _Program), (DType, _DType), (GemmWarpPolicy, _Policy), (Array, _Buffer), (Value, _Value),
    (ir.Region, _Region),
]  # fmt: skip


def attach() -> None:
    for names, advice in _INSTEAD.items():
        for name in names.split():
            setattr(JITKernel, name, _refusal(name, advice))
    for owner, additions in _ADDITIONS:
        for name, member in vars(additions).items():
            if name in ("__call__", "__iter__") or not name.startswith("_"):
                setattr(owner, name, member)
    arrays.without_arguments = _torch
    _tolerances.tail_reaches_default = True
