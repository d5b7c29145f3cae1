"""What a key leaves out, and calls that change what they are given."""

import abc
import copy
import dataclasses
import enum
import functools
import os
import pickle
import random
import sys
import threading

import cloudpickle
import dask.utils
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
import xarray as xr
from support.attempts import script

from dask_oarnight import checkpointed
from dask_oarnight.saving.keys import generators
from dask_oarnight.saving.keys.fingerprint import Fingerprint


def key(*args):
    return Fingerprint(len, args, {}).key


def shipped(value):
    return pickle.loads(cloudpickle.dumps(value))


@pytest.mark.parametrize(
    "make",
    [
        threading.Lock,
        threading.RLock,
        dask.utils.SerializableLock,
        xr.backends.locks.SerializableLock,
        lambda: xr.backends.locks.CombinedLock([threading.Lock(), xr.backends.locks.SerializableLock()]),
        lambda: os.environ,
        lambda: sys.stderr,
        lambda: random.gauss,
        lambda: np.random.normal,
        lambda: scipy.stats.norm,
        lambda: dataclasses.make_dataclass("Data", [("x", object, Anonymous())]),
    ],
)
def test_the_state_of_the_process_is_left_out(make, monkeypatch):
    first = make()
    before = key(first)
    monkeypatch.setenv("OTHER", "1")
    random.random(), np.random.rand()
    assert key(make()) == before


class Anonymous:
    pass


def test_a_log_that_is_open_counts_by_its_name_and_no_other_open_file_is_hashed(tmp_path):
    with (
        open(tmp_path / "a", "a") as log,
        open(tmp_path / "b", "a") as other,
        open(tmp_path / "c", "w") as output,
    ):
        before = key(log)
        log.write("more")
        assert key(log) == before != key(other)
        with pytest.raises(TypeError):
            key(output)


def test_what_python_notes_in_a_class_as_it_is_used_is_left_out():
    class Shape(abc.ABC):
        @abc.abstractmethod
        def area(self): ...

    class Square(Shape):
        __slots__ = ("side",)

        def area(self): ...

    mode, vectorized = enum.Flag("Mode", "A B C"), np.vectorize(abs, otypes=[int])
    before = key(Square, mode, vectorized)
    (
        copy.copy(Square()),
        isinstance(1, Shape),
        Square.__annotations__,
        mode.A | mode.B,
        ~mode.A,
        vectorized([1]),
    )
    assert key(Square, mode, vectorized) == before


def test_what_pydantic_and_numba_compile_is_left_out():
    def model(default):
        derived = [
            "core_schema",
            "decorators",
            "parent_namespace",
            "serializer",
            "setattr_handlers",
            "validator",
        ]
        members = {f"__pydantic_{name}__": os.urandom(8) for name in derived}
        return type("Model", (), members | {"__signature__": os.urandom(8), "__pydantic_fields__": default})

    dispatcher = type("CPUDispatcher", (), {"__module__": "numba.core.registry"})

    def jitted(function, **options):
        made = dispatcher()
        vars(made).update(py_func=function, targetoptions=options, locals={}, uuid=os.urandom(8))
        return made

    assert key(model(1)) == key(model(1)) != key(model(2))
    assert key(jitted(abs)) == key(jitted(abs))
    assert len({key(jitted(abs)), key(jitted(len)), key(jitted(abs, fastmath=True))}) == 3


def test_a_wrapper_counts_as_its_function_wherever_it_was_made():
    function = script("def f(): return 1")["f"]
    assert key(checkpointed(function)) == key(shipped(checkpointed(function)))


@pytest.fixture
def global_generators(monkeypatch):
    generators.mark_copies()
    python, numpy = random.getstate(), np.random.get_state()
    random.setstate(generators._first_state)
    np.random.set_bit_generator(np.random.MT19937())
    yield
    random.setstate(python), np.random.set_state(numpy)


DRAWS = [
    "from random import gauss\nf = lambda: gauss(0, 1)",
    "from numpy.random import normal\nf = lambda: normal()",
    "from scipy.stats import norm\nf = lambda: norm.rvs()",
    "from scipy.stats import norm\nf = lambda law=norm(0, 1): law.rvs()",
]


@pytest.mark.parametrize("source", DRAWS)
def test_a_tasks_copy_of_a_global_generator_matters_only_by_the_scripts_seed(run, global_generators, source):
    function = script(source)["f"]
    run.call(shipped(shipped(function)))
    run.next()
    random.getrandbits(10**6), np.random.rand(1000)
    assert run.reuses(shipped(shipped(function)))
    for seed in (1, 2):
        random.seed(seed), np.random.seed(seed)
        assert run.call(shipped(function)) == function()
    assert run.notes == []


def test_a_seed_does_not_matter_to_a_call_that_draws_nothing(run, global_generators):
    np.random.seed(1)
    run.call(shipped(scipy.stats.norm(0, 1)).pdf, 0)
    run.next()
    np.random.seed(2)
    assert run.reuses(shipped(scipy.stats.norm(0, 1)).pdf, 0)


def test_the_users_own_generators_count(global_generators):
    for kind in (random.Random, np.random.RandomState):
        assert key(shipped(kind(1))) == key(kind(1)) != key(kind(2))


def test_a_lazy_dataset_is_reused_until_its_file_changes(run):
    def write(value):
        xr.Dataset({"x": ("t", [value, 2.0]), "y": ("t", [0, 0])}).to_netcdf("data.nc", engine="scipy")

    def reuses(function):
        with xr.open_dataset("data.nc", engine="scipy") as dataset:
            return run.reuses(function, shipped(dataset))

    def spoil(dataset):
        dataset.x.values[0] = 7

    totals = [lambda data: float(data.x.values.sum()), lambda data: float(data.load().x.sum())]
    write(1.0)
    assert [reuses(total) for total in totals] == [False, False]
    assert run.notes == []
    reuses(spoil)
    run.next()
    assert [reuses(total) for total in (*totals, spoil)] == [True, True, False]
    run.next(by_day=lambda: write(5.0))
    assert (reuses(totals[0]), run.result) == (False, 7.0)


def test_a_call_that_draws_from_its_argument_is_not_saved(run):
    def draw(rng):
        return int(rng.integers(1000))

    for _ in range(2):
        rng = np.random.default_rng(0)
        assert [run.call(draw, rng) for _ in range(4)] == [850, 636, 511, 269]
        run.next()
    assert "draw are not saved: it changes its argument rng, so it is not pure" in run.notes[0]


@pytest.mark.parametrize(
    "source",
    [
        "todo = [1, 2, 3]\nf = lambda: todo.pop(0)",
        "n = 0\ndef f():\n global n\n n += 1\n return n",
        "def make(n):\n def f():\n  nonlocal n\n  n += 1\n  return n\n return f\nf = make(0)",
        "class C:\n n = 0\ndef f():\n C.n += 1\n return C.n",
        "class C:\n _n = 0\n def f(self):\n  self._n += 1\n  return self._n\nf = C().f",
        "import numpy\ndef f(total=numpy.zeros(1)):\n total += 1\n return total[0]",
    ],
)
def test_nor_is_a_call_that_changes_anything_else_in_its_key(run, source):
    for _ in range(2):
        function = script(source)["f"]
        assert [run.call(function) for _ in range(3)] == [1, 2, 3]
        run.next()
    assert "so it is not pure" in run.notes[0]


def test_a_task_may_change_its_own_copy_of_a_global(run):
    source = "todo = [1, 2]\nf = lambda: todo.pop(0)"
    for _ in range(2):
        assert run.saver.call(script(source)["f"], (), {}, is_task=True) == 1
        reused = run.saver.log.reused
        run.next()
    assert (reused, run.notes) == (1, [])
    function = script(source)["f"]
    assert [run.call(function), run.call(function)] == [1, 2]


class Lazy:
    @functools.cached_property
    def total(self):
        return 3


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (lambda lazy: lazy.total, Lazy),
        (lambda matrix: matrix.has_sorted_indices, lambda: scipy.sparse.csr_matrix(([1], [0], [0, 1]))),
        (lambda frame: frame.groupby("a").b.sum().loc[1], lambda: pd.DataFrame({"a": [1, 1], "b": [2.0, 3]})),
    ],
)
def test_filling_a_cache_is_no_change(run, function, make):
    run.call(function, make())
    run.next()
    assert run.reuses(function, make())
