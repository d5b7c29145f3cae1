"""Results that the first release's code saved are found, unless another call could have had their key."""

import importlib.util
import sys
import types
from pathlib import Path

import pytest
from support.site import ROOT

SCRIPT = """
import collections, dataclasses, datetime, decimal, enum, functools, logging, re, threading, typing
from pathlib import Path
import numpy as np, pandas as pd
from dask_oarnight import checkpointed, current_run

TABLE, INPUT, LOCK, LOG = {"rate": [1, 2]}, Path("data/input"), threading.Lock(), logging.getLogger("x")
Pair = collections.namedtuple("Pair", "a b")

class Colour(enum.Enum):
    RED = 1

@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    tags: tuple = dataclasses.field(default_factory=tuple)

class Model:
    __tablename__ = "models"
    def __init__(self): self.weights = np.ones(3)
    def predict(self, x): return x

class Compact(Model):
    def __getstate__(self): return {}

def same(*args, **kwargs): return args
def rate(): return TABLE["rate"], LOCK, LOG
def reads_globals(): return bool((rate, TABLE, current_run))
def reads_file(): return INPUT.read_text()
def scaler(factor): return lambda x=2: x * factor
def local_class():
    class Local:
        size = 3
    return Local()

@functools.lru_cache
def cached(x): return x

@checkpointed
def inner(x): return x

def nested(x): return bool((inner, cached))
"""
FOUND = [
    "same, 1, 2.5, 'é', b'x', None, (True,), {'k': {1, 2}}, 3j, range(3), slice(2)",
    "same, np.arange(6).reshape(2, 3).T, np.float32(1), np.array(['a'], object), np.ma.masked_equal([1, 2], 1)",
    "same, pd.DataFrame({'a': [1, 2], 'b': ['x', 'y']}), pd.Series([1.0]), pd.Timestamp(0)",
    "same, datetime.date(2027, 1, 1), decimal.Decimal(1), re.compile('a'), collections.Counter('aab')",
    "same, Point(1), Colour.RED, Pair(1, 2), {Point(1), Point(2)}",
    "same, TABLE, TABLE, [TABLE] * 3",
    "same, INPUT, Path('data'), Path('absent'), 'data/input'",
    "same, np.mean, np.sin, abs, float, pd.read_csv, pd.DataFrame",
    "len, [local_class(), Model()]",
    "Model().predict, 1",
    "functools.partial(same, 1), 2",
    "scaler(3),",
    "lambda: TABLE,",
    "reads_globals,",
    "reads_file,",
    "nested, 1",
]
AMBIGUOUS = [
    "functools.update_wrapper(functools.partial(same, 2), same),",
    "str, enum.Enum('Cfg', {'LR': 0.1}).LR",
    "str, type('Row', (), {'__tablename__': 'a'})",
    "str, type('Data', (), {'__module__': 'types', 'x': 0})",
    "bool, Compact()",
    "bool, np.random.default_rng(0)",
]


def released(name):
    spec = importlib.util.spec_from_file_location(
        f"dask_oarnight.night.{name}", ROOT / f"tests/fixtures/first-release/{name}.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def call_of(run, monkeypatch):
    """Evaluates a call in a new run of the frozen script."""
    run.script.write_text(SCRIPT)
    seen = run.freeze(monkeypatch)
    Path("data").mkdir()
    Path("data/input").write_text("old")

    def call_of(source, in_the_copy=False):
        main = types.ModuleType("__main__")
        main.__file__ = (seen.tree if in_the_copy else "") + str(run.script)
        monkeypatch.setitem(sys.modules, "__main__", main)
        exec(compile(SCRIPT, main.__file__, "exec"), vars(main))
        return eval(source, vars(main))

    return call_of


@pytest.fixture
def save(run, call_of, monkeypatch):
    keys, results = released("fingerprint"), released("results")
    store = results.Results(run.folder.results / "saved", "1-node")

    def save(source):
        function, *args = call_of(source, in_the_copy=True)
        fingerprint = keys.Fingerprint(f"{run.folder.path}/code/")
        fingerprint.add_call(function, tuple(args), {})
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, results.__name__, results)
            store.save(fingerprint.key(fingerprint.file_states()), function(*args), fingerprint.classes)

    return save


needs_its_python = pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="The first release saved no dataclass there"
)


@needs_its_python
def test_all_but_the_ambiguous_are_found(run, call_of, save):
    for source in FOUND + AMBIGUOUS:
        save(source)
    run.next()
    assert [source for source in FOUND + AMBIGUOUS if run.reuses(*call_of(source))] == FOUND
    assert run.notes == []


@needs_its_python
def test_a_result_gets_todays_classes(run, call_of, save):
    save("same, Point(1)")
    run.next()
    function, point = call_of("same, Point(1)")
    assert (run.reuses(function, point), run.result) == (True, (point,))


@pytest.mark.parametrize("source", ["reads_file,", "same, INPUT", "same, Path('data')", "same, 'data/input'"])
def test_a_file_that_has_changed_since_voids_it(run, call_of, save, source):
    save(source)
    run.next(by_day=lambda: Path("data/input").write_text("new"))
    assert not run.reuses(*call_of(source))
