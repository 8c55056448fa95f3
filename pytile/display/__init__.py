"""A compiled kernel as HTML, for notebooks. It needs no script, no network and no GPU."""

from pytile.display.sections import page

__all__ = ["page"]
