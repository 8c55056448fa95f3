"""Run-time values as the keys of dicts and sets."""

from __future__ import annotations

import sys
from types import FrameType

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.builder import active
from pytile.support import objects
from pytile.support.tracebacks import is_pytile

_STAND_INS = ("pytile.frontend.identity", "pytile.frontend.dtype_keys")  # which look a key up for their caller


def key_of(expr: ir.Expr, is_size: bool) -> int:
    """The hash of a scalar. `is_size` says that it is made of T.dynamic sizes alone.

    A look-up by a run-time value would miss the entry of the number that it stands for. So that is refused, except
    where a size picks a kernel from a cache: outside any kernel or factory, or in a `functools.cache`.
    """
    if isinstance(expr, ir.Const):
        return hash(expr.value)
    if not is_size or not _may_be_cache_key(sys._getframe(2)):
        raise CompileError(
            "this value is known only at run time, but Python needs it now as a key of a dict or set; "
            "compare it with == in an `if`, or make it static, as T.const does a size"
        )
    return hash(expr)


def _may_be_cache_key(caller: FrameType) -> bool:
    while caller.f_back and caller.f_globals.get("__name__") in _STAND_INS:
        caller = caller.f_back
    code = caller.f_code
    if is_pytile(code.co_filename) or (active.builder is None and not {"prim_func", "macro"} & set(code.co_names)):
        return True
    named = [*map(caller.f_globals.get, code.co_names), *caller.f_locals.values()]
    return any(type(each) is objects.CACHED for each in named)
