"""The fuzzers under Hypothesis, which shrinks what fails. PYTILE_FUZZ_SCALE=n runs n times as many, unseeded."""

import contextlib
import os
import random
import warnings
from collections import Counter
from unittest import mock

import pytest
from support import target_at_hand

import pytile

from . import case, invalid, run, valid

hypothesis = pytest.importorskip("hypothesis")
SCALE = int(os.environ.get("PYTILE_FUZZ_SCALE", "1"))


def fuzz(generator, count, check):
    @hypothesis.strategies.composite
    def programs(draw):
        program = generator.program(lambda low, high: draw(hypothesis.strategies.integers(low, high)))
        hypothesis.note(program.source)
        return program

    @hypothesis.settings(
        max_examples=count * SCALE,
        derandomize=SCALE == 1,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs())
    def holds(program):
        check(program)

    holds()


def seeded(count):
    return [valid.program(random.Random(number).randint) for number in range(count)]


@pytest.fixture
def rival(backend):
    """What the interpreter is compared with: for the interpreter itself, plain Python."""
    return "python" if backend == "interpret" else backend


def agree(program, rival):
    """The fast paths that the program took; none if it is past a limit."""
    try:
        return case.check(program.source, rival)
    except (pytile.CompileError, pytile.ArgumentError) as error:
        if not case.is_limit(error):
            raise
        return set()


def test_valid_programs_agree(rival):
    def check(program):
        hypothesis.assume(rival != "python" or case.runs_as_python(program))
        agree(program, rival)

    fuzz(valid, 60, check)


def test_evenly_drawn_programs_agree_and_reach_the_fast_paths(rival):
    """Hypothesis favours small choices, which seldom add up to a fast path."""
    reached = set()
    for program in seeded(60):
        if rival != "python" or case.runs_as_python(program):
            reached |= agree(program, rival)
    lacks_cp_async = rival == "cuda" and not target_at_hand().has_cp_async
    wanted = {path for path in case.FAST_PATHS if not (lacks_cp_async and "cp.async" in path)}
    assert rival == "python" or reached >= wanted


def test_many_programs_take_hoppers_paths():
    reached = Counter()
    for program in seeded(180):
        with case.loaded(program.source) as names, case.environment("interpret", names["ARCH"]):
            if names["ARCH"] == "sm_90a":
                with contextlib.suppress(pytile.CompileError):  # past a limit, which the test above tells from a fault
                    reached.update(case.paths_taken(pytile.compile(names["main"], pass_configs=names["OPTIONS"])))
    assert min(reached[path] for path in case.HOPPER_PATHS) >= 12, reached


def test_invalid_programs_and_arguments_get_located_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)  # Python itself objects to the likes of `(1)[0]`
        fuzz(invalid, 150, lambda program: invalid.check(program.source))


def test_a_wrong_result_is_noticed(monkeypatch):
    source = """import pytile.language as T
@T.prim_func
def main(X: T.Tensor((9,), "float32")):
    with T.Kernel(1, threads=32) as (bx,):
        T.cumsum(X)
ARGUMENTS, ARCH, OPTIONS = {"X": {"shape": (9,), "dtype": "float32", "limit": 4}}, "sm_80", {}
"""
    case.check(source, "python")
    monkeypatch.setattr(case.plain.T, "cumsum", case.plain.T.cummax)
    with pytest.raises(case.Mismatch):
        case.check(source, "python")


def test_the_long_run_counts_its_programs(tmp_path, capsys):
    with mock.patch.dict(os.environ):
        assert not run.main(["--invalid", "--programs", "3", "--failures", str(tmp_path)])
    assert "3 distinct programs" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
