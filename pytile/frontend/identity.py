"""`is` and `dict.get`, which Python would answer for the symbol and not for what it stands for."""

from __future__ import annotations

import dis
import functools
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import Any

from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import CompileError
from pytile.frontend.buffers import View
from pytile.frontend.imported import PerCode, nested_code
from pytile.frontend.keys import key_of
from pytile.frontend.source import is_rewritten
from pytile.frontend.values import Scalar
from pytile.support.tracebacks import is_pytile

_TESTED: PerCode[set[str]] = PerCode()


def is_(left: Any, right: Any) -> Any:
    """`left is right`. Of all numbers, only True and False have an identity that their value decides."""
    if left is None or right is None:
        return left is right
    if type(left) is DType or type(right) is DType:  # `x.dtype is torch.float32`
        return bool(left == right)
    symbols = [each for each in (left, right) if isinstance(each, Scalar)]
    if not symbols or left is right:
        return left is right
    other = right if symbols[0] is left else left
    if not isinstance(other, (Scalar, int, float)):
        return False
    truths = [_is_truth(left), _is_truth(right)]
    if not any(truths):
        raise CompileError("`is` cannot compare numbers that are known only at run time; use == or !=")
    return all(truths) and left == right


def _is_truth(number: object) -> bool:
    return number.dtype is dtypes.bool_ if isinstance(number, Scalar) else isinstance(number, bool)


def is_not(left: Any, right: Any) -> Any:
    """`left is not right`."""
    same = is_(left, right)
    return not same if isinstance(same, bool) else ~same


def guarded(helper: FunctionType) -> Any:
    """A plain function; or, if it says `is True`, one that first refuses arguments that would get a wrong answer."""
    code = helper.__code__
    tested = _TESTED.get(code)
    if tested is None:
        tested = _TESTED.put(code, set() if is_rewritten(helper) or is_pytile(code.co_filename) else _tested(code))
    if not tested:
        return helper

    @functools.wraps(helper)
    def call(*args: object, **kwargs: object) -> Any:
        given = (*args, *kwargs.values())
        has_truth = any(isinstance(each, Scalar) and _is_truth(each) for each in given)
        if has_truth or ("COMPARE_OP" in tested and any(isinstance(each, (Scalar, View)) for each in given)):
            raise CompileError(
                f"`{code.co_name}` tests `is True` or `is False`, which Python would decide before the program runs; "
                "decorate it with @T.macro"
            )
        return helper(*args, **kwargs)

    return call


def _tested(code: CodeType) -> set[str]:
    """The instructions whose results it compares with True or False by `is`."""
    found = set()
    for each in nested_code(code):
        if any(type(constant) is bool for constant in each.co_consts):
            steps = list(dis.get_instructions(each))
            for operand, constant, test in zip(steps, steps[1:], steps[2:], strict=False):
                if test.opname == "IS_OP" and constant.opname == "LOAD_CONST" and type(constant.argval) is bool:
                    found.add(operand.opname)
    return found


def get(method: Any, key: object, *default: object) -> Any:
    """`table.get(key)`, given the method. A dtype equals NumPy's and torch's, though it cannot hash as they all do."""
    table = getattr(method, "__self__", None)
    if type(key) is DType and isinstance(table, Mapping) and key not in table:
        key = next((each for each in table if key == each), key)
    if isinstance(table, dict) and isinstance(key, Scalar):
        key_of(key.value().expr, is_size=False)
    return method(key, *default)
