"""What is known of libraries' code, by its qualified name.

Other Python code is analysed like the user's own. Other native code may read anything, so nothing can vouch for it.
"""

from __future__ import annotations

import re
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any


def _under(names: str) -> re.Pattern[str]:
    return re.compile(rf"_?(?:{'|'.join(names.split())})(?:\.|$)")


_OURS = _under("pytile tilelang")
# Its results depend on its arguments alone, or on the machine; or a trace only writes to it.
_PURE = _under(
    r"""
    abc argparse.Namespace array bisect builtins cmath collections contextlib copy dataclasses enum fractions functools
    hashlib heapq itertools json logging math ml_dtypes numbers numpy operator os._Environ py_warnings re reprlib
    statistics string struct textwrap types typing typing_extensions warnings
    torch.(?:Size|Tensor|device|dtype|finfo|iinfo|_VariableFunctionsClass)
    torch.cuda.(?:device_count|get_device_capability|get_device_name|get_device_properties|is_available)
    """
)
_EXCEPTIONS = re.compile(
    r"""builtins\.(?:__import__|breakpoint|eval|exec|globals|input|locals|open)$
      | numpy\.(?:.*\.)?(?:random|load|fromfile|fromregex|genfromtxt|memmap|open_memmap|get[a-z_]+$|datetime64)
      | torch\..*(?:rand|normal$|bernoulli|multinomial|poisson|from_file)""",
    re.VERBOSE,
)
_CONSTANT = _under(
    r"""
    builtins.(?:ellipsis|NotImplementedType|range|[a-z]+_descriptor) collections._tuplegetter decimal.Decimal logging
    ml_dtypes.[fi]info numpy.(?:[fi]info|ufunc|dtypes?|_ArrayFunctionDispatcher) re.Pattern struct.Struct
    types.(?:GenericAlias|UnionType) typing torch.(?:Size|device|dtype|finfo|iinfo|layout|memory_format)
    """
)
READ_SETTINGS = frozenset({"isEnabledFor", "getEffectiveLevel"})  # the methods of a logger that do not just write
_CONTAINERS = _under("torch.nn.modules.container")
_REFLECTIVE = _under("builtins.(?:dir|getattr|hasattr|vars) operator.(?:attrgetter|methodcaller)")


def name_of(thing: Any) -> str:
    """The qualified name of a module, a class or a function."""
    if isinstance(thing, ModuleType):
        return str(vars(thing).get("__name__"))
    if isinstance(thing, FunctionType):  # whose own names may be those of a function that it wraps
        return f"{thing.__globals__.get('__name__')}.{thing.__code__.co_name}"
    return f"{getattr(thing, '__module__', None)}.{thing.__qualname__}"


def is_ours(thing: object) -> bool:
    return bool(_OURS.match(name_of(thing)))


def is_pure(thing: object) -> bool:
    """Whether a module's functions, a class's methods or a function read nothing that changes but their arguments."""
    name = name_of(thing)
    return bool(_OURS.match(name) or (_PURE.match(name) and not _EXCEPTIONS.match(name)))


def is_constant(kind: type) -> bool:
    """Whether its instances hold nothing that could change a trace."""
    return bool(_CONSTANT.match(name_of(kind)))


def is_container(kind: type) -> bool:
    """Whether indexing one gives an object that it holds, by code that a guard may run."""
    return bool(_CONTAINERS.match(name_of(kind)))


def is_reflective(thing: object) -> bool:
    """Whether it can reach an attribute whose name no code spells."""
    return bool(_REFLECTIVE.match(name_of(thing)))


def is_native(kind: type) -> bool:
    """Whether the class itself, apart from its bases, is written in C."""
    return any(
        (isinstance(each, (MethodDescriptorType, WrapperDescriptorType)) and each.__objclass__ is kind)
        or (isinstance(each, BuiltinFunctionType) and each.__self__ is kind)
        for each in vars(kind).values()
    )
