"""The present state of all that Python code could change through one object, to be compared or put back later."""

from __future__ import annotations

import array
import ctypes
import functools
import gc
import io
import random
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from pytile.frontend.imported import nested_code
from pytile.frontend.source import is_rewritten
from pytile.support import objects
from pytile.support.objects import ABSENT, CONTAINERS
from pytile.support.tracebacks import installed_package, is_installed, is_pytile, is_standard

_NUMBERS = (int, float, complex, str, bytes)
_RANDOM = {"random": "random", "numpy": "numpy.random", "numpy.random": "numpy.random"}
_DRAWS = re.compile("rand|normal|bernoulli|multinomial|poisson")
_CELL_CONTENTS = vars(CellType)["cell_contents"]
# Their objects are the trace's own, or are written for the user's eyes alone.
_IGNORED = frozenset({"pytile", "logging", "tqdm", "typing", "_pytest"})


class Part(NamedTuple):
    """Something that can change. `write` is None where it cannot be put back."""

    what: str
    before: tuple[Any, ...]
    read: Callable[[], tuple[Any, ...]]
    write: Callable[[tuple[Any, ...]], None] | None

    def has_changed(self) -> bool:
        now, before = self.read(), self.before
        return not objects.identical(now, before) and (len(now) != len(before) or not all(map(_same, now, before)))


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _NUMBERS and a == b)


@objects.per_class
def is_inert(kind: type) -> bool:
    """Whether nothing that matters can change through its instances."""
    is_plain = kind in (*_NUMBERS, bool, range, type(None), object, CodeType)
    return is_plain or issubclass(kind, (np.generic, np.dtype, io.IOBase)) or objects.package_of(kind) in _IGNORED


def _are_inert(things: Iterable[object]) -> bool:
    return all(map(is_inert, set(map(type, things))))


def take(root: object, home: str) -> list[Part]:
    """The parts that `root` leads to. The package of the file `home` counts as the user's."""
    return _Snapshot(root, home, reads_arrays=True).parts


def functions(root: Any, home: str) -> list[FunctionType]:
    """The plain functions that `root` leads to: the user's, and a library's that it is itself."""
    if type(root) in (list, tuple) and _are_inert(root):
        return []
    return _Snapshot(root, home, reads_arrays=False).functions


def tables(root: object, home: str) -> list[Any]:
    """The dicts and sets that `root` leads to."""
    return [each for each in _Snapshot(root, home, reads_arrays=False).seen if isinstance(each, (dict, set, frozenset))]


class _Snapshot:
    def __init__(self, root: object, home: str, reads_arrays: bool) -> None:
        self.parts: list[Part] = []
        self.functions: list[FunctionType] = []
        self._root, self._reads_arrays = root, reads_arrays
        self._package = installed_package(home)
        self._pending, seen = [root], dict[int, object]()
        while self._pending:
            thing = self._pending.pop()
            if not is_inert(type(thing)) and id(thing) not in seen:
                seen[id(thing)] = thing
                self._enter(thing)
        self.seen = seen.values()

    def _add(self, what: str, read: Callable[[], tuple[Any, ...]], write: Callable[..., None] | None = None) -> None:
        self.parts.append(part := Part(what, read(), read, write))
        self._pending += () if _are_inert(part.before) else part.before

    def _add_slot(self, what: str, slot: Any, thing: object) -> None:
        self._add(what, lambda: (objects.in_slot(slot, thing),), functools.partial(_to_slot, slot, thing))

    def _is_users(self, file: str) -> bool:
        return not (is_pytile(file) or is_standard(file)) and installed_package(file) in ("", self._package)

    def _is_users_module(self, module: ModuleType | None) -> bool:
        if module is None:
            return True
        return module.__name__ not in sys.builtin_module_names and self._is_users(str(vars(module).get("__file__")))

    def _enter(self, thing: Any) -> None:
        if isinstance(thing, FunctionType):
            self._function(thing)
        elif isinstance(thing, ModuleType):
            if self._is_users_module(thing):
                self._globals(vars(thing), [name for name in vars(thing) if not name.startswith("__")])
            self._generator(thing.__name__)
        elif isinstance(thing, type):
            for base in thing.__mro__:
                is_homeless = objects.module_of(base) == "builtins" and "__module__" in vars(base)  # made by `exec`
                if is_homeless or self._is_users_module(sys.modules.get(objects.module_of(base))):
                    self._add(f"the class {base.__name__}", functools.partial(_members, base))
                    self._pending += [each for each in vars(base).values() if callable(each)]
        elif isinstance(thing, CellType):
            self._pending.append(objects.in_cell(thing))
        elif type(thing) is objects.CACHED:
            # A new result may be changed by its taker. The next trace will see to that, so nothing is put back.
            self._add("a cached result", functools.partial(_mutable_results, thing), lambda before: None)
        else:
            self._instance(thing)

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        if function is self._root and (is_rewritten(function) or is_pytile(code.co_filename)):
            return  # the first reports for itself what it uses
        self._pending.append(vars(function).get("__wrapped__"))
        is_users = not is_rewritten(function) and self._is_users(code.co_filename)
        if is_users or (function is self._root and is_installed(code.co_filename)):
            self.functions.append(function)
        if not is_users:
            return
        self._pending += [function.__defaults__, function.__kwdefaults__]
        self._attributes(f"an attribute of `{function.__name__}`", function)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add_slot(f"the name `{name}`", _CELL_CONTENTS, cell)
        names = list(dict.fromkeys(name for each in nested_code(code) for name in each.co_names))
        self._globals(function.__globals__, names)
        # Its code may name a module's attributes too, as in `random.random()`.
        modules = [each for name in names if isinstance(each := function.__globals__.get(name), ModuleType)]
        modules += [each for name in names if (each := sys.modules.get(name)) and each not in modules]
        for module in modules:
            found = [] if module.__name__.startswith("pytile") else [vars(module).get(name) for name in names]
            modules += [each for each in found if isinstance(each, ModuleType) and each not in modules]
            if self._is_users_module(module):
                self._globals(vars(module), names)
            else:
                self._pending += [each for each in found if hasattr(type(each), "__self__")]

    def _generator(self, module: str) -> None:
        """The random generator that a library's functions share."""
        if module == "torch":
            self._add("torch's random generator", _torch_generator)
        elif library := sys.modules.get(_RANDOM.get(module, "")):
            self._pending.append(library.random)  # a method of that generator

    def _globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if not isinstance(namespace.get(name), ModuleType):
                read, write = functools.partial(_in_dict, namespace, name), functools.partial(_to_dict, namespace, name)
                self._add(f"the name `{name}`", read, write)

    def _instance(self, thing: Any) -> None:
        kind = type(thing)
        what = f"a Python {kind.__name__}"
        self._pending.append(kind)
        if kind is BuiltinFunctionType and thing.__module__ == "torch" and _DRAWS.search(thing.__name__):
            self._generator("torch")
        if isinstance(thing, CONTAINERS):
            self._add(what, functools.partial(objects.contents, thing), functools.partial(_refill, thing))
        elif isinstance(thing, (np.ndarray, bytearray, array.array)):
            if self._reads_arrays and np.asarray(thing).flags.writeable:
                self._add(what, functools.partial(_checksum, thing))
        elif isinstance(thing, (GeneratorType, FrameType)):
            self._add("a Python generator", functools.partial(_progress, thing))
        elif isinstance(thing, (Iterator, random.Random)):
            self._add(what, functools.partial(_fields, thing))
            self._pending += gc.get_referents(thing)
        elif (state := _state_reader(thing)) is not None:
            self._add(what, lambda: (repr(state()),))
        elif objects.module_of(kind) in ("builtins", "functools") or isinstance(thing, (tuple, frozenset)):
            self._pending += [each for each in gc.get_referents(thing) if not isinstance(each, ModuleType)]
        self._attributes(what, thing)
        for slot in objects.slots(kind):
            self._add_slot(what, slot, thing)

    def _attributes(self, what: str, thing: object) -> None:
        if (own := objects.namespace(thing)) is not None:
            self._add(what, functools.partial(_uncached, type(thing), own), functools.partial(_refill, own))
            self._pending += own.values()


def _state_reader(thing: Any) -> Callable[[], object] | None:
    """For the arrays and random generators of libraries."""
    package = objects.package_of(type(thing))
    if package == "torch" and hasattr(type(thing), "_version") and hasattr(type(thing), "is_inference"):
        return None if thing.is_inference() else lambda: thing._version
    if package == "numpy" and type(thing).__name__ in ("Generator", "RandomState"):
        source = getattr(thing, "bit_generator", None) or thing._bit_generator
        return lambda: source.state
    return None


# ---------------------------------------------------------------------------------- reading and writing parts


def _members(kind: type) -> tuple[Any, ...]:
    return tuple(member for name, member in vars(kind).items() if not name.startswith("__"))


def _uncached(kind: type, own: dict[str, Any]) -> tuple[Any, ...]:
    """An instance's attributes, without those that a `cached_property` fills in."""
    lazy = _cached_properties(kind)
    return objects.contents({name: own[name] for name in own if name not in lazy} if lazy else own)


@objects.per_class
def _cached_properties(kind: type) -> set[str]:
    names = {name for base in kind.__mro__ for name in vars(base)}
    return {name for name in names if isinstance(objects.inherited(kind, name), functools.cached_property)}


def _mutable_results(cache: Any) -> tuple[Any, ...]:
    held = (each for each in objects.cached(cache) if not (is_inert(type(each)) or isinstance(each, (tuple, type))))
    return tuple(each for each in held if objects.module_of(type(each)) != "functools")


def _checksum(buffer: Any) -> tuple[Any, ...]:
    elements = np.ascontiguousarray(buffer)
    return tuple(elements.flat) if elements.dtype.hasobject else (zlib.crc32(elements.reshape(-1).view("u1").data),)


def _torch_generator() -> tuple[bytes]:
    state = sys.modules["torch"].get_rng_state()
    return (ctypes.string_at(state.data_ptr(), state.numel()),)  # an operator would go to a fake or a tracing mode


def _progress(running: Any) -> tuple[Any, ...]:
    """Where a generator has got to, and its variables."""
    frame = getattr(running, "gi_frame", running)
    held = (each for each in gc.get_referents(running) if not (type(each) is dict and "__name__" in each))
    return (frame and frame.f_lasti, *held)


def _fields(thing: object) -> tuple[Any, ...]:
    """The C struct of an iterator, which is the one place where every kind shows its position."""
    header = object.__basicsize__
    return (ctypes.string_at(id(thing) + header, type(thing).__basicsize__ - header),)


def _refill(container: Any, contents: tuple[Any, ...]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _in_dict(namespace: dict[str, Any], name: str) -> tuple[Any]:
    return (namespace.get(name, ABSENT),)


def _to_dict(namespace: dict[str, Any], name: str, held: tuple[Any]) -> None:
    if held[0] is ABSENT:
        namespace.pop(name, None)
    else:
        namespace[name] = held[0]


def _to_slot(slot: Any, thing: object, held: tuple[Any]) -> None:
    if held[0] is ABSENT:
        with suppress(AttributeError):
            slot.__delete__(thing)
    else:
        slot.__set__(thing, held[0])
