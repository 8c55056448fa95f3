"""Ways to trace kernels that are given as text, and to look at the IR that comes out."""

import itertools
import linecache
import textwrap

import numpy as np
import pytest

import pytile
import pytile.language as T
from pytile.irtools import visit
from pytile.irtools.verify import verify

_cells = itertools.count()


def run_cell(source, **namespace):
    """Execute text as a notebook does, and return the names that it leaves."""
    name = f"<cell {next(_cells)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace = {"T": T, "np": np, "pytile": pytile, **namespace}
    exec(compile(source, name, "exec", dont_inherit=True), namespace)
    return namespace


def indented(text, levels):
    return textwrap.indent(textwrap.dedent(text).strip("\n"), "    " * levels)


def host(body, **namespace):
    """The prim_func `main(x, m, y, n)` with this body: two int32 vectors of 8 around a 4 x 8 matrix, and a scalar."""
    signature = "x: T.Tensor((8,), 'int32'), m: T.Tensor((4, 8), 'float32'), y: T.Tensor((8,), 'int32'), n: T.int32"
    return run_cell(f"@T.prim_func\ndef main({signature}):\n{indented(body, 1)}\n", **namespace)["main"]


def device(body, threads=8, **namespace):
    """As `host`, with the body in one block of threads, each of which has its index in `t`."""
    return host(
        f"with T.Kernel(1, threads={threads}):\n    t = T.get_thread_binding()\n{indented(body, 1)}", **namespace
    )


def find(function, kind):
    """The statements of one kind in a prim_func, which must be well formed."""
    program = function.program
    verify(program.body, program.params + program.sizes, "tracing")
    return [stmt for stmt in visit.walk(program.body) if isinstance(stmt, kind)]


def assert_refused(make, body, words):
    """`make(body)` raises an error that has these words, at the line marked `#!`, or else at the last."""
    with pytest.raises(pytile.CompileError) as caught:
        make(body)
    lines = [line.strip() for line in body.strip().splitlines()]
    assert words in caught.value.message
    assert caught.value.loc.text.strip() == next((line for line in lines if line.endswith("#!")), lines[-1])
