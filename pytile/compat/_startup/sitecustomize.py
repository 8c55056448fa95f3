"""Python runs this at start-up in the children of a process that has called `install(subprocesses=True)`."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_hidden_sitecustomize() -> None:
    """This file is first on the path, so Python has passed over the installation's own."""
    here = os.path.dirname(os.path.realpath(__file__))
    others = [entry for entry in sys.path if os.path.realpath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


class _Waiting:
    """Installs pytile when `tilelang` is first asked for, so that other children start as quickly as ever."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in ("tilelang", "tvm"):
            return None
        from pytile.compat._importer import FINDER, install

        install()
        return FINDER.find_spec(name)


_run_hidden_sitecustomize()
sys.meta_path.insert(0, _Waiting())
