"""Choose the variants of a kernel that an export holds, and compile them.

There is a variant for each set of unaligned tensors, which is too many. But code that assumes less can take the calls
of code that assumes more, so a few cover all: the usual one, each single departure from it, and all of them at once.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterable
from typing import Any

from pytile import ir
from pytile import target as targets
from pytile.aot import intervals
from pytile.aot.contents import VARIANTS, Code, Contents, Width
from pytile.api.compiled import JITKernel
from pytile.core.options import Variant
from pytile.errors import CompileError, ExportError
from pytile.irtools.proofs import Widened
from pytile.runtime import nvrtc
from pytile.runtime.binding import Signature
from pytile.target import Target


def gather(kernel: JITKernel, arch: object, variants: object) -> tuple[Contents, dict[str, bytes]]:
    """The contents, and the cubins by the names of their files."""
    if kernel._sized_tiles:
        name = kernel._sized_tiles[0].name
        raise CompileError(
            f"the shared tile `{name}` has a T.dynamic extent, for which each call may compile the kernel again; "
            "give it a constant one to export it",
            kernel._program.loc,
        )
    kinds = _listed(variants, "variants")
    if unknown := [kind for kind in kinds if kind not in VARIANTS]:
        raise ExportError(f"`variants` has {unknown[0]!r}; choose among {', '.join(map(repr, VARIANTS))}")
    chosen = [kernel._usual().target] if arch is None else [*dict.fromkeys(map(targets.named, _listed(arch, "arch")))]
    if not chosen:
        raise ExportError("`arch` is empty; name at least one architecture")
    compiler = _Compiler(kernel, chosen, kinds)
    widths = [compiler.width(kernel._always_wide)]
    if "wide" in kinds and not kernel._always_wide and _has_integers(kernel._program):
        try:
            widths.append(compiler.width(wide=True))
        except CompileError as error:
            compiler.decline("wide", error)
    used = {code.cubin for width in widths for code in width.codes}
    cubins = {name: cubin for name, cubin in compiler.cubins.items() if name in used}
    return Contents(kernel._returns, nvrtc.version()[0], widths, compiler.declined), cubins


def _listed(given: object, name: str) -> list[Any]:
    if not isinstance(given, Iterable):
        raise ExportError(f"`{name}` must be a string or a list of strings, not {given!r}")
    return [given] if isinstance(given, str) else list(given)


def _has_integers(program: ir.Program) -> bool:
    return bool(program.sizes) or any(isinstance(each, ir.Var) and each.dtype.is_integer for each in program.params)


class _Compiler:
    def __init__(self, kernel: JITKernel, chosen: list[Target], kinds: list[str]) -> None:
        self._kernel, self._targets, self._kinds = kernel, chosen, kinds
        self.cubins: dict[str, bytes] = {}
        self.declined: dict[str, str] = {}

    def width(self, wide: bool) -> Width:
        """The usual variant must compile. Another that does not is left out, as only a call of it would fail."""
        signature, codes = self._kernel._signature(wide), []
        usual, *others = self._variants(signature)
        for target in self._targets:
            codes.append(self._code(target, usual))
            for variant in others:
                try:
                    codes.append(self._code(target, variant))
                except CompileError as error:
                    self.decline("unaligned" if variant.unaligned else "aliased", error)
        program = signature.program
        assert isinstance(program, Widened)
        return Width(wide, program, program.proof and intervals.record(program.proof), codes)

    def decline(self, kind: str, error: CompileError) -> None:
        if kind not in self.declined:
            self.declined[kind] = error.message
            logging.getLogger("pytile").warning("pytile: the export may refuse %s calls: %s", kind, error)

    def _variants(self, signature: Signature) -> list[Variant]:
        wide, none = signature.wide, frozenset[int]()
        used = {at: each for at, each in enumerate(signature.program.tensors) if each in signature.touched}
        scratch = {at: each for at, each in used.items() if each not in (*signature.inputs, *signature.program.results)}
        if "unaligned" not in self._kinds:
            used = scratch  # whose rows are not the caller's to align
        given = frozenset(at for at, each in used.items() if each in signature.inputs)
        pitched = frozenset(at for at, each in used.items() if _varies(each.strides[:-1]))
        own = frozenset(at for at, each in used.items() if _varies(each.shape)) - given  # whose pointers are aligned
        aliased = "aliased" in self._kinds and bool(signature.hazards)
        found = [
            Variant(wide=wide),
            Variant(pitched.intersection(scratch), False, wide, odd_rows=pitched.intersection(scratch)),
            Variant(pitched, False, wide, odd_rows=pitched),
            Variant(none, aliased, wide),
            Variant(given | own, False, wide, odd_rows=own),
            Variant(given | own, aliased, wide, odd_rows=own),
        ]
        is_rare = wide and not self._kernel._always_wide
        return list(dict.fromkeys([found[0], found[-1]] if is_rare else found))

    def _code(self, target: Target, variant: Variant) -> Code:
        code = self._kernel._specialise(target, variant)
        cubin = code.binary().cubin  # which settles the program
        name = f"{target.arch}-{hashlib.sha256(cubin).hexdigest()[:12]}.cubin"
        self.cubins[name] = cubin
        return Code(target, variant, code.program, name)


def _varies(exprs: Iterable[ir.Expr]) -> bool:
    return any(ir.static(expr) is None for expr in exprs)
