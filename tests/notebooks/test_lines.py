"""The cubin says which Python line each instruction came from, and NVIDIA's tools show it."""

import json
import linecache
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pytile
import pytile.language as T
from pytile.support import headers

SCRIPT = """\
import sys, numpy, pytile, pytile.language as T

@pytile.kernel
def shift(x, y, n: T.int32):
    with T.Kernel(1, threads=32):
        tile, t = T.alloc_shared((32,), "float32"), T.get_thread_binding()
        tile[t + n] = x[t]
        T.copy(tile, y)

shift(numpy.ones(32, "float32"), numpy.ones(32, "float32"), int(sys.argv[1]))
"""


def test_every_instruction_belongs_to_a_line_of_the_kernel():
    @T.prim_func
    def main(x: T.Tensor((4, 300), "float16"), y: T.Tensor((4,), "float32")):
        with T.Kernel(4, threads=96) as row:
            tile = T.alloc_fragment((300,), "float32")

            total = T.alloc_fragment((1,), "float32")
            T.copy(x[row, :], tile)
            # Lines such as this one must get nothing.
            T.reduce_sum(tile, total)

            y[row] = total[0]

    kernel = pytile.compile(main, arch="sm_80")
    ptx, source = kernel.get_ptx(), Path(__file__).read_text().splitlines()
    (file,) = re.findall(rf'\.file\s+(\d+) ".*{Path(__file__).name}"', ptx)
    numbers = {int(number) for number in re.findall(rf"(?:\.loc\s+|inlined_at ){file} (\d+)", ptx)} - {0}
    lines = {source[number - 1].strip() for number in numbers}
    assert {"T.copy(x[row, :], tile)", "T.reduce_sum(tile, total)", "y[row] = total[0]"} <= lines
    assert all(re.match(r"with T.Kernel|(tile|total) = |T\.|y\[row\]", line) for line in lines), lines
    header = headers.directory() / "primitives.cuh"  # PTX escapes a backslash, and whatever is not ASCII
    assert (json.dumps(str(header)) if str(header).isascii() else header.name) in ptx
    assert b".debug_line" in kernel._usual().binary().cubin
    directives = re.findall(r"^#line (\d+)", kernel.get_kernel_source(), re.M)
    assert directives and all(a != b for a, b in zip(directives, directives[1:]))


def test_a_restarted_notebook_finds_its_kernels_on_disk(interpret, cold_cache, monkeypatch):
    def entries_after(file):
        monkeypatch.setitem(linecache.cache, file, (0, None, SCRIPT.splitlines(True), file))
        exec(compile(SCRIPT.rpartition("\nshift(")[0], file, "exec"), names := {})
        names["shift"].compile(*names["numpy"].ones((2, 32), "float32")).get_ptx()
        return len(list(cold_cache.glob("v1/*/*")))

    cells = "/tmp/ipykernel_41/1234.py", "/tmp/ipykernel_97/1234.py", "/tmp/ipykernel_97/55.py", "/tmp/module.py"
    assert list(map(entries_after, cells)) == [1, 1, 1, 2]


def under(tool, folder, shift, *options):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not on PATH")
    (folder / "shift.py").write_text(SCRIPT)
    environment = {**os.environ, "PYTHONPATH": str(Path(pytile.__file__).parent.parent), "PYTILE_BACKEND": "cuda"}
    command = [tool, *options, sys.executable, str(folder / "shift.py"), str(shift)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    print(output := result.stdout + result.stderr)
    if re.search("ERR_NVGPUCTRPERM|Device not supported|Failed to initialize the profiler", output):
        pytest.skip(f"{tool} cannot use this GPU")
    return output


@pytest.mark.gpu
def test_compute_sanitizer_names_the_python_line(tmp_path):
    assert re.search(r"Invalid __shared__ write.*\n.*shift.py:7", under("compute-sanitizer", tmp_path, 1 << 16))


@pytest.mark.gpu
def test_ncu_shows_the_python_source(tmp_path):
    options = "--clock-control=none", "--section=SourceCounters", "--page=source", "--print-source=cuda,sass"
    output = under("ncu", tmp_path, 0, *options, "--import-source=yes", "--csv")
    assert re.search(r'"7","\s*tile\[t \+ n\] = x\[t\]"(.*\n)+?.*STS', output) and "T.copy(tile, y)" in output
