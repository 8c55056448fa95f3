"""The command that runs other people's suites under both compilers."""

import json
import textwrap

import pytest

from benchmarks import libraries, tables

SUITE = """
    import os
    import numpy as np, pytest, tilelang, tilelang.language as T

    def doubler(n):
        @T.prim_func
        def main(x: T.Tensor((n,), "float32")):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(n):
                    x[i] *= 2
        return tilelang.compile(main)

    @pytest.mark.parametrize("n", range(1, 9))
    def test_doubles(n):
        doubler(n)(x := np.ones(n, "float32"))
        assert (x == 2).all()

    def test_reads_the_text():
        source = doubler(4).get_kernel_source()
        assert "tl::" in source

    def test_lowers():
        tilelang.lower(None)

    def test_dies():
        os._exit(1)
"""


def case(name, outcome="passed", seconds=0.0, **kernels):
    return json.dumps({"case": name, "outcome": outcome, "error": "", "compile_seconds": seconds, "kernels": kernels})


def test_a_suite_is_sampled_and_compared(tmp_path, capfd, torch):
    (tests := tmp_path / "TileKernels" / "tests").mkdir(parents=True)
    (tests / "test_it.py").write_text(textwrap.dedent(SUITE))
    theirs = [case(f"tests/test_it.py::test_{name}") for name in ("reads_the_text", "lowers", "dies")]
    (tmp_path / "TileKernels-tilelang.jsonl").write_text("\n".join(theirs))
    command = f"{tmp_path} --suites TileKernels --compilers pytile --per-function 2 --results {tmp_path}"
    with pytest.raises(SystemExit, match="1"):
        libraries.main(command.split())
    printed = capfd.readouterr().out
    assert tables.read(printed)["TileLang's libraries"][1][:6] == ["TileKernels", "5", "3", "2", "0 of 1", "2"]
    assert "test_dies: worker" in printed


def test_speed_and_compile_time_count_the_cases_that_both_pass(tmp_path):
    logs = {
        "ours": [case("a", seconds=1, k=1.0), case("b", seconds=1, k=4.0, m=1.0), case("c", "failed", 50), case("c")],
        "theirs": [case("a", seconds=9, k=2.0), case("b", seconds=9, k=12.0, m=4.5), case("c", seconds=70, k=1.0)],
    }
    for name, lines in logs.items():
        (tmp_path / name).write_text("\n".join(lines))
    assert libraries.row(*(libraries.read(tmp_path / name) for name in logs)) == [
        *(3, 3, 0, "2 of 3", 2),
        *("3.00, over 3", 3.0, 2, 18),
    ]


def test_a_missing_checkout_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        libraries.main([str(tmp_path)])
    assert "check TileKernels out" in capsys.readouterr().err
