"""Ahead-of-time export: a kernel as a folder that C, or Python without NVRTC, can run.

`gather` compiles the variants, and `manifest` turns them into data and back. Both the C source and a loaded kernel are
made from that data, so an export that has been written can be read.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from pytile.aot import c_source, contents, folders, manifest
from pytile.aot.gather import gather
from pytile.aot.loaded import ExportedKernel
from pytile.api.compiled import JITKernel
from pytile.errors import ExportError
from pytile.support.tracebacks import entry_point


@entry_point
def export(
    kernel: JITKernel,
    folder: str | os.PathLike[str],
    *,
    arch: str | Iterable[str] | None = None,
    name: str | None = None,
    variants: Iterable[str] = contents.VARIANTS,
) -> Path:
    """Write a compiled kernel's cubins, a manifest, and a C source and header into `folder`, and return that.

    `arch` is one architecture or several, and no GPU is needed. `name` begins the names of the C functions.
    `variants` says which calls get code, besides the usual ones: "unaligned", "aliased" and "wide".
    """
    if isinstance(kernel, ExportedKernel):
        raise ExportError("this kernel was loaded from an export; copy its folder instead")
    if not isinstance(kernel, JITKernel):
        hint = "call its compile method" if hasattr(kernel, "compile") else "see pytile.compile"
        raise ExportError(f"pytile.export takes a compiled kernel, not {kernel!r}; {hint}")
    stem, path = c_source.prefix(name, kernel._program.name), folders.path_of(folder)
    folders.replaceable(path)  # before the long part
    gathered, cubins = gather(kernel, arch, variants)
    document = manifest.encode(gathered)
    sources = c_source.files(manifest.decode(document), stem, cubins)
    folders.write(path, document, cubins | sources)
    return path


@entry_point
def load_export(folder: str | os.PathLike[str]) -> JITKernel:
    """The kernel that `pytile.export` wrote into `folder`. It runs on the GPU, and needs no NVRTC."""
    return ExportedKernel(*folders.read(folders.path_of(folder)))
