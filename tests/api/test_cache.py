"""The disk cache gives back exactly what was stored, or nothing."""

import errno
import os
import stat

import pytest
from support import start_python

from pytile.support import cache

PARTS = {"cubin": bytes(range(256)) * 4, "log": b"", "naïve": b"\0\n"}
KEY = cache.key("a kernel")


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_round_trip(cold_cache):
    assert cache.load(KEY) is None
    cache.store(KEY, PARTS)
    assert cache.load(KEY) == PARTS
    assert cache.load(cache.key("another")) is None


def test_keys_keep_their_texts_apart():
    assert len({cache.key("ab", "c"), cache.key("a", "bc"), cache.key("abc"), cache.key("abc", "")}) == 4


def test_every_truncation_and_flipped_byte_is_a_miss(cold_cache):
    cache.store(KEY, {"a": b"0123456789"})
    (path,) = files(cold_cache)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert cache.load(KEY) is None
    cache.store(KEY, PARTS)
    assert cache.load(KEY) == PARTS


def test_an_entry_under_another_key_is_a_miss(cold_cache):
    cache.store(KEY, PARTS)
    (path,) = files(cold_cache)
    other = KEY[0] + cache.key("other")[1:]
    path.rename(path.with_name(other))
    assert cache.load(other) is None


def test_only_the_owner_has_access(cold_cache, posix):
    before = os.umask(0)
    try:
        cache.store(KEY, PARTS)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (cold_cache, *cold_cache.rglob("*"))} == {0o700, 0o600}
    files(cold_cache)[0].chmod(0o666)
    assert cache.load(KEY) is None


def test_a_folder_that_cannot_be_made(cold_cache):
    cold_cache.write_text("a file in the way")
    cache.store(KEY, PARTS)
    assert cache.load(KEY) is None


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("step", ["mkdir", "open", "replace"])
def test_a_full_or_read_only_disk(cold_cache, monkeypatch, code, step):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(cache.Path if step == "mkdir" else os, step, refuse)
        cache.store(KEY, PARTS)
    assert cache.load(KEY) is None
    assert not files(cold_cache)


def test_the_size_limit_evicts_the_least_recently_used(cold_cache, monkeypatch):
    monkeypatch.setenv("PYTILE_CACHE_MAX_BYTES", "100000")
    keys = [cache.key(str(number)) for number in range(400)]
    cache.store(KEY, PARTS)
    for age, key in enumerate(keys):
        cache.store(key, PARTS)
        os.utime(cache._path(key), (age, age))
        assert cache.load(KEY) == PARTS
    assert 50_000 < sum(path.stat().st_size for path in files(cold_cache)) <= 100_000
    assert cache.load(keys[0]) is None
    assert cache.load(keys[-1]) == PARTS


def test_a_limit_of_zero_switches_it_off(cold_cache, monkeypatch):
    monkeypatch.setenv("PYTILE_CACHE_MAX_BYTES", "0")
    cache.store(KEY, PARTS)
    assert not cold_cache.exists()


def test_a_writer_killed_before_the_rename_leaves_no_entry(cold_cache, tmp_path):
    script = """
        import os, sys
        from pytile.support import cache
        os.replace = lambda *paths: os._exit(9)
        cache.store(sys.argv[1], {"cubin": b"half"})
    """
    process = start_python(tmp_path, script, KEY)
    process.communicate()
    assert process.returncode == 9
    assert cache.load(KEY) is None
    (debris,) = files(cold_cache)
    os.utime(debris, (0, 0))
    cache.store(KEY, PARTS)
    assert cache.load(KEY) == PARTS
    assert not debris.exists()
