"""An export on disk: writing it so that no reader sees half of one, and finding out whether it is whole."""

from __future__ import annotations

import codecs
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytile.aot.manifest import Document
from pytile.errors import ExportError
from pytile.version import VERSION

MANIFEST = "manifest.json"
FORMAT, FORMAT_VERSION = "pytile export", 1
_FILE = re.compile(r"[\w-]+\.(cubin|c|h)", re.ASCII)  # all that a manifest may name
_STAGE = ".pytile-export-"
_LINE = 160  # characters


def path_of(folder: object) -> Path:
    if not isinstance(folder, (str, os.PathLike)) or not (text := os.fsdecode(folder)) or "\0" in text:
        raise ExportError(f"an export's folder is given by its path, not by {folder!r}")
    return Path(text)


def read(folder: Path) -> tuple[Document, dict[str, bytes]]:
    """The manifest and the cubins. The C files are the user's to move or change."""
    if folder.name == MANIFEST and os.path.isfile(folder):
        folder = folder.parent
    document = _manifest(folder)
    if document.get("sha256") != _digest(document):
        raise damaged(folder, f"{MANIFEST} has been changed")
    cubins = {}
    for name in _listed(document):
        if name.endswith(".cubin"):
            cubins[name] = _bytes(folder, name)
            if hashlib.sha256(cubins[name]).hexdigest() != document["files"][name]:
                raise damaged(folder, f"{name} has been changed or cut short")
    return document, cubins


def damaged(folder: object, how: str) -> ExportError:
    return ExportError(f"the export in {folder} is damaged: {how}. Copy it again, or export to a new folder")


def replaceable(folder: Path) -> list[str]:
    """The files of the export that is there, if any. A folder that holds something else is refused."""
    try:
        if not os.path.lexists(folder) or all(name.startswith(_STAGE) for name in os.listdir(folder)):
            return []
        document = _manifest(folder)
        edited = [name for name in _listed(document) if _is_edited(folder / name, document["files"][name])]
    except OSError as error:
        raise _unwritable(folder, error) from None
    except ExportError as error:
        reason = f" ({error.message})" * os.path.lexists(folder / MANIFEST)
        raise ExportError(
            f"{folder} is neither empty nor an export that can be replaced{reason}; choose another folder"
        ) from None
    if edited:
        raise ExportError(f"{folder / edited[0]} has been edited, and would be lost; move it, or choose another folder")
    return [*_listed(document), MANIFEST]


def _is_edited(path: Path, digest: object) -> bool:
    """Of a C file. An editor's line ends and byte-order mark are no change."""
    if path.suffix == ".cubin" or not path.is_file():
        return False
    text = path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return hashlib.sha256(text).hexdigest() != digest


def write(folder: Path, contents: Document, files: Mapping[str, bytes]) -> None:
    """A new folder appears whole. In one that exists, the manifest changes in one step, once its files are there.

    Cubins are named for their contents, so until then the old export stands. The user's own files beside it stay.
    """
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    document = {"format": FORMAT, "version": FORMAT_VERSION, "pytile": VERSION, "sha256": "", "files": digests}
    document |= contents
    document["sha256"] = _digest(document)
    files = {**files, MANIFEST: f"{_text(document)}\n".encode()}
    old, is_new = replaceable(folder), not os.path.lexists(folder)
    for name in files:
        if name not in old and not name.endswith(".cubin") and os.path.lexists(folder / name):
            raise ExportError(f"{folder / name} is not a part of the export there, and would be overwritten; move it")
    stage = (folder.parent if is_new else folder) / f"{_STAGE}{secrets.token_hex(8)}"
    try:
        stage.mkdir(parents=True)
        for name, data in files.items():
            with open(stage / name, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        if is_new:
            os.rename(stage, folder)
        else:
            _move_in(stage, folder, list(files), old)
    except OSError as error:
        raise _unwritable(folder, error) from None
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _move_in(stage: Path, folder: Path, names: list[str], old: list[str]) -> None:
    added = [name for name in names if not os.path.lexists(folder / name)]
    sources = [name for name in names if name not in added and name.endswith((".c", ".h"))]
    for name in sources:
        shutil.copy2(folder / name, stage / f"{name}.old")
    try:
        for name in names:
            os.replace(stage / name, folder / name)
    finally:
        is_undone = (stage / MANIFEST).exists()
        for name in added if is_undone else set(old).difference(names):
            with suppress(OSError):
                os.remove(folder / name)
        for name in sources if is_undone else ():
            with suppress(OSError):
                os.replace(stage / f"{name}.old", folder / name)


def _unwritable(folder: Path, error: OSError) -> ExportError:
    return ExportError(f"the export cannot be written to {folder}: {error.strerror or error}")


def _manifest(folder: Path) -> Document:
    if not os.path.lexists(folder / MANIFEST):
        lack = f"it has no {MANIFEST}" if os.path.isdir(folder) else "there is no such folder"
        raise ExportError(f"{folder} is not an export: {lack}")
    try:
        document = json.loads(_bytes(folder, MANIFEST), parse_float=_number)  # it knows byte-order marks and UTF-16
    except (ValueError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST} is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ExportError(f"{folder} is not an export: its {MANIFEST} is not one of pytile's")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise damaged(folder, f"{MANIFEST} has the version {version!r}")
    if version > FORMAT_VERSION:
        raise ExportError(
            f"the export in {folder} has format {version}, from pytile {document.get('pytile')}, and pytile {VERSION} "
            f"reads format {FORMAT_VERSION}. Upgrade pytile, or export the kernel with this one"
        )
    return document


def _number(text: str) -> float:
    """To JSON, 1.0 is 1."""
    return int(value) if (value := float(text)).is_integer() else value


def _listed(document: Document) -> list[str]:
    files = document.get("files")
    return [name for name in files if _FILE.fullmatch(name)] if isinstance(files, dict) else []


def _bytes(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except FileNotFoundError:
        raise damaged(folder, f"{name} is missing") from None
    except OSError as error:
        raise ExportError(f"{folder / name} cannot be read: {error.strerror}") from None


def _digest(document: Document) -> str:
    """Of what the manifest says, however it is laid out."""
    rest = {key: value for key, value in document.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _text(value: Any, indent: str = "") -> str:
    """JSON in which whatever fits a line has just one."""
    if len(flat := json.dumps(value)) + len(indent) <= _LINE or not isinstance(value, (dict, list)):
        return flat
    inner = indent + " "
    if isinstance(value, dict):
        items = [f"{inner}{json.dumps(key)}: {_text(item, inner)}" for key, item in value.items()]
    else:
        items = [inner + _text(item, inner) for item in value]
    return "\n".join([flat[0], ",\n".join(items), indent + flat[-1]])
