"""One call of a rewritten function: its block, and where its `return` statements lead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pytile.errors import CompileError
from pytile.frontend.bindings import merge
from pytile.frontend.builder import Mark, current
from pytile.frontend.limits import MAX_CALL_DEPTH
from pytile.frontend.loops import Loop, While


class Call:
    def __init__(self, name: str) -> None:
        self.builder = builder = current(f"the macro `{name}`")
        builder.step()
        builder.call_depth += 1
        if builder.call_depth > MAX_CALL_DEPTH:
            raise CompileError(
                f"macro calls nest past the limit of {MAX_CALL_DEPTH}; "
                f"`{name}` is inlined, so only a condition that is known while tracing can end its recursion"
            )
        self._name = name
        self._before = builder.mark()
        self._block = builder.open("call", runtime=False)
        self._early: list[tuple[Mark, Any]] = []
        self._result: Any = None

    def leave(self, result: object, loops: Sequence[Loop]) -> None:
        """`return result`, from inside `loops`."""
        builder = self.builder
        is_conditional = in_kernel = False
        for block in builder.block.outwards():
            if block is self._block:
                break
            if block.kind == "parallel":
                raise CompileError("`return` cannot leave a T.Parallel loop; `continue` ends one iteration")
            if block.kind == "role":
                raise CompileError("`return` cannot leave a T.ws; put the warp role in a macro, and return from it")
            if block.kind == "kernel" and is_conditional:
                if result is not None:
                    raise CompileError("an early `return` in T.Kernel ends a thread's work, and cannot give a value")
                break
            in_kernel |= block.kind == "kernel"
            is_conditional |= block.runtime
        if not is_conditional:
            self._result, builder.skip = result, "return"
            return
        if in_kernel:
            raise CompileError("this `return` would end the host's code from inside T.Kernel; move it after the block")
        if block is self._block:
            self._early.append((builder.mark(), result))
        for loop in loops:
            if isinstance(loop, While) and loop.block.number > block.number:
                loop.returns = True
        builder.exit(block)

    def finish(self) -> Any:
        """The call's result."""
        builder = self.builder
        results = self._early if builder.skip == "gone" else [*self._early, (builder.mark(), self._result)]
        builder.close_inline()
        builder.call_depth -= 1
        builder.skip, builder.loc = None, self._before.loc
        if not self._early:
            return self._result
        builder.epoch += 1
        return merge(self._name, results, self._before, builder.mark())
