"""The files of saved results."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_oarnight.night.results import MISSING, Results


def key(number):
    return number.to_bytes(32, "big")


def test_many_results_make_two_files(tmp_path):
    writer = Results(tmp_path, "1")
    for number in range(100_000):
        writer.save(key(number), number, {})
    assert len(list(tmp_path.iterdir())) == 2
    assert Results(tmp_path, "2").load(key(99_999), {}) == 99_999


@pytest.mark.parametrize("order", "CF")
def test_a_large_array_is_not_copied(tmp_path, order):
    array = np.ones((4096, 2048), order=order)
    tracemalloc.start()
    try:
        Results(tmp_path, "1").save(key(0), {"weights": array}, {})
        saving = tracemalloc.get_traced_memory()[1]
        loaded = Results(tmp_path, "2").load(key(0), {})["weights"]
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
    writer = Results(directory, "1")
    for number in range(5):
        writer.save(key(number * 10), f"result {number}", {})
    (path,) = directory.glob(f"*.{suffix}")
    content = bytearray(path.read_bytes())
    position = int(place * len(content))
    content[position] ^= 1
    path.write_bytes(content[:position] if truncate else content)

    reader, damaged = Results(directory, "2"), position * 5 // len(content)
    missed = range(damaged, 5 if truncate else damaged + 1)
    expected = [MISSING if number in missed else f"result {number}" for number in range(5)]
    assert [reader.load(key(number * 10), {}) for number in range(5)] == expected
    reader.save(key(damaged * 10), "again", {})
    assert Results(directory, "3").load(key(damaged * 10), {}) == "again"


def test_a_result_that_cannot_be_pickled_spoils_no_other(tmp_path):
    writer = Results(tmp_path, "1")
    with pytest.raises(TypeError):
        writer.save(key(0), [bytes(10**6), (n for n in ())], {})
    writer.save(key(1), None, {})
    reader = Results(tmp_path, "2")
    assert (reader.load(key(0), {}), reader.load(key(1), {})) == (MISSING, None)
