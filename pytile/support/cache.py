"""The disk cache: named byte strings under a key. A bad disk costs a recompilation, never an error.

An entry is one file, written under a private name and then renamed, so that readers see all of it
or none. Its checksum covers the key as well, so a damaged or misplaced file is simply a miss.
"""

from __future__ import annotations

import hashlib
import os
import struct
import time
from contextlib import suppress
from pathlib import Path

FORMAT = 1
DEFAULT_MAX_BYTES = 512 * 2**20

_MAGIC = b"pytile cache %d\n" % FORMAT
_CHECKSUM_BYTES = 32
_LENGTHS = struct.Struct("<IQ")  # of a part's name and of its data
_SHARDS = 16  # each keeps to its share of the size limit, so that a store lists few files
_PARTIAL = ".partial"
_ABANDONED_SECONDS = 3600
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
_PAUSES = 0.002, 0.01, 0.05, 0.2  # seconds between tries to replace a file


def key(*texts: str) -> str:
    """A key that differs whenever any of the texts does."""
    digest = hashlib.sha256()
    for text in texts:
        data = text.encode("utf-8", "surrogatepass")
        digest.update(b"%d:%b" % (len(data), data))
    return digest.hexdigest()


def load(key: str) -> dict[str, bytes] | None:
    """The parts stored under `key`; None if there are none that can be trusted."""
    path = _path(key)
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            parts = _decode(key, file.read())
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # the least recently used entries are evicted first
    return parts


def store(key: str, parts: dict[str, bytes]) -> None:
    """Keep `parts` under `key`, if the disk and the size limit allow."""
    path, data, room = _path(key), _encode(key, parts), max_bytes() // _SHARDS
    if path is None or len(data) > room:
        return
    with suppress(OSError):
        if path.parent.is_dir():
            _evict(path.parent, room - len(data))
        write(path, data)


def write(path: Path, data: bytes) -> None:
    """Write all of a file or none of it, in folders that only this user can read."""
    for folder in reversed(path.parents[:3]):  # mkdir gives its mode to the last folder alone
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # On Windows, tempfile.mkstemp tries two billion names in a folder whose access list forbids writing.
    partial = path.with_name(os.urandom(8).hex() + _PARTIAL)
    descriptor = os.open(partial, _NEW_FILE, 0o600)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        _replace(partial, path)
    except OSError:
        os.unlink(partial)
        raise


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while either is open, as in a process that is reading it, or in a virus scanner."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    os.replace(source, target)


def directory() -> Path | None:
    """The cache's folder; None if there is no home for it."""
    root = os.environ.get("PYTILE_CACHE_DIR")
    if not root:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pytile")
    if root.startswith("~"):
        root = os.path.expanduser(root)
    return None if root.startswith("~") else Path(root)


def _path(key: str) -> Path | None:
    """Where the entry lives; None if the cache is switched off, or there is no home for it."""
    root = directory()
    return root / f"v{FORMAT}" / key[0] / key if root and max_bytes() else None


def max_bytes() -> int:
    text = os.environ.get("PYTILE_CACHE_MAX_BYTES", "")
    return int(text) if text.isdecimal() else DEFAULT_MAX_BYTES


def _is_private(status: os.stat_result) -> bool:
    """Entries hold machine code, so one that another user could have written is never used."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def _encode(key: str, parts: dict[str, bytes]) -> bytes:
    body = b"".join(_LENGTHS.pack(len(name.encode()), len(data)) + name.encode() + data for name, data in parts.items())
    return _MAGIC + _checksum(key, body) + body


def _decode(key: str, data: bytes) -> dict[str, bytes] | None:
    at = len(_MAGIC) + _CHECKSUM_BYTES
    if data[:at] != _MAGIC + _checksum(key, data[at:]):
        return None
    parts = {}
    while at < len(data):
        name_bytes, data_bytes = _LENGTHS.unpack_from(data, at)
        start = at + _LENGTHS.size + name_bytes
        at = start + data_bytes
        parts[data[start - name_bytes : start].decode()] = data[start:at]
    return parts


def _evict(shard: Path, room: int) -> None:
    """Keep the most recently used entries that fit in `room` bytes; drop what killed writers left."""
    entries = []
    for path in shard.iterdir():
        with suppress(OSError):  # another process may be evicting too
            status = path.stat()
            if path.suffix != _PARTIAL:
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                path.unlink()
