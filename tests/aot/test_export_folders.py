"""An export on disk: what may be overwritten, what damage is noticed, and what still loads."""

import json
import os
import shutil
import struct
from pathlib import Path

import kernels
import numpy as np
import pytest
from c_side import Recorder, Tensor, for_python

import pytile
import pytile.language as T
from pytile import target
from pytile.aot import folders
from pytile.core.options import Variant


def export(folder, n=8, **options):
    return pytile.export(
        pytile.compile(kernels.add(n), out_idx=2), folder, **{"arch": "sm_90a", "variants": [], **options}
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    return export(tmp_path / "add")


def rewrite(folder, change, sign=False):
    document = json.loads((path := folder / "manifest.json").read_bytes())
    change(document)
    path.write_text(json.dumps(document | ({"sha256": folders._digest(document)} if sign else {})))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_manifest_that_was_saved_again_loads(folder, encoding):
    document = json.loads((path := folder / "manifest.json").read_bytes(), parse_int=float)
    path.write_bytes(json.dumps(document, indent="\t", sort_keys=True).replace("\n", "\r\n").encode(encoding))
    for source in folder.glob("main_kernel.*"):
        source.unlink()
    assert repr(pytile.load_export(folder)) == repr(pytile.load_export(path)) == "<pytile.JITKernel main(a, b)>"


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


def cubin(folder):
    return next(folder.glob("*.cubin"))


def threads(document, value):
    document["signatures"][0]["variants"][0]["functions"][0]["threads"] = value


DAMAGE = {
    "no such folder": shutil.rmtree,
    "it has no manifest.json": lambda folder: (folder / "manifest.json").unlink(),
    "manifest.json is not JSON": lambda folder: cut(folder / "manifest.json"),
    "is not one of pytile's": lambda folder: (folder / "manifest.json").write_text("[]"),
    "manifest.json has been changed": lambda folder: rewrite(folder, lambda document: threads(document, 64)),
    "has format 2, .* reads format 1. Upgrade": lambda folder: rewrite(folder, lambda each: each.update(version=2)),
    "cubin is missing": lambda folder: cubin(folder).unlink(),
    "cubin has been changed or cut short": lambda folder: cut(cubin(folder)),
    "cannot be understood: KeyError": lambda folder: rewrite(folder, lambda each: each.pop("returns"), sign=True),
    "cannot be understood: ValueError": lambda folder: rewrite(
        folder, lambda each: threads(each, "print()"), sign=True
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(pytile.ExportError, match=message):
        pytile.load_export(folder)


def test_exporting_again_replaces_the_export_and_keeps_the_users_files(folder, tmp_path, monkeypatch):
    (folder / "main.cpp").write_text("mine")
    monkeypatch.chdir(folder)
    export(".", 9, name="other")
    assert contents(Path()) == contents(export(tmp_path / "deep/er", 9, name="other")) | {"main.cpp": b"mine"}
    (folder / "main_kernel.c").write_text("mine too")
    before = contents(folder)
    with pytest.raises(pytile.ExportError, match="main_kernel.c is not a part of the export there"):
        export(folder)
    assert contents(folder) == before


def test_edited_c_is_not_replaced(folder):
    source = folder / "main_kernel.c"
    source.write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", b"\r\n"))
    export(folder, 9)
    source.write_bytes(source.read_bytes() + b"// mine")
    before = contents(folder)
    with pytest.raises(pytile.ExportError, match="main_kernel.c has been edited"):
        export(folder, name="other")
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_that_is_not_an_export_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"files": {"a.c": ""}}')
    with pytest.raises(pytile.ExportError, match="neither empty nor an export"):
        export(tmp_path)
    with pytest.raises(pytile.ExportError, match="cannot be written"):
        export(tmp_path / name)
    assert contents(tmp_path) == {name: b'{"files": {"a.c": ""}}'}


@pytest.mark.parametrize("function, successes", [("fsync", 2), ("replace", 1), ("replace", 3)])
def test_a_failed_write_changes_nothing(folder, tmp_path, monkeypatch, function, successes):
    before, real = contents(folder), getattr(os, function)
    (empty := tmp_path / "empty").mkdir()
    export(tmp_path / "warm", 9)  # the cache renames files too
    for place in folder, empty, *[tmp_path / "new"] * (function == "fsync"):
        calls = iter(range(100))

        def failing(*args, calls=calls):
            if next(calls) == successes:
                raise OSError(28, "No space left on device")
            return real(*args)

        monkeypatch.setattr(os, function, failing)
        with pytest.raises(pytile.ExportError, match="No space left"):
            export(place, 9)
    assert (contents(folder), contents(empty), sorted(os.listdir(tmp_path))) == (before, {}, ["add", "empty", "warm"])


def test_bad_requests(folder, tmp_path, monkeypatch):
    @pytile.kernel
    def sized(x: T.Tensor((T.dynamic("n"),), "int8")):
        with T.Kernel(1, threads=32):
            T.copy(x, T.alloc_shared(x.shape, "int8"))

    new, loaded = tmp_path / "new", pytile.load_export(folder)
    for message, attempt in {
        "call its compile method": lambda: pytile.export(sized, new),
        "has a T.dynamic extent": lambda: pytile.export(sized.compile(), new),
        "copy its folder instead": lambda: pytile.export(loaded, new),
        "given by its path": lambda: export(None),
        "begins names in C": lambda: export(new, name="a b"),
        "unknown architecture 'sm_1'": lambda: export(new, arch=["sm_80", "sm_1"]),
        "`arch` is empty": lambda: export(new, arch=[]),
        "`arch` must be a string or a list": lambda: export(new, arch=90),
        "`variants` has 'odd'": lambda: export(new, variants="odd"),
        "no source, remarks or costs": loaded.explain,
    }.items():
        with pytest.raises(pytile.Error, match=message):
            attempt()
    monkeypatch.setenv("PYTILE_BACKEND", "interpret")
    with pytest.raises(pytile.BackendError, match="runs only on a GPU"):
        loaded(*[np.zeros(8, "float32")] * 2)
    assert not new.exists()


def test_format_1_keeps_opening(cxx, monkeypatch):
    """The folder is never to be made again. Its cubin is a stand-in, so only the host's side is run."""
    gpu, kernel = Recorder(monkeypatch), pytile.load_export(Path(__file__).with_name("format1"))
    gpu._code[b"stands for a cubin"] = kernel._specialise(target.named("sm_90a"), Variant())
    (x,) = for_python([Tensor(1 << 40, (100, 64), "float16")])
    assert kernel(x, trips=2, scale=3.0).shape == (200,)
    assert gpu.tensor_maps == [(1 << 40, 2, [64, 100], [128], [64, 64], 0)]
    for trip, (launch, _, y, *scalars) in zip(range(2), gpu.take(), strict=True):
        assert (launch.name, launch.grid, launch.block) == ("tiles_kernel", (2, 1, 1), (128, 1, 1))
        assert y == struct.pack("Q", gpu.START) and {struct.pack("i", trip), struct.pack("f", 1.5)} <= set(scalars)
    with pytest.raises(pytile.KernelFault, match='(?s)too many trips.*"tiles.py", line 7'):
        kernel(x, 9, 1.0)
    with pytest.raises(pytile.ArgumentError, match="need 64-bit indices"):
        kernel(*for_python([Tensor(1 << 40, (2**20, 64), "float16")]), 1, 1.0)
