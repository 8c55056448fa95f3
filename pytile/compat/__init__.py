"""Run TileLang programs unchanged: after `install()`, `import tilelang` gives pytile. See docs/tilelang.md."""

from pytile.compat._importer import install

__all__ = ["install"]
