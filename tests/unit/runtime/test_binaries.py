import pytest

from kernwright.store.binaries import BinaryCache


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"!"])
def test_a_damaged_file_counts_as_missing(tmp_path, damage):
    cache = BinaryCache(tmp_path / "cache")
    cache["key"] = b"program"
    assert cache.get("key") == b"program"
    cache.path("key").write_bytes(damage(cache.path("key").read_bytes()))
    assert cache.get("key") is None


def test_a_file_under_another_key_s_name_counts_as_missing(tmp_path):
    cache = BinaryCache(tmp_path)
    cache["one"] = b"program"
    cache.path("one").rename(cache.path("other"))
    assert cache.get("other") is None
