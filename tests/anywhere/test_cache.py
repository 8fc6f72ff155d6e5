import pytest
from helpers import python

from gemmery.runtime import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "_entries", {})
    return tmp_path / "gemmery" / "kernels"


def fetch_as_a_new_process(inputs, content):
    cache._entries.clear()
    return cache.fetch(inputs, lambda: content)


def test_an_entry_is_found_by_its_inputs():
    assert fetch_as_a_new_process(("source", 1), b"first") == b"first"
    assert fetch_as_a_new_process(("source", 1), b"second") == b"first"
    assert fetch_as_a_new_process(("source", 2), b"third") == b"third"


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: b"",
        lambda x: x[:20],
        lambda x: x[:-1],
        lambda x: x[:-1] + b"?",
        lambda x: x.replace(b"kernel 1", b"kernel 9"),
    ],
)
def test_a_damaged_entry_is_replaced(damage, folder):
    fetch_as_a_new_process(("source",), b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert fetch_as_a_new_process(("source",), b"second") == b"second"
    assert fetch_as_a_new_process(("source",), b"third") == b"second"


def test_a_folder_that_cannot_be_written_costs_one_compilation_a_process(folder):
    folder.parent.touch()
    assert cache.fetch(("source",), lambda: b"first") == b"first"
    assert cache.fetch(("source",), lambda: b"second") == b"first"


def test_a_failed_compilation_leaves_nothing(folder):
    with pytest.raises(ZeroDivisionError):
        cache.fetch(("source",), lambda: 1 / 0)
    assert not folder.exists()


RACE = """
import multiprocessing
from gemmery.runtime import cache

def work(_):
    return all(cache.fetch((i,), lambda: bytes([i]) * 500_000) == bytes([i]) * 500_000 for i in range(40))

with multiprocessing.get_context("fork").Pool(4) as pool:
    assert all(pool.map(work, range(4)))
"""


def test_processes_may_write_the_same_entries_at_once(folder):
    done = python("-c", RACE)
    assert done.returncode == 0, done.stderr
    assert len(list(folder.iterdir())) == 40
    assert all(fetch_as_a_new_process((i,), b"") == bytes([i]) * 500_000 for i in range(40))
