"""What a function reads besides its arguments, so that a kernel is traced again when any of that changes.

A walk from the function follows the globals and closure variables that its code names, into helpers,
macros and containers, and into those attributes of modules, classes and objects whose names any of that
code mentions. What it finds becomes one chain of identity tests, which is quick enough for every call:

    get("BLOCK", absent) is k1 and get("gelu", absent) is k2 and k2.__code__ is k3 and ...
"""

from __future__ import annotations

import ast
import dis
import functools
import operator
import sys
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pytile.errors import CompileError
from pytile.frontend.macros import Macro
from pytile.frontend.source import PerCode, capture, nested_code
from pytile.runtime import statics
from pytile.runtime.pysource import PySource
from pytile.tracebacks import callers_level, is_installed, is_pytile, is_standard

MANY_COMPILATIONS = 64  # of one function, at which it warns

R = TypeVar("R")
_ABSENT = object()
_LARGEST = 4096  # elements of an array that is compared at every call
_SCALARS: tuple[Any, ...] = (*statics.PLAIN, float, complex, np.generic)
_CONTAINERS = (list, dict, set, deque)


class Dependencies:
    """The state that one trace has read. `changed()` names a part of it that is different now, or gives ""."""

    def __init__(self, facts: Iterable[_Fact]) -> None:
        self._watch(list(facts))

    def changed(self) -> str:
        if self.untouched():
            return ""
        for fact in self._facts:
            if not fact.holds():
                return fact.name
        self._watch([fact._replace(value=fact.read()) if fact.read() is not _ABSENT else fact for fact in self._facts])
        return ""

    def _watch(self, facts: list[_Fact]) -> None:
        self._facts, source = facts, PySource()
        source.line(f"return {' and '.join(fact.test(source) for fact in facts) or True}")
        self.untouched: Callable[[], bool] = source.define("untouched")


def record(trace: Callable[[], R], function: object, static_key: Hashable) -> tuple[R, Dependencies]:
    """Run `trace`, which calls `function`. `static_key` holds its static arguments, as `statics.freeze` gives them."""
    before = _Walk(function, static_key).facts
    result = trace()
    # What the trace itself changes is a log or a memo. Watching it would make each trace outdate the others.
    scratch = {key for key, fact in before.items() if not fact.holds()}
    return result, Dependencies(_Walk(function, static_key, scratch).facts.values())


def global_names(function: FunctionType) -> tuple[str, ...]:
    """The globals that a function's code or the annotations inside it may read."""
    return _names(function).globals


def state(function: object, others: object) -> list[tuple[str, object]]:
    """The code and the values that `function` and `others` read, each with a name."""
    found = [(fact.name, fact.value) for fact in _Walk(function, others).facts.values() if fact.value is not _ABSENT]
    return [(name, vars(value)["__wrapped__"] if isinstance(value, Macro) else value) for name, value in found]


class Tally:
    """Counts a function's compilations, and warns of very many. `advice` is for those that its arguments cause."""

    def __init__(self, name: str, advice: str) -> None:
        self._name, self._advice, self._count = name, advice, 0

    def add(self, change: str) -> None:
        """`change` names what it reads, if a change to that caused this one."""
        self._count += 1
        if self._count == MANY_COMPILATIONS:
            reads = f"It reads `{change}`, and each change to that compiles it again: pass it as a run-time argument"
            message = f"{self._name} has been compiled {MANY_COMPILATIONS} times. {reads if change else self._advice}"
            warnings.warn(message, RuntimeWarning, stacklevel=callers_level())


class _Fact(NamedTuple):
    """`read()` gave `value`: an object, or a snapshot of the contents of one."""

    name: str
    read: Callable[[], Any]
    value: Any
    is_snapshot: bool = False

    def holds(self) -> bool:
        """Rebinding a name to an equal number changes nothing, and nor does deleting it."""
        now = self.read()
        return now is _ABSENT or _same(now, self.value)

    def test(self, source: PySource) -> str:
        """An expression that is true only if the fact holds, and usually is if it does."""
        constant, now = source.constant, self.read()
        if not self.is_snapshot:
            return f"{constant(self.read)}() is {constant(now)}"
        if isinstance(now, bytes):
            return f"{constant(self.read)}() == {constant(now)}"
        return f"{constant(_identical)}({constant(self.read)}(), {constant(now)})"


def _identical(a: tuple[object, ...], b: tuple[object, ...]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, _SCALARS) and statics.freeze(a, "") == statics.freeze(b, "")


def _contents(container: Any) -> tuple[object, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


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
    for node in _annotation_nodes(function):
        if isinstance(node, ast.Name) and node.id not in local:
            names.append(node.id)
        elif isinstance(node, ast.Attribute):
            attributes.append((getattr(node.value, "id", ""), node.attr))
    found = _Names(tuple(dict.fromkeys(names)), tuple(dict.fromkeys(attributes)), tuple(imports))
    return _NAMES.put(function.__code__, found)


def _annotation_nodes(function: FunctionType) -> list[ast.AST]:
    """The annotations inside a function, which a trace evaluates though Python may compile nothing for them."""
    try:
        body = capture(function).tree.body
    except CompileError:
        return []
    annotations = [getattr(node, "annotation", None) for stmt in body for node in ast.walk(stmt)]
    return [node for annotation in annotations if annotation for node in ast.walk(annotation)]


class _Walk:
    """Finds `facts`, each under the identity of its holder and its name there. It runs none of the user's code."""

    def __init__(self, function: object, static_key: Hashable, skipped: Iterable[Hashable] = ()) -> None:
        self.facts: dict[Hashable, _Fact] = {}
        self._skipped, self._seen = set(skipped), dict[int, object]()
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

    def _add(self, key: Hashable, name: str, read: Callable[[], Any], is_snapshot: bool = False) -> None:
        if key not in self.facts and key not in self._skipped:
            self.facts[key] = fact = _Fact(name, read, read(), is_snapshot)
            self._pending.append((name, fact.value))

    def _add_item(self, holder: object, namespace: Mapping[str, object], key: str, name: str) -> None:
        self._add((id(holder), key), name, functools.partial(namespace.get, key, _ABSENT))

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
                self._add(id(value), name, value.tobytes, is_snapshot=True)
        elif isinstance(value, (tuple, frozenset, *_CONTAINERS)):
            if isinstance(value, (tuple, frozenset)):
                self._pending += [(name, item) for item in value]
            else:
                self._add(id(value), name, functools.partial(_contents, value), is_snapshot=True)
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
            self._add((id(value), "__wrapped__"), name, functools.partial(getattr, value, "__wrapped__"))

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
        self._add((id(function), CodeType), name, functools.partial(getattr, function, "__code__"))
        self._pending += [(name, function.__defaults__), (name, tuple((function.__kwdefaults__ or {}).values()))]
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add(id(cell), variable, functools.partial(_cell_contents, cell))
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
        namespace: Mapping[str, object] = {}
        with suppress(AttributeError):
            namespace = vars(holder) if isinstance(holder, type) else object.__getattribute__(holder, "__dict__")
        for attribute in self._attributes:
            inherited = next((vars(c)[attribute] for c in type(holder).__mro__ if attribute in vars(c)), _ABSENT)
            if isinstance(inherited, MemberDescriptorType):
                read = functools.partial(getattr, holder, attribute, _ABSENT)
                self._add((id(holder), attribute), f"{name}.{attribute}", read)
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
