"""Thread IR becomes CUDA C. Nothing is decided here."""

from pytile.codegen.statements import emit, without_repeated_lines

__all__ = ["emit", "without_repeated_lines"]
