"""Dependent launch: a kernel starts while the one before it in the stream is still running."""

from __future__ import annotations

from pytile import ir
from pytile.frontend.builder import current


def pdl_trigger() -> None:
    """Let the next launch start, if it has a `pdl_sync`, once every block of this one has got here or has ended."""
    _call("T.pdl_trigger", "launch_dependents")


def pdl_sync() -> None:
    """Wait until the stream's earlier launches have ended. What comes before this may run beside them."""
    _call("T.pdl_sync", "wait_for_prerequisites")


def _call(what: str, primitive: str) -> None:
    builder = current(what)
    builder.by_threads(what)
    builder.emit(ir.Call, primitive)
