"""One generated program: make its arguments, run it on two back ends, and compare every byte's value.

A case is a Python module. It defines the prim_func `main`, its `ARGUMENTS`, an `ARCH` and the pass_configs `OPTIONS`.
"""

import linecache
import os
import re
import zlib
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np

import pytile
from pytile.core import dtypes

from . import plain

FILE = "<fuzz>"
_MARGIN = 64  # elements on each side of an array, which nothing may change
_OPEN_ZEROS = re.compile(r"T\.(max|min|gemm|reduce|cum|atomic|warp_reduce)")  # these may give either sign of zero
# What shows each path: the id of a remark and a pattern in its text, or "cuda" and a pattern in the generated code.
FAST_PATHS = {
    "mma.sync": ("mma", ""),
    "multiply-add GEMM": ("multiply-add", ""),
    "cp.async": ("cp-async", ""),
    "cp.async pipeline": ("pipeline", "cp.async"),
    "declined pipeline": ("copy-synchronous", ""),
    "swizzled shared memory": ("shared-layout", "swizzle"),
    "fragment through shared memory": ("fragment-staged", ""),
    "fragment by shuffles": ("fragment-shuffled", ""),
    "reduction by shuffle": ("reduce", r"\b(?!1 )\d+ lanes"),
    "reduction across warps": ("reduce", r"\b(?!1 )\d+ warps"),
    "reduce-scatter": ("reduce", "reduce-scatter"),
    "warp barrier": ("cuda", r"pt::sync_warp\(\)"),
    "vector access": ("cuda", r"\bpt::(load|store|copy)\w*<"),
    "ldmatrix": ("cuda", "pt::ldmatrix"),
}
HOPPER_PATHS = {"wgmma": ("wgmma", ""), "TMA": ("tma", ""), "producer warp": ("producer", "")}
RARE_PATHS = {id: (id, "") for id in ("gemm-swapped", "operand-held", "codes-unpacked", "loaded-ahead")}
RARE_PATHS["register pipeline"] = "pipeline", "through registers"
_LIMITS = re.compile(
    "needs a temporary tile|bytes of shared memory|its memory is also updated as|can pass 64 bits|need sm_90"
    "|needs sm_80, and this is sm_75"
)
_CALL_OF_C = re.compile(r"T\.(call_extern|asm|make_tensor).*  # means ")  # the interpreter runs the comment instead


class Mismatch(AssertionError):
    """Two ways of running a program disagree."""


class Case(NamedTuple):
    source: str
    features: frozenset = frozenset()


@contextmanager
def loaded(source):
    """The names that a module defines. Its text is where `inspect` looks, for as long as they are in use."""
    linecache.cache[FILE] = len(source), None, source.splitlines(keepends=True), FILE
    try:
        names = {"__name__": "fuzz_case"}
        exec(compile(source, FILE, "exec"), names)
        yield names
    finally:
        linecache.cache.pop(FILE, None)


def environment(backend, arch="sm_80"):
    return mock.patch.dict(os.environ, PYTILE_BACKEND=backend, PYTILE_ARCH=arch)


def _random(name, count, dtype, limit):
    """Whole numbers up to `limit`; without one, any bits, with small numbers and special ones among them."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if not dtype.is_float:
        low, high = max(-limit, dtype.min), min(limit, dtype.max)
        return rng.integers(low, high, count, dtype.numpy, endpoint=True)
    if limit is not None:
        return rng.integers(-limit, limit, count, endpoint=True).astype(np.float32).astype(dtype.numpy)
    with np.errstate(all="ignore"):
        special = rng.choice([np.nan, np.inf, -np.inf, -0.0, 0.5, 2.5, 65520.0, 2.0**31], count).astype(dtype.numpy)
        bits = rng.integers(0, 256, count * dtype.bytes, np.uint8).view(dtype.numpy)
        bits = np.where(bits != bits, special, bits)  # fmin and fmax may treat a signalling NaN in either way
        ordinary = (rng.normal(size=count) * 20).astype(dtype.numpy)
    kind = rng.integers(0, 16, count)
    return np.where(kind == 0, special, np.where(kind < 4, bits, ordinary))


def make_arguments(specs):
    """The arguments by name, and the larger arrays of which they are views."""
    arguments, parents = dict(specs), {}
    for name, spec in specs.items():
        if isinstance(spec, dict):
            shape, dtype = spec["shape"], dtypes.lookup(spec["dtype"])
            strides = spec.get("strides") or [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
            reaches = [(n - 1) * stride for n, stride in zip(shape, strides)]
            if "inside" not in spec:
                values = _random(name, sum(map(abs, reaches)) + 2 * _MARGIN, dtype, spec["limit"])
                raw = np.empty(values.nbytes + 256, np.uint8)
                parents[name] = raw[-raw.ctypes.data % 256 :][: values.nbytes].view(dtype.numpy)
                parents[name][:] = values
            first = _MARGIN + spec.get("offset", 0) - sum(reach for reach in reaches if reach < 0)
            parent = parents[spec.get("inside", name)].view(f"u{dtype.bytes}")[first:]
            steps = [stride * dtype.bytes for stride in strides]
            arguments[name] = np.lib.stride_tricks.as_strided(parent, shape, steps).view(dtype.numpy)
    return arguments, parents


def _compare(expected, actual, who, signed_zeros):
    for name, want in expected.items():
        got = actual[name]
        with np.errstate(all="ignore"):
            bits = f"u{want.itemsize}"
            differs = want.view(bits) != got.view(bits) if signed_zeros else want != got
            wrong = np.flatnonzero(differs & ((want == want) | (got == got)))
        if wrong.size:
            at = wrong[:6]
            raise Mismatch(
                f"{who} differs from the interpreter\n{wrong.size} elements of {name} differ: at offsets "
                f"{at - _MARGIN} it has {got[at]}, not {want[at]}"
            )


def without_c(source):
    return _CALL_OF_C.sub("", source)


def check(source, backend):
    """Compare the interpreter with a back end or with "python"; "nvrtc" only compiles. Returns the fast paths taken."""
    with loaded(meaning := without_c(source)) as names:
        reference = names["main"]
    with loaded(source) as names:

        def results(run):
            arguments, parents = make_arguments(names["ARGUMENTS"])
            run(**arguments)
            return parents

        with environment("interpret", names["ARCH"]):
            kernel = pytile.compile(names["main"], pass_configs=names["OPTIONS"])
            if backend == "nvrtc":
                assert ".entry" in kernel.get_ptx()
                return set()
            expected = results(kernel if meaning == source else pytile.compile(reference))
        with environment(backend, names["ARCH"]):
            actual = results(partial(plain.run, meaning) if backend == "python" else kernel)
            _compare(expected, actual, backend, signed_zeros=not _OPEN_ZEROS.search(source))
            return set() if backend == "python" else paths_taken(kernel)


def paths_taken(kernel):
    signs = [*((remark.id, remark.text) for remark in kernel.remarks), ("cuda", kernel.get_kernel_source())]
    return {
        path
        for path, (wanted, pattern) in (FAST_PATHS | HOPPER_PATHS | RARE_PATHS).items()
        if any(id == wanted and re.search(pattern, text) for id, text in signs)
    }


def is_limit(error):
    """Whether this is how a valid program is refused for being past a limit."""
    return isinstance(error, (pytile.CompileError, pytile.ArgumentError)) and bool(_LIMITS.search(error.message))


def runs_as_python(case):
    return not case.features & {"per-thread code", "wrapping arithmetic", "scratch and views", "64-bit indices"}
