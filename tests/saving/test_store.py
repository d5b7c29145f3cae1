"""The files of saved results."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.attempts import script
from support.site import ROOT

from dask_oarnight.freezing import view
from dask_oarnight.saving.store.results import Store

MISSING = object()


def load(store, key):
    found = store.load(key, {}, lambda stored, attempt: stored == b"rests on")
    return found.value if found else MISSING


def key(number):
    return number.to_bytes(32, "big")


def test_many_results_make_two_files(tmp_path):
    writer = Store(tmp_path, 1)
    for number in range(20_000):
        writer.save(key(number), number, {}, b"rests on")
    assert len(list(tmp_path.iterdir())) == 2
    assert load(Store(tmp_path, 2), key(19_999)) == 19_999


@pytest.mark.parametrize("order", "CF")
def test_a_large_array_is_not_copied(tmp_path, order):
    array = np.ones((4096, 2048), order=order)
    tracemalloc.start()
    try:
        Store(tmp_path, 1).save(key(0), {"weights": array}, {}, b"rests on")
        saving = tracemalloc.get_traced_memory()[1]
        loaded = load(Store(tmp_path, 2), key(0))["weights"]
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 0.1 * array.nbytes
    assert loading < 1.1 * array.nbytes
    assert loaded.flags.writeable
    assert np.array_equal(loaded, array)


@given(st.sampled_from(["data", "index"]), st.floats(0, 0.999), st.booleans())
def test_damage_is_a_miss_and_spares_the_other_entries(tmp_path_factory, suffix, place, truncate):
    directory = tmp_path_factory.mktemp("results")
    writer = Store(directory, 1)
    for number in range(5):
        writer.save(key(number * 10), f"result {number}", {}, b"rests on")
    (path,) = directory.glob(f"*.{suffix}")
    content = bytearray(path.read_bytes())
    position = int(place * len(content))
    content[position] ^= 1
    path.write_bytes(content[:position] if truncate else content)

    reader, damaged = Store(directory, 2), position * 5 // len(content)
    missed = range(damaged, 5 if truncate else damaged + 1)
    expected = [MISSING if number in missed else f"result {number}" for number in range(5)]
    assert [load(reader, key(number * 10)) for number in range(5)] == expected
    reader.save(key(damaged * 10), "again", {}, b"rests on")
    assert load(Store(directory, 3), key(damaged * 10)) == "again"


def test_a_result_that_cannot_be_pickled_spoils_no_other(tmp_path):
    writer = Store(tmp_path, 1)
    with pytest.raises(TypeError):
        writer.save(key(0), [bytes(10**6), (n for n in ())], {}, b"rests on")
    writer.save(key(1), None, {}, b"rests on")
    reader = Store(tmp_path, 2)
    assert (load(reader, key(0)), load(reader, key(1))) == (MISSING, None)


def test_results_with_dependencies_that_were_stored_earlier_are_reused(run, monkeypatch):
    """Their project was the root folder, so only its copy is here."""
    shutil.copytree(ROOT / "tests/fixtures/results-with-receipts", run.folder.results / "saved")
    tree, source = (
        run.folder.code(1) / "tree",
        "def shout(path, times): return open(path).read().upper() * times",
    )
    (tree / "script.py").write_text(source)
    (tree / "input").write_text("a")
    manifest = {"directories": ["/"], "files": {"/script.py": [0, 0], "/input": [0, 0]}}
    (tree.parent / "manifest.json").write_text(json.dumps(manifest))
    monkeypatch.setattr(view, "current", view.View(str(run.folder), 1, former_tree=str(tree)))
    shout = script(source, __file__="/script.py")["shout"]
    run.next()
    assert (run.reuses(shout, Path("/input"), 2), run.result) == (True, "AA")
    (tree / "input").write_text("b")
    with pytest.raises(
        FileNotFoundError
    ):  # It is called, and this process has no hook to lead it to the copy.
        run.call(shout, Path("/input"), 2)
