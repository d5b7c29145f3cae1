"""What is found by day about a function."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from dask_oarnight import OARNightCluster
from dask_oarnight.errors import BadInput
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.runs.folder import RunFolder, own_runs

CELL = """
import functools, threading
LOCK = threading.Lock()

class Holder:
    def __init__(self): self.itself, self.parts = self, {"a": 1, "b": [2, threading.Lock()]}
    def method(self): pass

class Locked:
    def method(self): return LOCK

class Named:
    def __call__(self): pass
    def __reduce__(self): return "named"

named = Named()
named.__qualname__ = "named"

def take(first=None, *more, **others): pass
def ping(): return pong(), helper()
def pong(): return ping()
def helper(): return LOCK
def default(guard=threading.Lock()): pass
def closure(guard): return lambda: guard
def numbers(): yield 1
def needs(x): pass
"""


@pytest.mark.parametrize(
    ("function", "args", "words"),
    [
        ("take", "[LOCK]", "argument first, of type lock, cannot be pickled"),
        ("take", "[1, 2, numbers()]", "argument 3, of type generator"),
        ("take", "[Holder()]", "argument first.parts['b'][1], of type lock"),
        ("take", "[Locked()]", "method()'s global LOCK"),
        ("ping", "[]", "helper()'s global LOCK"),
        ("default", "[]", "default()'s default of guard"),
        ("closure(LOCK)", "[]", "<lambda>()'s variable guard"),
        ("functools.partial(take, key=LOCK)", "[]", "the function.keywords['key']"),
        ("Holder().method", "[]", "the object of method().parts['b'][1]"),
        (
            "lambda: named()",
            "[]",
            "global named, of type Named, cannot be pickled: it is pickled by its name",
        ),
        ("numbers", "[]", "numbers() is a generator"),
        ("needs", "[]", "needs() cannot take these args and kwargs: missing a required argument: 'x'"),
        ("needs", "'text'", "args must be a list of arguments, not a str"),
        ("needs(1)", "[]", "not a NoneType"),
    ],
)
def test_what_the_night_could_not_call_is_refused_by_name(notebook, function, args, words):
    notebook(CELL)
    with pytest.raises(BadInput, match=re.escape(words)):
        notebook.book(function, args)
    assert (own_runs(notebook.cluster.state), notebook.cluster.system.live()) == ([], [])


def test_a_future_and_misplaced_keywords_are_refused(notebook):
    notebook(CELL + "from distributed import Future")
    with pytest.raises(BadInput, match=r"argument rate, of type Future, .* gather it first"):
        notebook.book("take", kwargs={"rate": notebook["Future('key', None)"]})
    with pytest.raises(BadInput, match="kwargs must be a dict"):
        notebook.book("take", kwargs=[1])
    with pytest.raises(BadInput, match="kwargs is for a function"):
        OARNightCluster.book("script.py", kwargs={"rate": 1})
    with pytest.raises(BadInput, match="not both"):
        OARNightCluster.book("script.py", function=print)


def test_mistakes_in_cells_are_warned_of_and_sound_code_is_not(notebook):
    notebook("""
        import dataclasses, os
        from dask_oarnight import OARNightCluster
        SIZE = 3

        @dataclasses.dataclass
        class Model(dict):
            size: int = SIZE
            def fit(self, rate: float = SIZE) -> "Model":
                return super().copy() or os.sep

        def sound(scale):
            def inner():
                nonlocal scale
                try:
                    import optional_thing
                except ImportError:
                    return [Model() for _ in range(scale)]
            return inner

        def wrong_on_purpose():
            import xaray
            OARNightCluster.book(print)
            return Model().fit(), reslt
    """)
    for function, args in (("sound", "[1]"), ("sound(1)", "[]")):
        assert RunFolder(notebook.book(function, args).directory).history().notes == []
    notes = RunFolder(notebook.book("wrong_on_purpose").directory).history().notes
    expected = ["no module named 'xaray'", "after=", "undefined name 'reslt'"]
    assert [words for note, words in zip(notes, expected, strict=True) if words not in note] == []
    assert all(note.startswith("wrong_on_purpose(), or code that it uses: ") for note in notes)


def test_modules_are_frozen_from_wherever_they_were_imported(notebook, tmp_path):
    library = tmp_path / "elsewhere/tools"
    library.mkdir(parents=True)
    (library / "scale.py").write_text("def double(x): return 2 * x")
    notebook(
        f"import sys; sys.path.append({str(library.parent)!r}); from tools.scale import double; sys.path.pop()"
    )
    run = notebook.book("lambda: double(2)")
    frozen = Snapshot(RunFolder(run.directory).code(1))
    assert (run.name, list(frozen.copies)) == ("lambda", [str(library / "scale.py")])
    assert [path for path in run.directory.rglob("*.pickle") if path.stat().st_mode & 0o077] == []

    spec = importlib.util.spec_from_file_location("renamed", library / "scale.py")
    spec.loader.exec_module(sys.modules.setdefault("renamed", importlib.util.module_from_spec(spec)))
    with pytest.raises(BadInput, match=r"module renamed was loaded from .*scale\.py"):
        notebook.book("sys.modules['renamed'].double", "[1]")


def test_bytecode_is_not_sent_to_another_python_but_a_modules_function_is(notebook):
    python = notebook.directory / "python"
    python.write_text("#!/bin/sh\necho cpython 3.99")
    python.chmod(0o755)
    Path("model.py").write_text("def train(x): return x")
    notebook("import model")
    for function, args in (("lambda: 1", "[]"), ("model.train", "[lambda: 1]")):
        with pytest.raises(BadInput, match=r"the night runs cpython 3\.99"):
            notebook.book(function, args, python=python)
    assert notebook.book("model.train", "[1]", python=python).status == "BOOKED"


def test_a_dry_run_names_the_function_and_leaves_nothing(notebook):
    notebook("def train(): pass")
    assert "# function: train\n" in notebook.book("train", dry_run=True).job_script()
    assert not notebook.cluster.state.exists()
