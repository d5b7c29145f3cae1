"""Different calls never share a key, and equal calls do."""

import collections
import enum
import functools
import threading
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

from dask_oarnight.night.fingerprint import Fingerprint


def key(function, *args, **kwargs):
    fingerprint = Fingerprint("/frozen/")
    fingerprint.add_call(function, args, kwargs)
    return fingerprint.key(fingerprint.file_states())


def script(source, **variables):
    namespace = {"__name__": "__main__", **variables}
    exec(source, namespace)
    return namespace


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


def test_a_file_named_by_a_path_counts_with_its_size_and_date(tmp_path):
    (path := tmp_path / "data").write_text("1")
    before = key(len, [path])
    path.write_text("22")
    assert key(len, [path]) != before


def test_cycles_and_locks_are_fine_and_generators_are_not():
    ring = [threading.Lock()]
    ring.append(ring)
    assert key(len, ring) != key(len, [threading.Lock(), []])
    with pytest.raises(TypeError):
        key(len, (n for n in range(3)))
