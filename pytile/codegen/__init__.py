"""Thread IR becomes CUDA C. Nothing is decided here."""

from pytile.codegen.statements import emit

__all__ = ["emit"]
