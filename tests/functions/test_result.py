"""A function's value or error in the morning, here and from another site."""

import io
import json
import pickle
import re
import shutil
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import dask
import pytest

from dask_oarnight import OARNightCluster, OARNightError, Run
from dask_oarnight.control import actions
from dask_oarnight.errors import BackendDown, BadInput
from dask_oarnight.freezing.functions import pickling
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.options import config
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.saving.dependencies import code_changes
from dask_oarnight.sites import server, shipment
from dask_oarnight.sites.catalog import open_run
from dask_oarnight.sites.ssh import Frontend

CELL = """
import dataclasses, functools, os, threading, typing

Metres = typing.NewType("Metres", int)

@dataclasses.dataclass
class Point:
    x: Metres
    def size(self): return self.x * FACTOR

class Diverged(Exception):
    def __init__(self, step, loss):
        super().__init__(f"loss {loss} at step {step}")
        self.step = step

@functools.cache
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def measure(point, more=0):
    if os.path.exists("diverge"):
        raise Diverged(3, 1.5)
    assert isinstance(point, Point) and globals()["measure"]
    return Point(point.size() + fibonacci(more))

FACTOR = 2
"""


@pytest.fixture
def away(notebook, monkeypatch, tmp_path):
    """The notebook is on a laptop, and the site's end runs in this process. Gives the link between them."""
    link = SimpleNamespace(is_up=True, most_bytes=None)

    def ask(frontend, op, send=None, receive=None, **arguments):
        if not link.is_up:
            raise BackendDown("Cannot reach nancy.")
        monkeypatch.setattr(
            sys, "stdin", SimpleNamespace(buffer=io.BytesIO(send.read_bytes() if send else b""))
        )
        with dask.config.set({"jobqueue.oarnight.state-directory": None}):
            site = server.Site(str(notebook.cluster.state))
            answer = getattr(site, op)(**json.loads(json.dumps(arguments)))
        monkeypatch.chdir(notebook.directory)
        if receive:
            shipment.pack(site.outgoing, receive)
            receive.truncate(link.most_bytes)
            receive.seek(0)
        return json.loads(json.dumps(answer))

    monkeypatch.setattr(Frontend, "ask", ask)
    notebook.options |= {"site": "nancy", "state_directory": tmp_path / "laptop"}
    with config.dask_config().set({"jobqueue.oarnight.sites": {"nancy": {"ssh": "nancy"}}}):
        yield link


@pytest.fixture(params=["here", "away"])
def user(request, notebook):
    if request.param == "away":
        request.getfixturevalue("away")
    notebook(CELL)
    return notebook


def test_the_value_is_of_the_sessions_own_class_if_it_has_one(user):
    run = user.book("measure", "[Point(4)]", {"more": 10})
    with pytest.raises(TimeoutError):
        run.result(timeout=0)
    user("FACTOR = 100")
    assert user.night(run).result() == user["Point(63)"]
    user.restart()
    user(CELL)
    assert run.result() == user["Point(63)"]
    user.restart()
    assert run.result().size() == 126
    assert "measure(): .result()" in run._repr_html_()


def test_an_error_is_raised_until_a_later_attempt_decides_otherwise(user):
    Path("diverge").touch()
    run = user.night(user.book("measure", "[Point(1)]"))
    with pytest.raises(user["Diverged"], match=r"^loss 1\.5 at step 3$") as caught:
        run.result()
    assert caught.value.step == 3
    run.resume().cancel()
    with pytest.raises(OARNightError, match=r"is CANCELLED, and has no value\. Cancelled by the user"):
        run.result()
    Path("diverge").unlink()
    # After the clean stop has begun, what a function returns may be partial.
    with pytest.raises(OARNightError, match="is TIMED_OUT, and has no value"):
        user.night(run.resume(), "TIMED_OUT").result()
    assert user.night(run.resume()).result().x == 2


def test_a_completed_attempts_value_does_not_outlive_the_next(user):
    run = user.night(user.book("measure", "[Point(1)]"))
    assert run.result().x == 2
    Path("diverge").touch()
    actions.resume(RunFolder(user.cluster.state / "runs" / run.id), actions.Resumption(update_code=True))
    with pytest.raises(user["Diverged"]):
        user.night(run).result()


def test_update_takes_the_function_as_the_notebook_now_defines_it(user, capsys):
    run = user.book("measure", "[Point(4)]")
    user(CELL.replace("self.x * FACTOR", "self.x * FACTOR + 1") + "FACTOR = 10")
    run.update()
    assert "measure() is taken as it is now defined here" in capsys.readouterr().out
    user("del Point")
    with pytest.raises(BadInput, match="arguments need Point"):
        run.update()
    user("__file__ = 'another_script.py'\ndef measure(): pass")
    run.update()
    assert "STAYS AS BOOKED" in capsys.readouterr().out
    assert user.night(run).result().x == 41
    assert [path.name for path in user.cluster.state.glob("work/**/*.pickle")] == []


def test_only_a_changed_function_sets_results_aside(notebook):
    notebook("def train(): return 1")
    folder = RunFolder(notebook.book("train").update().directory)
    notebook("def train(): return 2")
    Run(folder).update()
    first, *later = (Snapshot(folder.code(version)) for version in (1, 2, 3))
    changes = [code_changes.changes(first, each.program, {}, None) for each in later]
    assert changes == [[], ["function train, or what it uses"]]


def test_a_value_comes_home_whole_and_then_needs_no_network(notebook, away):
    run = notebook.night(notebook.book("bytes", "[100_000]"))
    away.most_bytes = 50_000
    with pytest.raises(BackendDown, match="ended early"):
        run.result()
    away.most_bytes = None
    assert run.result() == bytes(100_000)
    away.is_up = False
    assert run.result() == bytes(100_000)


def test_fetch_brings_the_value_and_clean_keeps_it(notebook, away):
    run = notebook.night(notebook.book("abs", "[-3]"))
    control = open_run(RunFolder(run.directory))
    assert ".result()" in next(control.fetch())
    kept = Path(control.remove()[0])
    assert [pickle.loads(path.read_bytes()) for path in kept.rglob("*.pickle")] == [3]


def test_each_lack_of_a_value_is_explained(notebook, monkeypatch):
    notebook(CELL + "def fail(): raise ValueError(threading.Lock())")
    with pytest.raises(OARNightError, match=r"returned, but its value\['guard'\], of type lock"):
        notebook.night(notebook.book("lambda: {'guard': threading.Lock()}")).result()
    with pytest.raises(OARNightError, match="is FAILED, and has no value"):
        notebook.night(notebook.book("fail")).result()
    with monkeypatch.context() as patch:
        run = notebook.book("lambda: lambda: 1")
        patch.setattr(pickling, "PYTHON", "cpython 3.99")
        notebook.night(run)
    with pytest.raises(OARNightError, match=r"does not load here: .* code of cpython 3\.99"):
        run.result()
    with pytest.raises(OARNightError, match="is a script, and only a function has a value"):
        OARNightCluster.book(notebook.cluster.script, **notebook.options).result()


def test_a_value_finds_its_module_after_the_project_is_gone(notebook):
    Path("shapes.py").write_text("class Square: sides = 4")
    notebook("import shapes\nasync def make(): return shapes.Square()")
    run = notebook.night(notebook.book("make"))
    del sys.modules["shapes"], sys.path[0]
    shutil.rmtree(notebook.directory)
    before = list(sys.path)
    assert (run.result().sides, sys.path) == (4, before)


@pytest.mark.long
def test_two_nights_with_real_processes(local):
    """With checkpointed, autosave, an update, the nodes, and a second stage that takes the value."""
    local.write("model.py", "def finish(total): raise KeyError('on purpose')")
    local.write(
        "book.py",
        """
        import sys, time
        from distributed import Client
        from dask_oarnight import OARNightCluster, checkpointed, current_run
        import gate, model

        SEEN = []

        @checkpointed
        def square(x):
            gate.tally("calls", f"square {x}")
            return x * x

        def cube(x):
            gate.tally("calls", f"cube {x}")
            return x**3

        @checkpointed
        def changes_a_global():
            SEEN.append(1)

        def train(size):
            client, run = Client(), current_run()
            total = sum(client.gather(client.map(square, range(size)) + client.map(cube, range(size))))
            changes_a_global()
            if run.attempt == 1:
                run.interrupt("on purpose")
                return "partial"
            places = [client.submit(gate.node, workers=[node], pure=False).result() for node in run.nodes]
            return model.finish(total), places, SEEN

        def report(first):
            return first.result()

        options = {"backend": "local", "reservation": "now", "walltime": "10m", "cores": 1}
        first = OARNightCluster.book(train, [3], nodes=2, max_attempts=2, autosave=True, **options)
        OARNightCluster.book(report, [first], after=first, python=sys.argv[1], **options)
        """,
    )
    local.run("python", "book.py", local.leave_out_dask())
    first, second = (run.id for run in sorted(local.runs(), key=lambda run: run.record.created))
    local.write("book.py", "")
    local.finish(first, "FAILED")
    with pytest.raises(KeyError, match="on purpose") as caught:
        Run(local.folder(first)).result()
    assert "return model.finish(total), places, SEEN" in "".join(traceback.format_exception(caught.value))
    assert "KeyError" in Run(local.folder(first))._repr_html_()

    local.write("model.py", "def finish(total): return total")
    local.oarnight("resume", "--update-code", "--keep-results", first)
    local.finish(second)
    assert Run(local.folder(second)).result() == (14, ["local-1", "local-2"], [1])
    assert sorted(local.lines("calls")) == [f"{name} {x}" for name in ("cube", "square") for x in range(3)]


@pytest.mark.parametrize(
    ("base", "call", "words"),
    [
        ("FileNotFoundError", "super().__init__(2, 'No such set', name)", "[Errno 2] No such set: 'a'"),
        ("ImportError", "super().__init__('no plugin', name=name)", "no plugin"),
        ("UnicodeDecodeError", "super().__init__('ascii', b'x', 0, 1, name)", "'ascii' codec can't decode"),
        ("KeyError", "pass", "('a', 3)"),
    ],
)
def test_an_error_with_a_constructor_of_its_own_is_raised_again(notebook, base, call, words):
    notebook(
        f"class Own({base}):\n    def __init__(self, name, year):\n        {call}\n        self.year = year"
    )
    notebook("def f(): raise Own('a', 3)")
    with pytest.raises(notebook["Own"], match=re.escape(words)) as caught:
        notebook.night(notebook.book("f")).result()
    assert caught.value.year == 3


def test_clean_keeps_a_run_that_a_booked_function_holds(notebook):
    notebook("def one(): return 1\ndef more(run): return run.result() + 1")
    first = vars(sys.modules["__main__"])["first"] = notebook.night(notebook.book("one"))
    second = notebook.book("more", "[first]")
    assert f"run {second.id} has it" in notebook.cluster.oarnight("clean", "--yes", first.id).stderr
    assert notebook.night(second).result() == 2
