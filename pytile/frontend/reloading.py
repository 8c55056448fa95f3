"""Let IPython's `%autoreload` update the kernels and macros that `from module import name` has bound."""

from __future__ import annotations

import sys


def follow_reloads() -> None:
    """Call this when a function is decorated. A reload does that before it updates the old objects."""
    rules = getattr(sys.modules.get("IPython.extensions.autoreload"), "UPDATE_RULES", None)
    if isinstance(rules, list) and (_are_decorated, _take_over) not in rules:
        rules.append((_are_decorated, _take_over))


def _are_decorated(old: object, new: object) -> bool:
    is_ours = type(old) is type(new) and type(old).__module__.startswith("pytile.")
    return is_ours and "__wrapped__" in getattr(old, "__dict__", ())


def _take_over(old: object, new: object) -> None:
    old.__dict__ = new.__dict__
    getattr(old, "_forget_shortcut", lambda: None)()  # which leads to the old kernel, and lies outside the dict
