"""`python -m pytile.compat script.py [args]`, or `-m module [args]`: as `python`, with pytile as `tilelang`."""

from __future__ import annotations

import importlib.util
import os
import runpy
import sys

from pytile.compat import install

_USAGE = """usage: python -m pytile.compat script.py [args]
       python -m pytile.compat -m module [args]

Run a TileLang program on pytile."""


def main(arguments: list[str]) -> None:
    is_module = arguments[:1] == ["-m"]
    name, *rest = arguments[is_module:] or [""]
    if name in ("-h", "--help"):
        print(_USAGE)
        return
    if not name or name.startswith("-"):
        sys.exit(_USAGE)
    if is_module and importlib.util.find_spec(name.partition(".")[0]) is None:
        sys.exit(f"pytile.compat: no module named {name!r}")
    if not is_module and not os.path.exists(name):
        sys.exit(f"pytile.compat: cannot open {name!r}: no such file")
    install(subprocesses=True)
    sys.argv = [name, *rest]
    try:
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(name)))
            runpy.run_path(name, run_name="__main__")
    except Exception as error:  # shown as `python` would, from the program's first frame
        entry = error.__traceback__ and error.__traceback__.tb_next
        while entry and entry.tb_frame.f_globals is vars(runpy):
            entry = entry.tb_next
        sys.excepthook(type(error), error.with_traceback(entry), entry)
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
