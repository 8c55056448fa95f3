"""Follow a function's access paths through the live objects, and gather a fact about each thing that it could read.

A step of a path gives one fact. The object at its end *escapes*: all that it holds becomes a fact and escapes in
turn, and the paths of any function among that are followed. Only a class is taken in part: of its members, those
that some code names, and the special ones. None of the user's code is run.
"""

from __future__ import annotations

import array
import functools
import gc
import importlib.util
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from pytile.api.dependencies import libraries
from pytile.api.dependencies.guards import SCALARS, Comparison, Fact, Unwatchable, alike
from pytile.api.dependencies.paths import Path, Root, Step, uses
from pytile.frontend.macros import Macro
from pytile.runtime import statics
from pytile.support import objects
from pytile.support.objects import ABSENT, CONTAINERS, inherited
from pytile.support.tracebacks import is_installed, is_standard

# Past these, a test would take about as long as a trace.
_MOST_FACTS = 4096
_MOST_ITEMS = 1 << 15
_MOST_BYTES = 1 << 20

_NONE: Mapping[str, object] = MappingProxyType({})
_BUFFERS = (np.ndarray, bytearray, array.array)
# Native classes whose instances hold only references, which never change.
_HOLDERS: tuple[Any, ...] = (
    *(tuple, frozenset, slice, MappingProxyType, functools.partial, property, staticmethod, classmethod),
    *(operator.attrgetter, operator.itemgetter, operator.methodcaller, type({}.keys()), type({}.values())),
    type({}.items()),
)
_TRANSPARENT: tuple[Any, ...] = (*SCALARS, *CONTAINERS, *_BUFFERS, *_HOLDERS, SimpleNamespace, np.generic)
_NATIVE_GETTERS = (list.__getitem__, tuple.__getitem__, np.ndarray.__getitem__)
_ONLY_WRITE = (list.append, list.extend, deque.append, deque.extend, set.add)
_CALLED_BY_LIBRARIES = frozenset({"get", "items", "keys", "values", "_missing_"})


def facts(function: object, static_key: object, variables: Mapping[str, object]) -> list[Fact]:
    """All that a call of `function` could read; or raise `Unwatchable`."""
    walk = _Walk()
    walk.later(walk.escape, "a static argument", static_key)
    if isinstance(function, FunctionType):
        walk.enter(function, variables, is_traced=True)
    else:
        walk.later(walk.escape, "the function", function)
    return walk.finish()


class _Walk:
    def __init__(self) -> None:
        self._facts: dict[Hashable, Fact] = {}
        self._seen: dict[Hashable, object] = {}  # holds the objects, so that their ids are not reused
        self._pending: deque[Callable[[], None]] = deque()
        self._classes: list[type] = []
        self._functions: list[FunctionType] = []
        self._named = set(_CALLED_BY_LIBRARIES)
        self._reflects = False

    def later(self, visit: Callable[..., None], *arguments: object) -> None:
        self._pending.append(functools.partial(visit, *arguments))

    def finish(self) -> list[Fact]:
        while True:
            while self._pending:
                self._pending.popleft()()
            self._reflects |= not self._named.isdisjoint(("__dict__", "__getattribute__"))
            for method in self._named & libraries.READ_SETTINGS:
                raise Unwatchable(method)
            for kind in self._classes:  # code that was found later may name more of their members
                self._members(kind)
            for function in self._functions if self._reflects else ():
                self._hold(function.__name__, vars(function))
            if not self._pending:
                return list(self._facts.values())

    def _is_new(self, thing: object, *how: Hashable) -> bool:
        key = id(thing), *how
        if key in self._seen:
            return False
        self._seen[key] = thing
        return True

    def _read(self, name: str, comparison: Comparison, read: Callable[..., Any], *operands: object) -> Any:
        """Make a fact of `read(*operands)`, and give that value."""
        owner = getattr(read, "__self__", None)
        key = comparison, read.__name__, id(owner), *(each if type(each) is str else id(each) for each in operands)
        if key not in self._facts:
            if len(self._facts) >= _MOST_FACTS:
                raise Unwatchable(name)
            self._facts[key] = Fact(name, read, operands, read(*operands), comparison)
        return self._facts[key].value

    # ------------------------------------------------------------------ functions

    def enter(self, function: FunctionType, variables: Mapping[str, object] = _NONE, is_traced: bool = False) -> None:
        """Follow the paths of a function. The parameters that are not among `variables` get what has escaped."""
        if not self._is_new(function, is_traced, *map(id, variables.values())):
            return
        name, code, namespace = function.__name__, function.__code__, function.__globals__
        if libraries.is_pure(function):  # it may wrap the user's
            for held in vars(function).values():
                self.later(self.escape, name, held)
            for held in variables.values() if "__wrapped__" in vars(function) else ():
                self.later(self.escape, name, held)
            return
        self._read(name, "object", getattr, function, "__code__")
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                self.later(self.escape, name, self._read(name, "object", getattr, function, defaults))
        self._functions.append(function)
        if vars(function):
            self._hold(name, vars(function))
        paths, attributes = uses(function, is_traced)
        self._named |= attributes
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        values: dict[Root | None, object] = {}
        for kind, root in paths:
            if kind == "module":
                value = self._module(root, namespace)
            elif not root.isidentifier():  # the front end's, or pytest's
                continue
            elif kind == "global":
                builtins = function.__builtins__  # type: ignore[attr-defined]
                value = self._read(root, "object" if root in builtins else "variable", namespace.get, root, ABSENT)
                value = builtins.get(root, ABSENT) if value is ABSENT else value
            elif root in cells:
                value = self._read(root, "variable", objects.in_cell, cells[root])
            else:
                value = variables.get(root, ABSENT)
            values[Root(kind, root)] = value
        for start, ways in paths.items():
            for path in ways if start in values else ():
                self.later(self._follow, start.name, values[start], path, values.get(path.callee))

    def _module(self, name: str, namespace: dict[str, Any]) -> object:
        with suppress(ImportError):
            name = importlib.util.resolve_name(name, namespace.get("__package__"))
        return self._read(name, "object", sys.modules.get, name, ABSENT)

    def _call(self, name: str, method: object, subject: object, position: int = 0) -> None:
        """Follow a function, of which `subject` is an argument."""
        function: Any = vars(method)["__wrapped__"] if isinstance(method, Macro) else method
        takes_it = isinstance(function, FunctionType) and position < function.__code__.co_argcount
        if takes_it and not libraries.is_pure(function):
            around = method.surroundings if isinstance(method, Macro) else _NONE
            self.enter(function, {**around, function.__code__.co_varnames[position]: subject}, function is not method)
        else:
            self.escape(name, method)
            self.escape(name, subject)

    # ------------------------------------------------------------------ paths

    def _follow(self, name: str, value: Any, path: Path, callee: object) -> None:
        for at, step in enumerate(path.steps, 1):
            if (
                value is ABSENT
                or type(value) in SCALARS
                or (isinstance(value, ModuleType) and libraries.is_ours(value))
            ):
                return
            if path.writes and at == len(path.steps):
                if _runs_code_to_write(value, step):
                    self.escape(name, value)
                return
            take = self._attribute if step.kind == "attribute" else self._item
            value, name = take(name, value, step.key), f"{name}{step}"
        if isinstance(callee, (FunctionType, Macro)) and value is not ABSENT and type(value) not in SCALARS:
            self._call(name, callee, value, path.position)
        elif callee is len and type(value) in CONTAINERS:
            self._read(name, "value", len, value)
        else:
            self.escape(name, value)

    def _item(self, name: str, owner: Any, key: Any) -> Any:
        """The item, or ABSENT where the path need be followed no further."""
        getter, whole = inherited(type(owner), "__getitem__"), f"{name}[{key!r}]"
        if getter is dict.__getitem__:
            with suppress(TypeError):
                if key in owner or not hasattr(owner, "__missing__"):
                    return self._read(whole, "object", dict.get, owner, key, ABSENT)
        elif getter in _NATIVE_GETTERS or (isinstance(getter, FunctionType) and libraries.is_container(type(owner))):
            return self._replay(name, whole, operator.getitem, owner, key)
        self.escape(name, owner)
        return ABSENT

    def _attribute(self, name: str, owner: Any, attribute: str) -> Any:
        """The attribute, or ABSENT where the path need be followed no further."""
        kind, whole = type(owner), f"{name}.{attribute}"
        is_class, own = isinstance(owner, type), objects.namespace(owner)
        if is_class and libraries.is_pure(owner):
            return ABSENT
        member = inherited(owner if is_class else kind, attribute)
        if is_class and member is ABSENT:
            is_class, member = False, inherited(kind, attribute)
        is_own = own is not None and attribute in own and not hasattr(type(member), "__set__")
        hook = own.get("__getattr__") if own and isinstance(owner, ModuleType) else inherited(kind, "__getattr__")
        if _is_users(inherited(kind, "__getattribute__")) or (member is ABSENT and not is_own and _is_users(hook)):
            self.escape(name, owner)
            return ABSENT
        if own and is_own:
            return self._read(whole, "object", own.get, attribute, ABSENT)
        getter = (
            member.fget if type(member) is property else getattr(member, "func", None) if _is_lazy(member) else None
        )
        is_stored = type(member) in (MemberDescriptorType, GetSetDescriptorType) or _is_constant(member)
        is_bound = hasattr(type(member), "__get__") and (callable(member) or not is_stored)
        if not is_bound or (type(member) is property and not _is_users(getter)):
            return self._replay(name, whole, getattr, owner, attribute, ABSENT)
        if any(member is method for method in _ONLY_WRITE):
            return ABSENT
        if own is not None:
            self._read(whole, "object", own.get, attribute, ABSENT)
        for base in (owner if is_class else kind).__mro__:
            if not libraries.is_pure(base):
                self._read(whole, "object", vars(base).get, attribute, ABSENT)
            if attribute in vars(base):
                break
        if type(member) is classmethod:
            self._call(name, member.__func__, owner if is_class else kind)
        elif type(member) is staticmethod or (is_class and isinstance(member, (FunctionType, Macro))):
            return member
        else:
            self._call(name, getter or member, owner)
        return ABSENT

    def _replay(self, name: str, whole: str, read: Callable[..., Any], owner: object, *operands: object) -> Any:
        """Take a step that runs at most a library's code, which the guard can run too."""
        with suppress(Exception):
            first, second = read(owner, *operands), read(owner, *operands)
            if first is second:
                return self._read(whole, "object", read, owner, *operands)
            if alike(first, second):
                return self._read(whole, "value", read, owner, *operands)
            if _is_constant(first):  # such as a tensor's device
                self._read(whole, "value", _described, read, owner, *operands)
                return ABSENT
        self.escape(name, owner)
        return ABSENT

    # ------------------------------------------------------------------ whole objects

    def escape(self, name: str, value: Any) -> None:
        kind = type(value)
        if kind in SCALARS or kind is object or not self._is_new(value, "escaped"):
            return
        if kind is FunctionType:
            self.enter(value)
        elif kind is MethodType:
            self._call(name, value.__func__, value.__self__)
        elif kind is BuiltinFunctionType:
            self._builtin(name, value)
        elif isinstance(value, ModuleType):
            # torch is a table of dtypes to `getattr(torch, name)`.
            if not libraries.is_pure(value) and value is not sys.modules.get("torch"):
                self._whole_module(name, value)
        elif isinstance(value, type):
            self._class(name, value)
        elif kind is objects.CACHED:
            self._cache(name, value)
        elif kind is weakref.ref:
            self.later(self.escape, name, self._read(name, "object", weakref.ref.__call__, value))
        elif kind is statics.Identity:
            self.escape(name, value.value)
        elif libraries.is_ours(kind):
            self._ours(name, value)
        elif not _is_constant(value):
            self._instance(name, value)

    def _builtin(self, name: str, function: BuiltinFunctionType) -> None:
        subject = function.__self__
        if subject is not None and not isinstance(subject, ModuleType):
            self.escape(name, subject)
        elif not libraries.is_pure(function):
            raise Unwatchable(name)
        self._reflects |= libraries.is_reflective(function)

    def _whole_module(self, name: str, module: ModuleType) -> None:
        self._read(name, "value", len, vars(module))
        for attribute in list(vars(module)):
            if attribute == "__getattr__" or not attribute.startswith("__"):
                whole = f"{name}.{attribute}"
                self.later(self.escape, whole, self._read(whole, "object", vars(module).get, attribute, ABSENT))

    def _class(self, name: str, kind: type) -> None:
        self._reflects |= libraries.is_reflective(kind)
        if libraries.is_pure(kind):
            return
        if libraries.is_native(kind):
            raise Unwatchable(name)
        self._classes.append(kind)
        self._read(kind.__name__, "value", len, vars(kind))
        for other in (*kind.__bases__, type(kind)):
            self.later(self.escape, name, other)

    def _members(self, kind: type) -> None:
        for attribute, member in list(vars(kind).items()):
            is_dunder = attribute.startswith("__") and attribute.endswith("__")
            is_special = is_dunder and hasattr(type(member), "__get__") and not _is_constant(member)
            is_named = attribute in self._named or (self._reflects and not is_dunder and attribute != "_abc_impl")
            if (is_named or is_special) and not attribute.startswith("__annotate") and self._is_new(kind, attribute):
                name = f"{kind.__name__}.{attribute}"
                self._read(name, "object", vars(kind).get, attribute, ABSENT)
                self.later(self.escape, name, member)

    def _cache(self, name: str, function: Any) -> None:
        """A trace that leaves a `functools.cache` as it was has not run the function behind it."""
        if function.cache_parameters()["maxsize"] == 0:
            self.escape(name, function.__wrapped__)
        for item in self._read(name, "items", objects.cached, function):
            self.later(self.escape, name, item)

    def _ours(self, name: str, value: object) -> None:
        held = objects.attributes(value)
        if "__wrapped__" in held:  # a macro, a kernel or a fusion
            wrapped = self._read(name, "object", getattr, value, "__wrapped__")
            if isinstance(wrapped, FunctionType):
                self.enter(wrapped, value.surroundings if isinstance(value, Macro) else _NONE, is_traced=True)
            else:
                self.escape(name, wrapped)
        else:
            for function in (each for each in held.values() if isinstance(each, (FunctionType, Macro))):
                self.escape(name, function)

    def _instance(self, name: str, value: Any) -> None:
        kind = type(value)
        self.escape(name, kind)
        native = next(base for base in kind.__mro__ if base in _TRANSPARENT or libraries.is_native(base))
        if native is not object and not issubclass(native, _TRANSPARENT):
            raise Unwatchable(name)
        if isinstance(value, CONTAINERS):
            self._hold(name, value)
            if hasattr(native, "default_factory"):
                self.later(self.escape, name, self._read(name, "object", getattr, value, "default_factory"))
        elif isinstance(value, _BUFFERS):
            elements = np.asarray(value)
            if elements.nbytes > _MOST_BYTES or elements.dtype.hasobject:
                raise Unwatchable(name)
            self._read(name, "value", _elements, value)
        elif isinstance(value, _HOLDERS):
            for held in gc.get_referents(value):
                self.later(self.escape, name, held)
        if (own := objects.namespace(value)) is not None:
            self._hold(name, own)
        for slot in objects.slots(kind):
            self.later(self.escape, name, self._read(name, "object", objects.in_slot, slot, value))

    def _hold(self, name: str, container: Any) -> None:
        if len(container) > _MOST_ITEMS:
            raise Unwatchable(name)
        if self._is_new(container, "held"):
            for item in self._read(name, "items", objects.contents, container):
                if type(item) not in SCALARS:
                    self.later(self.escape, name, item)


def _is_users(function: object) -> bool:
    """Whether it is code that the guard must not run."""
    if isinstance(function, FunctionType):
        return not (is_installed(file := function.__code__.co_filename) or is_standard(file))
    return isinstance(function, Macro)


def _is_constant(value: object) -> bool:
    return libraries.is_constant(type(value))


def _is_lazy(member: object) -> bool:
    return type(member) is functools.cached_property


def _runs_code_to_write(owner: object, step: Step) -> bool:
    kind = type(owner)
    if step.kind == "item":
        return not isinstance(owner, (*CONTAINERS, *_BUFFERS)) or _is_users(inherited(kind, "__setitem__"))
    member = inherited(kind, step.key)
    return _is_users(inherited(kind, "__setattr__")) or (hasattr(type(member), "__set__") and not _is_constant(member))


def _described(read: Callable[..., Any], *operands: object) -> str:
    return repr(read(*operands))


def _elements(buffer: Any) -> tuple[object, ...]:
    elements = np.asarray(buffer)
    return elements.shape, elements.dtype.str, elements.tobytes()
