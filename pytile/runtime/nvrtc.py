"""CUDA source becomes a cubin, through NVRTC and behind a memory and a disk cache. No GPU is needed."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from pytile.core.options import Options
from pytile.errors import BackendError, InternalError
from pytile.support import cache, headers
from pytile.target import Target
from pytile.version import VERSION

_REMEMBERED = 256  # binaries kept in memory
_OLDEST = (12, 4)  # the first NVRTC with -minimal
_LINE_INFO = "--generate-line-info"  # for profilers and sanitizers; the instructions stay the same
# The made-up file of a notebook's cell is named for the process, or for the count of cells, and no tool can open it.
_CELL = re.compile(r"ipykernel_\d+[/\\]+\d+\.py|<ipython-input-\d+-\w+>")
_compiling: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # a lock for each source in hand
_compiling_lock = threading.Lock()


class Resources(NamedTuple):
    """What ptxas gave each thread of one function, and its warnings of lost speed."""

    registers: int
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int
    warnings: tuple[str, ...] = ()


class Binary(NamedTuple):
    """What NVRTC made of one source."""

    cubin: bytes
    ptx: str
    log: str

    def resources(self) -> dict[str, Resources]:
        """ptxas's figures for each `__global__` function, by name."""
        figures = re.findall(
            r"Compiling entry function '(\w+)'.*?Function properties for \1\n"
            r"\D*(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads.*?Used (\d+) registers",
            self.log,
            re.DOTALL,
        )
        return {
            name: Resources(int(registers), int(stack), int(stored), int(loaded), self._warnings(name))
            for name, stack, stored, loaded, registers in figures
        }

    def _warnings(self, name: str) -> tuple[str, ...]:
        """Serialised wgmma, injected waits and ignored setmaxnreg. A warning that names no function counts for each."""
        kinds = r"Potential Performance Loss|C7517|setmaxnreg\W* ignored"
        lines = re.findall(rf"^ptxas \w+ *: *(.*(?:{kinds}).*)", self.log, re.M)
        return tuple(dict.fromkeys(line for line in lines if "function '" not in line or f"function '{name}'" in line))


def version() -> tuple[int, int]:
    _, major, minor = _bindings().nvrtcVersion()
    return major, minor


def compile(source: str, target: Target, options: Options) -> Binary:
    """Compile against the bundled headers. Threads share the work on one source, and compile others in parallel."""
    flags = [f"--gpu-architecture={target.arch}", f"--std={options.standard}"]
    flags += ["--minimal", "--ptxas-options=-v", _LINE_INFO]
    if options.fast_math:
        flags.append("--use_fast_math")
    flags += {flag.partition("=")[0]: flag for flag in options.nvrtc_flags}.values()
    if version() >= (12, 9):
        flags.append("--no-cache")  # NVRTC's own cache starts the driver, and a hit in it has no ptxas log
    if target.capability not in _bindings().nvrtcGetSupportedArchs()[1]:
        raise BackendError(f"NVRTC {_version_text()} cannot compile for {target.arch}; install a newer NVRTC")
    with _compiling_lock:
        lock = _compiling.setdefault(source, threading.RLock())
    with lock:
        return _cached(source, tuple(flags))


@functools.lru_cache(_REMEMBERED)
def _cached(source: str, flags: tuple[str, ...]) -> Binary:
    included = [text for header in headers.sources().items() for text in header]
    key = cache.key("nvrtc", VERSION, _version_text(), " ".join(flags), _CELL.sub("<cell>", source), *included)
    parts = cache.load(key)
    if parts is None:
        parts = _run(source, flags)
        cache.store(key, parts)
    return Binary(parts["cubin"], _text(parts["ptx"]), _text(parts["log"]))


def _run(source: str, flags: tuple[str, ...]) -> dict[str, bytes]:
    api = _bindings()
    names = [name.encode() for name in headers.sources()]
    texts = [_place(name) + text.encode() for name, text in headers.sources().items()]
    (program,) = _checked(api.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names))

    def fetch(what: str) -> bytes:
        (size,) = _checked(getattr(api, f"nvrtcGet{what}Size")(program))
        data = bytearray(size)
        _checked(getattr(api, f"nvrtcGet{what}")(program, data))
        return bytes(data)

    try:
        (status,) = api.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = fetch("ProgramLog")
        if status == api.nvrtcResult.NVRTC_ERROR_BUILTIN_OPERATION_FAILURE:
            raise BackendError(f"NVRTC's installation is incomplete; reinstall it:\n{_text(log)}")
        if int(status) and _LINE_INFO in flags and b"Parsing error" in log:
            # NVRTC copies paths into the PTX unescaped, so a quote in one, or in the working directory, breaks it.
            return _run(source, tuple(flag for flag in flags if flag != _LINE_INFO))
        if int(status):
            raise InternalError(f"NVRTC refused the generated code, which is a bug in pytile:\n{_text(log)}")
        return {"cubin": fetch("CUBIN"), "ptx": fetch("PTX"), "log": log}
    finally:
        api.nvrtcDestroyProgram(program)


def _place(header: str) -> bytes:
    """A directive that tells profilers where a header's text is. NVRTC would say the working directory."""
    path = "".join(f"\\{byte:03o}" for byte in bytes(headers.directory() / header))
    return f'#line 1 "{path}"\n'.encode()


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if int(result[0]):
        raise BackendError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def _text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")


def _version_text() -> str:
    return ".".join(map(str, version()))


@functools.cache
def _bindings() -> Any:
    try:
        import cuda.bindings
        from cuda.bindings import nvrtc

        if cuda.bindings.__version__.startswith("12."):
            _preload_nvrtc_12()
        found = nvrtc.nvrtcVersion()[1:]
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(
            f'NVRTC cannot be loaded ({error}). Install it with: pip install cuda-bindings "nvidia-cuda-nvrtc==13.*"'
        ) from error
    if found < _OLDEST:
        raise BackendError(f"NVRTC {found[0]}.{found[1]} is too old: install NVRTC {_OLDEST[0]}.{_OLDEST[1]} or later")
    return nvrtc


def _preload_nvrtc_12() -> None:
    """The bindings take the newest NVRTC installed unless one is loaded already, and a CUDA 12 driver needs 12."""
    for folder in sys.path:
        for pattern in ("lib/libnvrtc.so.12", "bin/nvrtc64_120_0.dll"):
            if (library := Path(folder, "nvidia/cuda_nvrtc", pattern)).is_file():
                ctypes.CDLL(str(library))
                return
