import sys

import pytest

import pytile.compat
from pytile.runtime import arrays
from pytile.testing import _tolerances


@pytest.fixture
def tilelang(monkeypatch):
    """`tilelang`, for this test alone."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(arrays, "without_arguments", arrays.without_arguments)
    monkeypatch.setattr(_tolerances, "tail_reaches_default", False)
    pytile.compat.install()
    import tilelang

    yield tilelang
    for name in [name for name in sys.modules if name.partition(".")[0] in ("tilelang", "tvm")]:
        del sys.modules[name]


@pytest.fixture
def T(tilelang):
    return tilelang.language
