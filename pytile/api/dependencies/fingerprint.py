"""The state that goes into the key of a stored tuning result.

Format 1 of those results fixes what this walk finds, and under which names, so it must not follow `walk`. It takes
the globals and closure variables that a function's code names, into helpers, macros and containers, and into those
attributes of modules, classes and objects whose names any of that code mentions.
"""

from __future__ import annotations

import ast
import dis
import functools
import sys
from collections.abc import Hashable, Mapping
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from pytile.frontend.imported import PerCode, nested_code
from pytile.frontend.macros import Macro
from pytile.frontend.source import inner_annotations
from pytile.runtime import statics
from pytile.support import objects
from pytile.support.objects import ABSENT, CONTAINERS, in_cell
from pytile.support.tracebacks import is_installed, is_pytile, is_standard

_LARGEST = 4096  # elements of an array that counts
_SCALARS: tuple[Any, ...] = (*statics.PLAIN, float, complex, np.generic)


def state(function: object, others: object) -> list[tuple[str, object]]:
    """The code and the values that `function` and `others` read, each with a name."""
    found = [(name, value) for name, value in _Walk(function, others).facts.values() if value is not ABSENT]
    return [(name, vars(value)["__wrapped__"] if isinstance(value, Macro) else value) for name, value in found]


class _Names(NamedTuple):
    """What a function's code mentions. An attribute's name comes with the global that it is taken from, or ""."""

    globals: tuple[str, ...]
    attributes: tuple[tuple[str, str], ...]
    imports: tuple[str, ...]


_NAMES: PerCode[_Names] = PerCode()


def _names(function: FunctionType) -> _Names:
    if known := _NAMES.get(function.__code__):
        return known
    names, attributes, imports = [], [], []
    codes = list(nested_code(function.__code__))
    for code in codes:
        owner = ""
        for instruction in dis.get_instructions(code):
            kind, value = instruction.opname, instruction.argval
            if kind in ("LOAD_GLOBAL", "LOAD_NAME"):
                names.append(value)
            elif kind in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                attributes.append((owner if not instruction.is_jump_target else "", value))
            elif kind == "IMPORT_NAME":
                package = function.__globals__.get("__package__")
                imports += [value, value.partition(".")[0], f"{package}.{value}".rstrip(".")]
            elif kind == "LOAD_CONST":  # as for getattr
                texts = value if isinstance(value, tuple) else (value,)
                attributes += [("", text) for text in texts if isinstance(text, str) and text.isidentifier()]
            owner = value if kind == "LOAD_GLOBAL" else ""
    local = {name for code in codes for name in code.co_varnames + code.co_cellvars + code.co_freevars}
    for node in (node for annotation in inner_annotations(function) for node in ast.walk(annotation)):
        if isinstance(node, ast.Name) and node.id not in local:
            names.append(node.id)
        elif isinstance(node, ast.Attribute):
            attributes.append((getattr(node.value, "id", ""), node.attr))
    found = _Names(tuple(dict.fromkeys(names)), tuple(dict.fromkeys(attributes)), tuple(imports))
    return _NAMES.put(function.__code__, found)


class _Walk:
    """Finds `facts`, each under the identity of its holder and its name there. It runs none of the user's code."""

    def __init__(self, function: object, static_key: object) -> None:
        self.facts: dict[Hashable, tuple[str, object]] = {}
        self._seen: dict[int, object] = {}
        self._package = _package_of(function)
        self._attributes = dict.fromkeys(["__call__", "__getitem__", "__getattr__", "__wrapped__"])
        self._holders: dict[int, tuple[str, object]] = {}
        self._pending: list[tuple[str, object]] = [("a static argument", static_key), ("the function", function)]
        while self._pending:
            while self._pending:
                name, value = self._pending.pop()
                if not isinstance(value, _SCALARS) and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._enter(name, value)
            for name, holder in self._holders.values():  # code found later may mention more of their attributes
                self._read_attributes(name, holder)

    def _add(self, key: Hashable, name: str, value: object) -> None:
        if key not in self.facts:
            self.facts[key] = name, value
            self._pending.append((name, value))

    def _add_item(self, holder: object, namespace: Mapping[str, object], key: str, name: str) -> None:
        self._add((id(holder), key), name, namespace.get(key, ABSENT))

    def _enter(self, name: str, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._enter_function(value)
        elif isinstance(value, MethodType):
            self._pending += [(name, value.__func__), (name, value.__self__)]
        elif isinstance(value, functools.partial):
            self._pending += [(name, value.func), (name, value.args), (name, value.keywords)]
        elif isinstance(value, (staticmethod, classmethod)):
            self._pending.append((name, value.__func__))
        elif isinstance(value, (property, functools.cached_property)):
            self._pending.append((name, value.fget if isinstance(value, property) else value.func))
        elif isinstance(value, np.ndarray):
            if value.size <= _LARGEST:
                self._add(id(value), name, value.tobytes())
        elif isinstance(value, (tuple, frozenset, *CONTAINERS)):
            if isinstance(value, (tuple, frozenset)):
                self._pending += [(name, item) for item in value]
            else:
                self._add(id(value), name, (*value, *value.values()) if isinstance(value, dict) else tuple(value))
            self._enter_class(type(value))
        elif isinstance(value, ModuleType):
            if self._is_users_module(value):
                self._holders[id(value)] = name, value
        elif isinstance(value, type):
            for base in self._enter_class(value):
                self._pending += [(name, vars(base).get(method)) for method in ("__init__", "__post_init__")]
        elif _package_of(type(value)) != "pytile":
            self._holders[id(value)] = name, value
            self._enter_class(type(value))
        elif hasattr(value, "__dict__") and "__wrapped__" in vars(value):  # a macro, a kernel or a fusion
            self._add((id(value), "__wrapped__"), name, value.__wrapped__)

    def _enter_class(self, kind: type) -> list[type]:
        bases = [base for base in kind.__mro__ if self._is_users_module(sys.modules.get(base.__module__))]
        self._holders.update((id(base), (base.__name__, base)) for base in bases)
        return bases

    def _enter_function(self, function: FunctionType) -> None:
        wrapped, code = function.__dict__.get("__wrapped__"), function.__code__
        self._pending.append((function.__name__, wrapped))
        if is_pytile(code.co_filename) or is_standard(code.co_filename):
            return
        if is_installed(code.co_filename) and _package_of(function) != self._package:
            return
        name, namespace = function.__name__, function.__globals__
        self._add((id(function), CodeType), name, code)
        self._pending += [(name, function.__defaults__), (name, tuple((function.__kwdefaults__ or {}).values()))]
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add(id(cell), variable, in_cell(cell))
        mentioned = _names(function)
        for variable in mentioned.globals:
            self._add_item(namespace, namespace, variable, variable)
        for owner, attribute in mentioned.attributes:
            module = namespace.get(owner)
            if not isinstance(module, ModuleType) or self._is_users_module(module):
                self._attributes[attribute] = None
            elif _package_of(module) != "pytile" and attribute in vars(module):
                self._add_item(module, vars(module), attribute, f"{owner}.{attribute}")
        self._pending += [(module, sys.modules.get(module)) for module in mentioned.imports]

    def _read_attributes(self, name: str, holder: object) -> None:
        namespace = vars(holder) if isinstance(holder, type) else objects.namespace(holder) or {}
        for attribute in self._attributes:
            inherited = objects.inherited(type(holder), attribute)
            if isinstance(inherited, MemberDescriptorType):
                self._add((id(holder), attribute), f"{name}.{attribute}", getattr(holder, attribute, ABSENT))
            elif attribute in namespace or isinstance(inherited, (*_SCALARS, tuple)):  # it may come to hide its class's
                self._add_item(holder, namespace, attribute, f"{name}.{attribute}")

    def _is_users_module(self, module: ModuleType | None) -> bool:
        if module is None:  # the class of a script that runpy ran
            return True
        package = _package_of(module)
        file = str(vars(module).get("__file__"))
        if package == "pytile" or package in sys.builtin_module_names or is_standard(file):
            return False
        return package == self._package or not is_installed(file)


def _package_of(thing: object) -> str:
    name = vars(thing).get("__name__") if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    return str(name).partition(".")[0]
