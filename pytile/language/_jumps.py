"""Jumps that are calls. Unlike `return` and `break`, they reach out of the macro or the helper that makes them."""

from __future__ import annotations

from pytile.errors import CompileError
from pytile.frontend.builder import current
from pytile.frontend.loops import Jump, Loop, While


def thread_return() -> None:
    """End this thread's work in the kernel. Later barriers and lane masks leave it out."""
    builder = current("T.thread_return")
    kernel = builder.on_device("T.thread_return").block
    if builder.block.in_parallel:
        raise CompileError("T.thread_return cannot leave a T.Parallel loop; `continue` ends one iteration")
    for block in builder.block.outwards():
        if block is kernel:
            break
        if isinstance(block.loop, While):
            block.loop.returns = True
    builder.exit(kernel)
    builder.skip = None  # Python runs on, and what it traces is dropped


def loop_break() -> None:
    """Leave the innermost run-time loop, passing over any that Python unrolls."""
    jump("T.loop_break", "break")


def jump(what: str, kind: Jump) -> None:
    builder = current(what)
    loop = next((block.loop for block in builder.block.outwards() if block.loop), None)
    if not isinstance(loop, Loop):
        raise CompileError(f"{what} must be inside a run-time loop: a `while`, or a `for` over range or T.serial")
    loop.block.runtime = True
    loop.jump(kind)
    builder.skip = None
