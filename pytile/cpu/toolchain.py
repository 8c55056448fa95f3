"""Turning C++ into a loaded library with the host's compiler, through the disk cache."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from pytile.cpu import inline_asm
from pytile.errors import BackendError, InternalError
from pytile.support import cache as disk
from pytile.support import headers

# Contraction is off so that each operation rounds once, as in the interpreter, on any host.
_FLAGS = "-std=c++17 -shared -fPIC -pipe -w -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing -fwrapv".split()
_MACHINE_FLAGS = ["-O2", "-pthread"]
# A kernel runs for less time than it would take to optimise. It finds the machine and libm among the loaded libraries.
_KERNEL_FLAGS = ["-O0", "-fno-exceptions", "-fno-stack-protector"] + (
    ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-nostdlib", "-fstack-clash-protection"]
)


def compiler() -> list[str]:
    """The command that runs the host's C++ compiler."""
    if os.name != "posix":
        raise BackendError("the emulator runs on Linux and macOS; on Windows use WSL, or PYTILE_BACKEND=interpret")
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *options in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(name):
            return [path, *options]
    missing = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none of c++, g++ and clang++ is on PATH"
    raise BackendError(
        f"the emulator needs a C++17 compiler, but {missing}. Install g++ (`apt install g++`, `dnf install gcc-c++`) "
        "or clang (`xcode-select --install`), or point CXX at one. PYTILE_BACKEND=interpret needs no compiler"
    )


@cache
def machine() -> ctypes.CDLL:
    """The scheduler and the checks, which every kernel library calls."""
    try:
        return _load(_build('#include "machine.cpp"\n', _MACHINE_FLAGS), ctypes.RTLD_GLOBAL)
    except subprocess.CalledProcessError as failure:
        raise BackendError(
            f"{failure.cmd[0]} cannot build the emulator; point CXX at g++ 9, clang++ 10 or newer:\n{failure.stderr}"
        ) from None


def kernels(source: str, capability: int, standard: str = "c++17") -> ctypes.CDLL:
    """CUDA source, compiled against the CPU twin of the primitives. `machine` must have been loaded."""
    flags = [*_KERNEL_FLAGS, f"-D__CUDA_ARCH__={capability * 10}", f"-std={standard}"]
    try:
        if "<prelude.cuh>" in source:  # the user's code, and its headers, may have inline PTX, even from macros
            source = inline_asm.translate(_run([*compiler(), *_FLAGS, *flags, "-E"], source))
        return _load(_build(source, flags), ctypes.RTLD_LOCAL)
    except subprocess.CalledProcessError as failure:
        raise InternalError(f"the emulator cannot compile the generated CUDA:\n{failure.stderr[:4000]}") from None


@cache
def _headers_key() -> str:
    host = sorted(path for path in (headers.directory() / "host").iterdir() if path.is_file())
    return disk.key(*headers.sources().values(), *(path.read_text(encoding="utf-8") for path in host))


def _build(source: str, flags: Sequence[str]) -> bytes:
    command = [*compiler(), *_FLAGS, *flags]
    program = os.stat(command[0])
    system = f"{platform.machine()} {platform.libc_ver()} {program.st_size} {program.st_mtime_ns}"
    key = disk.key("emulator", system, *command, _headers_key(), source)
    if (parts := disk.load(key)) is None:
        with _temporary_library() as library:
            _run([*command, "-o", str(library)], source)
            parts = {"library": library.read_bytes()}
        disk.store(key, parts)
    return parts["library"]


def _run(command: Sequence[str], source: str) -> str:
    command = [*command, f"-I{headers.directory() / 'host'}", f"-I{headers.directory()}", "-x", "c++", "-"]
    options: dict[str, Any] = {"encoding": "utf-8", "errors": "replace"}
    return subprocess.run(command, input=source, capture_output=True, check=True, **options).stdout


def _load(image: bytes, mode: int) -> ctypes.CDLL:
    with _temporary_library() as library:
        library.write_bytes(image)
        return ctypes.CDLL(str(library), mode)


@contextmanager
def _temporary_library() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="pytile-") as folder:
            yield Path(folder, "library.so")
    except OSError as error:
        raise BackendError(
            f"the emulator cannot build or load its code ({error}); "
            "check that TMPDIR names a folder that allows writing and executing"
        ) from None
