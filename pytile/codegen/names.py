"""C identifiers for variables and buffers: close to the user's names, and never trusted to be legal."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pytile.core.operators import OPERATORS
from pytile.ir import Buffer, TensorMap, Var

Named = Var | Buffer | TensorMap

_WORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
    concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype default delete
    do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while
    xor xor_eq assert errno linux unix i386 offsetof va_arg va_copy va_end va_start pt fabs fabsf
"""
_RESERVED = {*_WORDS.split(), *(name + suffix for name in OPERATORS for suffix in ("", "f"))}
_MAY_BE_MACRO = re.compile(r"cuda|[A-Z][A-Z0-9]*_[A-Z0-9_]+$|[A-Z]{3,}$|\d")


class Names:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._names: dict[Named, str] = {}
        self._taken = {*_RESERVED, *reserved}
        self._scopes: list[list[str]] = [[]]
        self._last_number: dict[str, int] = {}

    def declare(self, item: Named) -> str:
        wish = f"{item.tensor.name}_map" if isinstance(item, TensorMap) else item.name
        stem = "_".join(re.findall("[A-Za-z0-9]+", wish)) or "value"
        name = stem = f"v{stem}" if _MAY_BE_MACRO.match(stem) else stem
        while name in self._taken:
            self._last_number[stem] = self._last_number.get(stem, 0) + 1
            name = f"{stem}_{self._last_number[stem]}" if not stem.isupper() else f"{stem}_v{self._last_number[stem]}"
        self._taken.add(name)
        self._scopes[-1].append(name)
        self._names[item] = name
        return name

    def __getitem__(self, item: Named) -> str:
        return self._names[item]

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._scopes.append([])
        numbers = self._last_number
        self._last_number = {}
        yield
        self._last_number = numbers
        self._taken.difference_update(self._scopes.pop())
