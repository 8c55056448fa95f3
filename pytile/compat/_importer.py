"""The import hook, which makes each `tilelang.*` and `tvm.*` module from the table in `_names`."""

from __future__ import annotations

import difflib
import functools
import importlib
import os
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from pytile.compat import _names
from pytile.compat._names import ALTERNATIVES, MODULES, ROOTS
from pytile.errors import Error, Unexported
from pytile.support.tracebacks import entry_point

_FOLDER = os.path.dirname(__file__)
_LANGUAGE = MODULES["tilelang.language"]  # the modules that give the `T.*` names


class Unsupported(Error, AttributeError, metaclass=Unexported):
    """A name of TileLang's or TVM's that pytile does not have."""


def _public(module: ModuleType) -> Iterable[str]:
    return getattr(module, "NAMES", None) or module.__all__


@functools.cache
def _exports(module: str) -> dict[str, tuple[str, str]]:
    """The module and the attribute that each name stands for."""
    found = {}
    for source, names in MODULES[module].items():
        for name in _public(importlib.import_module(source)) if names == "*" else names.split():
            alias, _, original = name.partition("=")
            found[alias] = source, original or alias
    return found


def _short(name: str) -> str:
    return name.replace("tilelang.language.", "T.")


def _remoteness(module: str) -> tuple[bool, bool, int]:
    """Of the modules that have a name, the least remote is the one to suggest."""
    return module != "tilelang.language", not module.startswith("tilelang"), len(module)


def _unsupported(name: str) -> Unsupported:
    advice = next((text for pattern, text in ALTERNATIVES.items() if pattern.fullmatch(_short(name))), None)
    if advice is None:
        module, _, attribute = name.rpartition(".")
        homes = {each: home for home in sorted(MODULES, key=_remoteness, reverse=True) for each in _exports(home)}
        if attribute not in homes and module in MODULES:
            homes = dict.fromkeys(_exports(module), module) or homes
        (nearest,) = difflib.get_close_matches(attribute, homes, 1, cutoff=0)
        advice = f"the nearest name is {_short(f'{homes[nearest]}.{nearest}')}"
    return Unsupported(f"pytile does not support {_short(name)}; {advice}")


def _imported(name: str) -> ModuleType:
    install()
    importlib.import_module("tilelang")
    return importlib.import_module(name)


class _Made(ModuleType):
    def __reduce__(self) -> tuple[object, ...]:
        """A function that is sent by value, as from a notebook, takes along the modules that it names."""
        return _imported, (self.__name__,)


class _Alias(_Made):
    """A module of the table. Its names are looked up when first used, so that torch and pytest load only on demand."""

    @entry_point
    def __getattr__(self, name: str) -> Any:
        exports, path = _exports(self.__name__), f"{self.__name__}.{name}"
        value: Any
        if name in exports:
            source, original = exports[name]
            value = importlib.import_module(source)
            if original != ".":
                value = value.NAMES[original] if hasattr(value, "NAMES") else getattr(value, original)
            if source in _LANGUAGE and isinstance(value, FunctionType) and _FOLDER in value.__code__.co_filename:
                value = entry_point(value)
        elif name == "__all__":
            value = [each for each in exports if not each.startswith("_")]
        elif path in MODULES:
            value = importlib.import_module(path)
        elif name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        else:
            raise _unsupported(path)
        setattr(self, name, value)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        # Importing the module `tilelang.jit` must not hide the function of that name, nor a stand-in pass for a name.
        if not isinstance(value, ModuleType) or not (isinstance(value, _StandIn) or _is_function(self.__name__, name)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted(_exports(self.__name__))


def _is_function(module: str, name: str) -> bool:
    return _exports(module).get(name, ("", "."))[1] != "."


class _StandIn(_Made):
    """What importing an unsupported name gives. It fails when used, so a file that only imports it still runs."""

    @entry_point
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        raise _unsupported(self.__name__)

    def __setattr__(self, name: str, value: object) -> None:
        if not isinstance(value, _StandIn):
            super().__setattr__(name, value)

    @entry_point
    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise _unsupported(self.__name__)

    def __or__(self, other: object) -> _StandIn:
        """In an annotation."""
        return self

    __ror__ = __or__
    __call__ = __getitem__ = __iter__ = __bool__ = __mro_entries__ = __instancecheck__ = _refuse


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.partition(".")[0] not in ROOTS:
            return None
        return ModuleSpec(name, self, origin="pytile.compat", is_package=True)  # type: ignore[arg-type]

    def find_distributions(self, context: Any) -> list[Any]:
        """For `importlib.metadata.version("tilelang")`, by which libraries choose their code."""
        if context.name != "tilelang":
            return []
        from importlib.metadata import Distribution

        class Release(Distribution):
            def read_text(self, filename: str) -> str | None:
                version = importlib.import_module("tilelang").__version__
                return (
                    f"Metadata-Version: 2.1\nName: tilelang\nVersion: {version}\n" if filename == "METADATA" else None
                )

            def locate_file(self, path: Any) -> Any:
                return Path(_FOLDER, path)

        return [Release()]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return (_Alias if spec.name in MODULES else _StandIn)(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = _names.__file__
        if module.__name__ == "tilelang":
            importlib.import_module("pytile.compat._methods").attach()


FINDER = _Finder()


@entry_point
def install(*, subprocesses: bool = False) -> None:
    """Make `import tilelang` and `import tvm` give pytile from now on, even where the real ones are installed.

    With `subprocesses`, the same holds in the Python processes that this one starts, such as pytest's workers.
    """
    for root in ROOTS:
        if root in sys.modules and not isinstance(sys.modules[root], _Alias):
            raise Error(f"the real `{root}` is imported already; call pytile.compat.install() before importing it")
    if FINDER not in sys.meta_path:
        sys.meta_path.insert(0, FINDER)
    startup, paths = str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH", "")
    if subprocesses and startup not in paths.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (startup, paths)))
