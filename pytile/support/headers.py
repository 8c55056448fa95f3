"""Finding the bundled device headers, in an installed package or a checkout."""

from __future__ import annotations

from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


@cache
def directory() -> Path:
    installed = _PACKAGE / "device_headers"
    return installed if installed.is_dir() else _PACKAGE.parent / "device_headers"


@cache
def sources() -> dict[str, str]:
    """The text of each header that NVRTC sees, by file name."""
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(directory().glob("*.cuh"))}
