"""A kernel's HTML tells the truth about it, treats the user's text as text, and stays small."""

import base64
import re
import runpy
import sys
import zlib
from html.parser import HTMLParser

import numpy as np
import pytest

import pytile
import pytile.language as T
from benchmarks import workloads
from pytile import ir
from pytile.display import pictures
from pytile.runtime import nvrtc

pytestmark = pytest.mark.usefixtures("interpret")


class Page(HTMLParser):
    """The text, the tags, and each picture's cells as {tooltip: label}."""

    def __init__(self, kernel):
        super().__init__()
        self.text, self.tags, self.pictures, self.open = "", set(), [], []
        self.html = kernel._repr_html_()
        self.feed(self.html)
        assert not self.open

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.open += [] if tag in ("br", "img") else [(tag, dict(attributes))]
        self.pictures += [{}] * (("class", "pytile-grid") in attributes)

    def handle_endtag(self, tag):
        assert self.open.pop()[0] == tag

    def handle_data(self, data):
        tag, attributes = self.open[-1]
        self.text += "" if tag == "style" else data.replace("\xa0", " ")
        if tag == "i":
            self.pictures[-1][attributes["title"]] = int(data)


def test_a_matmul():
    kernel = pytile.compile(workloads.matmul(512, 256, 512, bm=64, bn=64), out_idx=-1, arch="sm_90a")
    page = Page(kernel)
    (used,) = kernel.resources().values()
    assert "main(a: float16[512, 512], b: float16[512, 256]) → c: float16[512, 256]" in page.text
    assert "grid4 × 8" in page.text and f"registers{used.registers}spills" in page.text
    assert all(remark.text.replace("`", "") in page.text for remark in kernel.remarks)
    code = [line for line in kernel.get_kernel_source().splitlines() if not line.startswith("#line")]
    assert all(line[:400] in page.text for line in code) and "T.gemm(" in page.text.split("CUDA")[-1]
    assert len(page.pictures) == 4  # three shared tiles and the sums; no mbarriers
    sums, a_tile = page.pictures[:2]
    # The PTX ISA's accumulator, and its 128-byte swizzle.
    assert sums["[9, 2:4] thread 5, slot 2"] == 5 and sums["[0, 8:10] thread 0, slot 4"] == 0
    assert any(re.fullmatch(r"\[0, 3, 0:2\] bank 12, byte \d+", tooltip) for tooltip in a_tile)


def test_highlighting_is_optional(monkeypatch):
    pytest.importorskip("pygments")
    kernel = pytile.compile(workloads.vector_add(100))
    coloured = Page(kernel)
    monkeypatch.setitem(sys.modules, "pygments.lexers", None)
    plain = Page(kernel)
    assert plain.text == coloured.text
    assert '<span class="pytile-k">const</span>' in coloured.html and ">const<" not in plain.html


def holding(shape, threads=96, dtype="float32"):
    @T.prim_func
    def main(x: T.Tensor(shape, dtype), y: T.Tensor(shape, dtype)):
        with T.Kernel(1, threads=threads):
            held, shared = T.alloc_fragment(shape, dtype), T.alloc_shared(shape, dtype)
            T.copy(x, held)
            T.copy(held, shared)
            T.copy(shared, y)

    return pytile.compile(main)


@pytest.fixture
def no_nvrtc(monkeypatch):
    def refuse(*args):
        raise pytile.BackendError("NVRTC cannot be loaded")

    monkeypatch.setattr(nvrtc, "compile", refuse)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
@pytest.mark.parametrize("shape", [(1,), (7,), (1000,), (1, 300), (33, 1), (5, 7), (40, 300), (2, 3, 50)])
def test_every_cell_is_true(no_nvrtc, shape, dtype):
    kernel = holding(shape, dtype=dtype)
    page, (tiles,) = Page(kernel), kernel._usual().placements
    assert "registersunknown" in page.text and "NVRTC cannot be loaded" in page.text
    assert page.pictures[0] and page.pictures[1]
    layout = tiles[0].layout
    for tooltip, thread in page.pictures[0].items():
        *rows, columns = re.match(r"\[(.*)\]", tooltip)[1].split(", ")
        first, _, stop = columns.partition(":")
        for column in range(int(first), int(stop or int(first) + 1)):
            assert layout.nearest(thread, [*map(int, rows), column]) == thread
    places = [int(tooltip.split()[-1]) for tooltip in page.pictures[1]]
    assert len(set(places)) == len(places) and [at // 4 % 32 for at in places] == list(page.pictures[1].values())


def test_the_image_of_a_whole_tile(no_nvrtc):
    kernel = holding((40, 64))
    file = base64.b64decode(re.search('base64,(.*?)"', Page(kernel).html)[1])
    data = zlib.decompressobj().decompress(file.partition(b"IDAT")[2])
    colours = np.frombuffer(data, np.uint8).reshape(40, -1)[:, 1:].copy().view(np.uint32)
    threads = pictures.owners(kernel._usual().placements[0][0], tuple(np.indices((40, 64))))
    assert len({*zip(colours.flat, threads.flat)}) == len({*colours.flat}) == len({*threads.flat}) > 32


def test_a_role_numbers_its_threads_as_the_block_does(no_nvrtc):
    @T.prim_func
    def main(y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=256):
            with T.ws(1):
                tile = T.alloc_fragment((128,), "float32")
                T.clear(tile)
                T.copy(tile, y)

    assert min(Page(pytile.compile(main)).pictures[0].values()) == 128


def test_the_users_text_stays_text(no_nvrtc, posix, tmp_path):
    text = '<script>alert("$x$")</script> &amp; `<b>`'
    path = tmp_path / "<video onload='x'>.py"
    path.write_text(
        "import pytile.language as T\n"
        "@T.prim_func\n"
        f"def main(y: T.Tensor((T.dynamic('<iframe>'),), 'int32')):\n"
        "    with T.Kernel(y.shape[0]):\n"
        f"        T.print(y[0], msg={text!r})\n"
    )
    kernel = pytile.compile(runpy.run_path(str(path))["main"])
    kernel._usual().remarks += (ir.Remark("made-up", None, "`<audio>` <audio>", True),)
    page = Page(kernel)
    assert not page.tags & {"script", "video", "iframe", "audio"}
    assert all(words in page.text for words in (text, path.name, "[<iframe>]", "fallback: <audio> <audio>"))


def test_a_large_kernel_makes_a_bounded_page(no_nvrtc):
    @T.prim_func
    def main(x: T.Tensor((256, 256), "float16")):
        for n in tuple(range(20)):
            with T.Kernel(1, threads=128):
                tile, shared = T.alloc_fragment((64 + 8 * n, 256), "float16"), T.alloc_shared((256, 256), "float16")
                T.copy(x, shared)
                T.copy(shared[: 64 + 8 * n, :], tile)
                T.copy(tile, x[0, 0])

    page = Page(pytile.compile(main))
    assert len(page.html) < 700_000 and "8 more launches" in page.text and "more layouts" in page.text


def test_a_function_shows_its_latest_kernel_while_that_is_current(no_nvrtc):
    @pytile.kernel
    def fill(y):
        with T.Kernel(1, threads=threads):
            y[0] = 1

    threads = 33
    assert fill._repr_html_() is None
    fill(np.zeros(5, "int8"))
    assert "fill(y: int8[5])" in Page(fill).text
    threads = 34
    assert fill._repr_html_() is None
