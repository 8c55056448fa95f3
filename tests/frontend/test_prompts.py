"""Kernels that come from no file: typed at a prompt, given to `python`, or made from a string."""

import code
import doctest
import os
import pickle
import select
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pytile

# The second `shifted` has the name and the lines of the first, and `made` is not decorated when it is typed.
SESSION = """\
import numpy as np, pytile, pytile.language as T
@pytile.kernel
def shifted(x):
    with T.Kernel(1, threads=1):
        x[0] += 1

@pytile.kernel
def shifted(x):
    with T.Kernel(1, threads=1):
        x[0] += 20

def made(step):
    @T.prim_func
    def main(x: T.Tensor((1,), "int64")):
        with T.Kernel(1, threads=1):
            x[0] += step
    return main

x = np.zeros(1, "int64")
shifted(x)
pytile.compile(made(300))(x)
print("total", x[0])
"""
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(pytile.__file__).parent.parent), "PYTILE_BACKEND": "interpret"}


def python(*args, **options):
    done = subprocess.run([sys.executable, *args], env=ENVIRONMENT, capture_output=True, text=True, **options)
    return done.stdout + done.stderr


def test_a_command():
    assert python("-c", SESSION, "an argument") == "total 320\n"


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot read a file at an offset without moving in it")
def test_a_file_on_standard_input(tmp_path):
    (script := tmp_path / "script").write_text(SESSION)
    with script.open() as given:
        assert python(stdin=given) == "total 320\n"


@pytest.mark.parametrize("basic", ["1", ""][: 1 + (sys.version_info >= (3, 13))])
def test_the_prompt(tmp_path, basic):
    pty = pytest.importorskip("pty")
    pytest.importorskip("readline")
    ours, theirs = pty.openpty()
    settings = {**ENVIRONMENT, "HOME": str(tmp_path), "TERM": "xterm", "PYTHON_BASIC_REPL": basic}
    process = subprocess.Popen([sys.executable, "-q"], stdin=theirs, stdout=theirs, stderr=theirs, env=settings)
    os.close(theirs)

    def after(typed, expected):
        os.write(ours, typed.encode())
        shown = b""
        while expected not in shown:
            assert select.select([ours], [], [], 60)[0], shown.decode()
            shown += os.read(ours, 4096)

    try:
        after("", b">>>")
        if not basic:  # pasted, or the new prompt would indent it
            after(f"\x1b[200~{SESSION}\x1b[201~", b"total")
        after(SESSION if basic else "\r", b"total 320")
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def test_a_console(interpret, capsys):
    console = code.InteractiveConsole()
    for line in SESSION.splitlines():
        console.push(line)
    assert capsys.readouterr() == ("total 320\n", "")


def test_a_doctest(interpret):
    marked = (f"{'...' if line.startswith((' ', 'def s')) else '>>>'} {line}" for line in SESSION.splitlines() if line)
    test = doctest.DocTestParser().get_doctest("\n".join([*marked, "total 320"]), {}, "session", None, 0)
    assert doctest.DocTestRunner().run(test).failed == 0


SCALED = """
    @pytile.kernel
    def scaled(x, threads: int = 32):
        with T.Kernel(1, threads=threads):
            x[:] *= FACTOR
"""


def test_a_string(interpret):
    module, x = pytile.from_source(SCALED, {"FACTOR": 3}), np.ones(4, "int32")
    module.scaled(x)
    module.FACTOR = 5
    module.scaled(x)
    pickle.loads(pickle.dumps(module.scaled.compile(x)))(x)
    assert x.tolist() == [75] * 4


@pytest.mark.parametrize(
    ("text", "message", "line"),
    [
        (SCALED, "a block holds 1 to 1024 threads", "    with T.Kernel(1, threads=threads):"),
        (SCALED.replace("*= FACTOR", "*= = 2"), "SyntaxError", "        x[:] *= = 2"),
    ],
)
def test_errors_show_the_lines_of_the_string(text, message, line):
    with pytest.raises(pytile.CompileError, match=message) as caught:
        pytile.from_source(text).scaled(np.ones(4), 2000)
    loc = caught.value.loc
    assert loc.text == line and text.splitlines()[loc.line - 1].strip() == line.strip()


@pytest.mark.parametrize("args", [(b"x = 1",), ("x = 1", ["x"]), ("x = '\0'",)])
def test_what_is_no_source(args):
    with pytest.raises(pytile.CompileError):
        pytile.from_source(*args)


def test_the_error_for_exec_names_the_way_in():
    with pytest.raises(pytile.CompileError, match=r"pytile\.from_source\(text\)"):
        exec("@pytile.kernel\ndef lost(x): pass", {"pytile": pytile})
