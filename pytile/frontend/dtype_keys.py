"""A dtype as the key of a dict or a set.

It equals its name and NumPy's and torch's type, but each of those hashes in its own way. So `in` and `.get` search by
equality, in kernels and in the helpers that `helpers` recompiles. Any other look-up during a trace shows itself by
asking for the hash, and gets that of the equal key which its function can reach.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

from pytile.core.dtypes import DType
from pytile.errors import CompileError, Loc
from pytile.frontend import snapshots
from pytile.frontend.source import HOOKS
from pytile.support.tracebacks import is_pytile, is_standard

_TRACES: list[None] = []  # one for each that is running, in any thread


def key_in(table: Any, key: object) -> Any:
    """The table's own spelling of a key that is or holds a dtype."""
    if isinstance(table, (Set, Mapping)) and any(type(each) is DType for each in _parts([key])) and key not in table:
        return next((each for each in table if key == each), key)
    return key


def _parts(keys: Iterable[object]) -> Iterator[object]:
    for key in keys:
        yield from _parts(key) if type(key) is tuple else (key,)


@contextmanager
def watching_hashes() -> Iterator[None]:
    """The span of a trace. At other times the hash stays native, for the compiler's own tables."""
    _TRACES.append(None)
    DType.__hash__ = _hash  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        _TRACES.pop()
        if not _TRACES:
            DType.__hash__ = str.__hash__  # type: ignore[method-assign, assignment]


def _hash(dtype: DType) -> int:
    frame, own = sys._getframe(1), str.__hash__(dtype)
    code = frame.f_code
    if is_pytile(code.co_filename) or is_standard(code.co_filename):
        return own
    step = dis.opname[code.co_code[frame.f_lasti]]
    is_subscript = step in ("BINARY_SUBSCR", "BINARY_OP")  # the second from Python 3.14 on
    # This may as well be a call that stores the key. In code that pytile has compiled, it is certainly no `.get`.
    is_call = "CALL" in step and "get" in code.co_names and not _is_replaced(code)
    if not (is_subscript or is_call or step == "CONTAINS_OP"):
        return own
    keys = [*_reachable_keys(frame), *(() if is_subscript else _literals(frame))]
    hashes = {own if isinstance(key, str) else hash(key) for key in _parts(keys) if dtype.__eq__(key) is True}
    if hashes <= {own} or (is_subscript and own in hashes):  # there a miss raises KeyError
        return own
    if len(hashes) == 1 and not is_call:
        return hashes.pop()
    raise CompileError(
        f"`{code.co_name}` may be looking up T.{dtype} among NumPy's or torch's dtypes, which hash differently; "
        "pass it `dtype.numpy`, `dtype.as_torch()` or `str(dtype)`, whichever its keys are",
        Loc(code.co_filename, frame.f_lineno),
    )


def _is_replaced(code: CodeType) -> bool:
    return HOOKS in code.co_freevars or any(isinstance(each, type) for each in code.co_consts)  # `Identity`


def _named(frame: FrameType) -> list[object]:
    return [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]


def _reachable_keys(frame: FrameType) -> Iterator[object]:
    for table in snapshots.tables(_named(frame), frame.f_code.co_filename):
        yield from table


def _literals(frame: FrameType) -> Iterator[object]:
    """What a table that is written in place could hold: `torch.float16`, say."""
    for thing in (*_named(frame), *frame.f_code.co_consts):
        if isinstance(thing, ModuleType):
            yield from map(vars(thing).get, frame.f_code.co_names)
        elif type(thing) is not DType:
            yield from thing if type(thing) is frozenset else (thing,)
