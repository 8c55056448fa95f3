"""pytile's pytest plugin: the `gpu` marker, and the `pytile_backend` fixture.

pytest loads it in every project of an environment that has pytile. So it lies outside the package, and imports
pytile only for a test that needs it. It has no asserts for pytest to rewrite: PYTEST_DONT_REWRITE.
"""

from __future__ import annotations

import functools
import re
import sys

import pytest

_MARKER = 'gpu(arch=None): needs an NVIDIA GPU; with "sm_90", that one or a later one; with "sm_90a", just that one'


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """pytest rewrites the asserts of every package that comes with a plugin. For the compiler that takes seconds."""
    marked: set[str] = getattr(early_config.pluginmanager.rewrite_hook, "_must_rewrite", set())
    marked -= {name for name in marked if name.partition(".")[0] == "pytile"}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)


@pytest.hookimpl(tryfirst=True)  # before any fixture can fail for want of the GPU
def pytest_runtest_setup(item: pytest.Item) -> None:
    for marker in item.iter_markers("gpu"):
        lines = item.config.getini("markers")
        is_declared = any(re.match(r"gpu\s*(\(|:|$)", line) for line in lines if line != _MARKER)
        uses_pytile = "pytile" in sys.modules or "pytile_backend" in getattr(item, "fixturenames", ())
        least = _architecture(marker)
        if least is None and uses_pytile and not is_declared:
            pytest.fail('the gpu marker takes nothing, or an architecture: gpu("sm_90")', pytrace=False)
        if least is None or (is_declared and not uses_pytile):
            continue  # the project means something of its own by the name
        if reason := _why_not(*least):
            pytest.skip(reason)


def _architecture(marker: pytest.Mark) -> tuple[int, bool] | None:
    """The least compute capability, and whether no other will do. None if the arguments are not this plugin's."""
    given = [each for each in (*marker.args, *marker.kwargs.values()) if each is not None]
    if len(given) > 1 or marker.kwargs.keys() - {"arch"}:
        return None
    match = re.fullmatch(r"(?:sm_)?(\d{2,3})(a?)", str(given[0]) if given else "00")
    return match and (int(match[1]), bool(match[2]))


@functools.cache
def _why_not(capability: int, is_exact: bool) -> str:
    from pytile.errors import BackendError
    from pytile.runtime import driver

    try:
        have = driver.with_nvrtc().device().target.capability
    except BackendError as error:
        return error.message
    if have < capability or (is_exact and have != capability):
        return f"needs an sm_{capability} GPU{'' if is_exact else ' or a later one'}, and this is an sm_{have}"
    return ""


@pytest.fixture(params=["interpret", "emulate", pytest.param("cuda", marks=pytest.mark.gpu)])
def pytile_backend(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """Run the test on each of pytile's back ends in turn, and give its name. One that is missing is skipped."""
    if request.param not in ("interpret", "emulate", "cuda"):
        pytest.fail(f"pytile's back ends are interpret, emulate and cuda, not {request.param!r}", pytrace=False)
    if request.param == "cuda" and (reason := _why_not(0, False)):  # a test's own `parametrize` has no marker
        pytest.skip(reason)
    if request.param == "emulate":
        from pytile.cpu import toolchain
        from pytile.errors import BackendError

        try:
            toolchain.compiler()
        except BackendError as error:
            pytest.skip(error.message)
    monkeypatch.setenv("PYTILE_BACKEND", request.param)
    return request.param
