"""The manual is run: its Python, its walk through a new operator, its links and its map of the source."""

import re
import shutil

import pytest
from support import ROOT, run_python

PAGES = {path.relative_to(ROOT).as_posix(): path for path in (*ROOT.glob("*.md"), *ROOT.glob("[de]*/*.md"))}

# What a page says of the functions that it only defines. Those of hopper.md and extern.md have tests of their own.
CLAIMS = {
    "docs/copies.md": """
import os, numpy
os.environ["PYTILE_BACKEND"] = "emulate"
x = numpy.arange(640, dtype="float32").reshape(5, 128)
assert (reverse_rows(x) == x[:, ::-1]).all()
""",
    "docs/debugging.md": """
import os, numpy, pytest
os.environ["PYTILE_BACKEND"] = "emulate"
with pytest.raises(pytile.KernelFault) as caught:
    last_writer(numpy.zeros(1, "int32"))
shown = str(caught.value).replace(__file__, "example.py").splitlines()
assert all(line in PAGE for line in shown if "^" not in line), shown
""",
    "docs/fusion.md": "assert (out == 2).all() and (g(a, b, c) == out).all()",
    "docs/language.md": """
import numpy
a = numpy.arange(3000, dtype="float32").reshape(10, 300) % 7
assert (scale(a[0], 3) == a[0] * 3).all() and (gemv(a, a[1]) == a @ a[1]).all()
negate(b := a.copy())
assert (b == -a).all()
activate(b[0])
assert (b[0] == -a[0] / 8).all()
assert (matmul(numpy.ones((3, 70), "float16"), numpy.ones((70, 5), "float16")) == 70).all()
assert numpy.allclose(logsumexp(a), numpy.log(numpy.exp(a).sum(1)))
dropped = dropout(numpy.ones(9000, "float32"), 7, 0.75)
assert set(dropped) == {0, 4} and abs(dropped.mean() - 1) < 0.1
""",
    "docs/start.md": """
import pytest
with pytest.raises(pytile.CompileError) as caught:
    softmax(x, threads=2000)
assert caught.value.message in PAGE
assert any(remark.id == "reduce" and remark.text in PAGE for remark in softmax.compile(x).remarks)
""",
    "docs/testing.md": "import sys; sys.exit(pytest.main([__file__, '-p', 'pytest_pytile', '-k', 'interpret']))",
    "docs/tilelang.md": "import tilelang.language; assert tilelang.language.empty is pytile.language.empty",
    "docs/tuning.md": "assert [trial.config['rows'] for trial in best.trials if trial.reason] == [512, 512]",
    "docs/warps.md": """
import os, numpy
os.environ["PYTILE_BACKEND"] = "emulate"
x = numpy.arange(350, dtype="int32").reshape(5, 70) % 3
pack_positive(x, y := 0 * x)
assert all((packed[: (row > 0).sum()] == row[row > 0]).all() for row, packed in zip(x, y))
add_rows(x, numpy.zeros(1, "int32"), total := 0 * x[0])
assert (total == x.sum(0)).all()
os.environ["PYTILE_BACKEND"] = "interpret"
histogram(x[0], counts := numpy.zeros(3, "int32"))
assert (counts == numpy.bincount(x[0])).all()
""",
}


def text_of(page):
    return PAGES[page].read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_a_pages_python_runs(page, request, tmp_path):
    script, claims = "\n".join(blocks(page, "python")), CLAIMS.get(page, "")
    if "import torch" in script:
        request.getfixturevalue("torch")
    if "import jax" in script:
        pytest.importorskip("jax", minversion="0.10")
    if "emulate" in claims:
        request.getfixturevalue("cxx")
    ending = f"PAGE = {text_of(page)!r}\nif __name__ == '__main__': exec({claims!r})"
    run_python(tmp_path, f"{script}\n{ending}\n", name="example.py")


def test_the_architectures_dumps_are_real(tmp_path, monkeypatch):
    page = "docs/architecture.md"
    monkeypatch.setenv("PYTILE_DUMP_IR", "all")
    output = run_python(tmp_path, "import sys; sys.stderr = sys.stdout\n" + blocks(page, "python")[0])
    assert len(dumps := blocks(page, "ir")) > 3
    assert all(dump in output for dump in dumps)
    assert blocks(page, "cuda")[0] in re.sub(r"#line.*\n", "", output)
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("pytile/**/*.py"))
    assert all(excerpt in source for excerpt in blocks(page, "text"))


def test_every_remark_is_listed():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("pytile/lower/**/*.py"))
    table = text_of("docs/running.md").split("| About | Ids |")[1].split("\n\n")[0]
    assert set(re.findall(r'emark\(\s*"([\w-]+)"', source)) == set(re.findall(r"`(.*?)`", table))


def test_the_walk_through_adds_an_operator(cxx, tmp_path):
    for folder in "pytile", "device_headers":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for hunk in re.split(r"^--- ", "".join(blocks("docs/architecture.md", "diff")), flags=re.MULTILINE)[1:]:
        name, anchor, *added = hunk.splitlines(keepends=True)
        before, after = (tmp_path / name.strip()).read_text("utf-8").split("\n" + anchor[1:])
        lines = "".join(line[1:] for line in (anchor, *added))
        (tmp_path / name.strip()).write_text(f"{before}\n{lines}{after}", "utf-8")
    script = """
        import os, numpy as np, pytile, pytile.language as T
        a, b, f = np.float16([3, 5]), np.float16([4, 12]), pytile.fuse(lambda a, b: T.hypot(a, b))
        for os.environ["PYTILE_BACKEND"] in "interpret", "emulate":
            print(T.hypot(3, 4), f(a, b), "sqrt" in f.compile(a, b).get_ptx())
    """
    assert run_python(tmp_path, script) == "5.0 [ 5. 13.] True\n" * 2


@pytest.mark.parametrize("page", sorted(PAGES))
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / file if file else PAGES[page]
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)], file


def test_the_architecture_names_every_part():
    parts = {path.stem for path in (ROOT / "pytile").iterdir() if path.name[0] not in "_." and path.name != "py.typed"}
    assert parts <= set(re.findall(r"`(\w+)/?`", text_of("docs/architecture.md")))
