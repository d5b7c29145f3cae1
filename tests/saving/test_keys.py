"""Different calls never share a key, and equal calls do."""

import collections
import enum
import functools
import json
import os
import subprocess
import sys
import threading
import types
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.attempts import script
from support.look_alikes import grid, keys_of_pairs

from dask_oarnight.saving.keys.fingerprint import Fingerprint


def key(function, *args, **kwargs):
    return Fingerprint(function, args, kwargs).key


def shipped(value):
    return cloudpickle.loads(cloudpickle.dumps(value))


words = st.text("a-:1é", max_size=3) | st.binary(max_size=3)
atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | words
values = st.recursive(
    atoms | st.frozensets(st.integers(0, 3)),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(atoms, inner, max_size=3)
    ),
    max_leaves=6,
)


def described(value):
    if isinstance(value, list | tuple | dict):
        return type(value), tuple(map(described, value.items() if isinstance(value, dict) else value))
    return value if isinstance(value, frozenset) else repr(value)


WAYS_IN = [
    lambda value: key(len, value),
    lambda value: key(len, named=value),
    lambda value: key(functools.partial(max, value)),
    lambda value: key(script("make = lambda x: lambda: x")["make"](value)),
    lambda value: key(script("make = lambda x: lambda y=x: y")["make"](value)),
    lambda value: key(script("read = lambda: DATA\nouter = lambda: read()", DATA=value)["outer"]),
]


@settings(max_examples=150)
@given(st.lists(values, min_size=2, max_size=8))
def test_arguments_closures_defaults_and_globals_share_a_key_only_when_equal(candidates):
    keys = [way(value) for way in WAYS_IN for value in candidates]
    assert len(set(keys)) == len(set(map(described, candidates))) * len(WAYS_IN)
    assert keys == [way(shipped(value)) for way in WAYS_IN for value in candidates]


expressions = st.recursive(
    st.sampled_from(["x", "y", "1", "1.0", "True", "'1'", "x.real", "x.imag", "abs(x)", "len(x)"]),
    lambda inner: (
        st.builds("({} {} x)".format, inner, st.sampled_from(["+", "-", "*", "<", "in"]))
        | st.builds("(lambda: {})".format, inner)
        | st.builds("[{} for _ in y]".format, inner)
    ),
    max_leaves=4,
)


@settings(max_examples=200)
@given(expressions, expressions)
def test_different_code_never_shares_a_key(one, other):
    assume(one != other)
    first, second, again = (script(f"def f(x, y):\n    return {body}")["f"] for body in (one, other, one))
    assert key(first) != key(second)
    assert key(first) == key(again)


@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_an_arrays_key_follows_its_content_and_not_its_layout(array):
    assert key(len, array) == key(len, array.copy(order="F"))
    differs = array.T.shape != array.shape or array.T.tobytes() != array.tobytes()
    assert (key(len, array) != key(len, array.T)) == differs


SQUARE = np.arange(4).reshape(2, 2)
Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclass
class Settings:
    rate: float


def lookalikes():
    return [
        *(0, False, 0.0, -0.0, 0j, "0", b"0", bytearray(b"0"), Decimal(0), np.int64(0), np.float32(0), None),
        *(
            SQUARE,
            SQUARE.T,
            SQUARE.ravel(),
            SQUARE.view("f8"),
            *(np.ma.masked_equal(SQUARE, n) for n in (1, 2)),
        ),
        *(np.array(["a-b", "c"], object), np.array(["a", "b-c"], object)),
        *(pd.Series(["a-b", "c"]), pd.Series(["a", "b-c"]), pd.Categorical(["a", "b"])),
        *(pd.DataFrame(SQUARE), pd.DataFrame(SQUARE.T), pd.DataFrame(SQUARE, index=[1, 0])),
        *(
            {"a": 1, "b": 2},
            {"b": 2, "a": 1},
            collections.defaultdict(int, a=1, b=2),
            collections.OrderedDict(a=1, b=2),
        ),
        *(
            (1, 2),
            [1, 2],
            {1, 2},
            frozenset({1, 2}),
            Point(1, 2),
            range(1, 3),
            slice(1, 3),
            collections.deque([1, 2]),
        ),
        *(Colour.RED, Colour.BLUE, Settings(1), Settings(1.0), date(2027, 1, 1), Path("a")),
        *(
            np.sin,
            np.cos,
            np.mean,
            np.median,
            "ab".upper,
            "cd".upper,
            functools.lru_cache(abs),
            functools.lru_cache(len),
        ),
        *(
            np.random.default_rng(1),
            np.random.default_rng(2),
            np.vectorize(abs),
            np.vectorize(abs, otypes=[int]),
        ),
    ]


def test_values_that_look_alike():
    keys = [key(len, value) for value in lookalikes()]
    assert len(set(keys)) == len(keys)
    assert keys == [key(len, value) for value in lookalikes()]


def test_a_scripts_class_counts_with_its_attributes_and_methods():
    source = "import dataclasses\n@dataclasses.dataclass\nclass A:\n x: int = 0\n scale = {}\n def f(self): return {}"
    one, same, attribute, method = (
        script(source.format(*case))["A"]() for case in ((1, 1), (1, 1), (2, 1), (1, 2))
    )
    assert key(len, one) == key(len, same)
    assert len({key(len, value) for value in (one, attribute, method)}) == 3


def test_cycles_and_locks_are_fine_and_generators_are_not():
    ring = [threading.Lock()]
    ring.append(ring)
    assert key(len, ring) != key(len, [threading.Lock(), []])
    with pytest.raises(TypeError):
        key(len, (n for n in range(3)))


def test_generated_pairs_that_differ_in_one_place_differ_and_another_process_agrees():
    pairs = keys_of_pairs(seed=13, number=400)
    assert [recipe for recipe, one, other in pairs if one == other] == []
    code = "import json, support.look_alikes as l; print(json.dumps(l.keys_of_pairs(13, 400)))"
    environment = os.environ | {"PYTHONHASHSEED": "77", "PYTHONPATH": str(Path(__file__).parents[1])}
    elsewhere = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True)
    assert [
        own[0] for own, other in zip(pairs, json.loads(elsewhere.stdout), strict=True) if own != other
    ] == []


def test_a_wrapper_keeps_its_own_state(run):
    def power(x, n):
        return x**n

    wrappers = [functools.update_wrapper(functools.partial(power, n=n), power) for n in (2, 3, 4)]
    assert [run.call(wrapper, 3) for wrapper in wrappers] == [9, 27, 81]


def test_a_result_gets_the_right_one_of_two_classes_with_one_name(run):
    one, other = (type("Row", (), {"__tablename__": name}) for name in "ab")
    run.call(lambda _, cls: cls(), one, other)
    assert type(run.call(lambda _, cls: cls(), one, other)) is other


@pytest.mark.parametrize("neighbours", [list, set])
def test_each_object_is_hashed_once(neighbours):
    small, large = (Fingerprint(len, [grid(side, neighbours)], {}) for side in (6, 48))
    assert large.size <= small.size * 64
    assert key(len, grid(6, neighbours)) == small.key


def test_sharing_that_doubles_at_each_level_and_a_chain_longer_than_the_stack():
    shared = chain = ()
    for _ in range(5000):
        shared, chain = (shared, shared), [chain]
    assert key(len, shared) != key(len, chain)


def test_two_namespaces_with_one_name_are_told_apart():
    one, other = (script("f = lambda: RATE", RATE=rate)["f"] for rate in (1, 2))
    assert key(len, one, other) != key(len, other, one)


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda: settings.RATE",
        "f = lambda: getattr(settings, 'RA' + 'TE'.upper())",
        "f = lambda module=settings: module.RATE",
        "f = lambda: HOLDER[0].RATE",
    ],
)
def test_what_is_read_from_a_users_module_counts(source, monkeypatch):
    settings = types.ModuleType("settings")
    monkeypatch.setitem(sys.modules, "settings", settings)
    function = script(source, settings=settings, HOLDER=[settings])["f"]
    keys = set()
    for settings.RATE in (1, 2):
        keys.add(key(function))
    assert len(keys) == 2


def test_a_function_whose_content_cannot_be_seen_is_not_saved_and_the_run_says_so(run):
    assert [run.call(np.frompyfunc(lambda x, n=n: x * n, 1, 1), 3) for n in (1, 2)] == [3, 6]
    assert "cannot be hashed" in run.notes[0]


def test_the_encoding_is_pinned():
    """If this changes, results that users have saved are lost."""
    found = key(len, 1, 2.5, "é", b"x", None, (True,), {"k": {1, 2}}, named=[])
    assert found.hex()[:16] == "91a350e1cb723e27"
