"""`is` and `dict.get`, which Python would answer for the symbol and not for what it stands for."""

from __future__ import annotations

from typing import Any

from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import CompileError
from pytile.frontend.dtype_keys import key_in
from pytile.frontend.elementwise import WholeArray
from pytile.frontend.keys import key_of
from pytile.frontend.values import Scalar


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


def _is_truth(number: Any) -> bool:
    return number.dtype is dtypes.bool_ if isinstance(number, (Scalar, WholeArray)) else isinstance(number, bool)


class Identity:
    """An operand of `is` in a plain function, on which == and != mean `is` and `is not`; or of `in`."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    @classmethod
    def of(cls, thing: object) -> Identity:
        return cls(thing)

    @staticmethod
    def subject(thing: Any) -> object:
        """That of a `match` with `case True` or `case False`, which test by `is`."""
        if type(thing) is tuple and any(map(_is_truth, thing)):
            return tuple(map(Identity.subject, thing))
        return bool(thing) if _is_truth(thing) else thing

    @staticmethod
    def get(method: Any, key: object, /, *default: object) -> Any:
        return method(key_in(getattr(method, "__self__", None), key), *default)

    def __contains__(self, item: object) -> bool:
        return key_in(self.thing, item) in self.thing

    def __eq__(self, other: Any) -> Any:
        left, right = self.thing, other.thing
        if type(left) is DType or type(right) is DType:
            return is_(left, right)
        if left is right or not (_is_truth(left) and _is_truth(right)):
            return left is right
        if isinstance(left, WholeArray) or isinstance(right, WholeArray):
            raise CompileError("`is` would test the array, and not its elements; use == or !=")
        return left == right

    def __ne__(self, other: Any) -> Any:
        same = self == other
        return not same if isinstance(same, bool) else ~same


def get(method: Any, key: object, *default: object) -> Any:
    """`table.get(key)`, given the method."""
    table = getattr(method, "__self__", None)
    if isinstance(table, dict) and isinstance(key, Scalar):
        key_of(key.value().expr, is_size=False)
    return method(key_in(table, key), *default)
