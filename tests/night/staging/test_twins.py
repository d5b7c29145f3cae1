"""A file that the run made twice comes home once. Files that only share a name all stay."""

import itertools
import time
from types import SimpleNamespace

import pytest

from dask_oarnight.night.staging import task_log
from dask_oarnight.night.staging.copies import CopyList
from dask_oarnight.night.staging.placement import Placement
from dask_oarnight.night.staging.scratch import Staging
from dask_oarnight.night.staging.task_log import TaskLog
from dask_oarnight.night.staging.twins import Twins
from dask_oarnight.runs.paths import RunPaths


class Night:
    """Real files and their real dates, with no processes."""

    def __init__(self, directory):
        self.directory, self.home = directory, directory / "home"
        self.home.mkdir()
        self.folder = RunPaths(directory / "run")
        self.folder.path.mkdir()
        self.folder.id, self.attempts = "RUN", []
        self.folder.history = lambda: SimpleNamespace(
            attempts=self.attempts, attempt=lambda number: self.attempts[number - 1]
        )
        self.next_attempt()

    def tick(self):
        """A task's start is dated by the coarse clock, which may lag even behind a new file's date."""
        now = time.time()
        while time.clock_gettime(task_log._FILES_CLOCK) <= now:
            time.sleep(0.001)

    def next_attempt(self):
        self.number = len(self.attempts) + 1
        self.attempts.append(
            SimpleNamespace(number=self.number, start=time.time(), node_troubles=[], restarts=[])
        )
        self.stagings, self.workers = {}, {}
        self.tick()

    def scratch(self, node):
        return self.directory / f"scratch-{self.number}-{node}"

    def worker(self, node, is_new=False):
        if is_new or node not in self.workers:
            self.scratch(f"{node}-dask").mkdir(exist_ok=True)
            self.workers[node] = TaskLog(self.scratch(f"{node}-dask"), f"{node}-0", str(self.scratch(node)))
        self.tick()
        return self.workers[node]

    def append(self, node, name, content, task=None, ends=True, seen=""):
        """``seen`` holds the mode in which Python opened it, if it did."""
        if task:
            self.worker(node).begin(task)
        (path := self.scratch(node) / name).parent.mkdir(parents=True, exist_ok=True)
        if seen:
            self.worker(node).note_write(lambda: task, str(path), is_anew=seen == "w")
        with path.open("a") as file:
            file.write(content)
        if task and ends:
            self.worker(node).end(task)
        self.tick()

    def deliver(self, *nodes):
        for node in nodes:
            listed = CopyList(self.folder.copy_lists, self.number, node, self.scratch(f"{node}-dask"))
            new = Staging(self.scratch(node), node, Placement(self.folder, self.number), listed)
            assert not self.stagings.setdefault(node, new).bring_home(["."], self.home).failures

    def settle(self):
        self.notes = list(Twins(self.folder, self.home).settle())
        return {name: content for name, content in contents(self.home).items() if "replaced" not in name}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def night(tmp_path):
    return Night(tmp_path)


@pytest.mark.parametrize(
    ("name", "first", "order"),
    [
        ("out/part.3.csv", "whole", "ab"),
        ("out/deep/seed-3.npy", "wh", "ba"),
        ("seed-3.npy", "another draw", "ab"),
        ("out/seed-3.npy", "another draw", "ba"),
    ],
)
def test_the_second_try_takes_the_place_of_the_first(night, name, first, order):
    night.append("a", name, first, task=("draw", 3), ends=order == "ab")
    night.append("b", name, "whole", task=("draw", 3))
    night.deliver(*order)
    assert night.settle() == {name: "whole"}
    is_kept = not "whole".startswith(first)
    assert contents(night.home / "replaced.RUN") == ({f"{name}.1-a": first} if is_kept else {})
    assert [f"kept as replaced.RUN/{name}.1-a." in note for note in night.notes] == [True] * is_kept


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_node_that_was_cut_off_may_finish_after_its_stand_in(night, order):
    night.attempts[0].node_troubles.append(SimpleNamespace(host="a"))
    night.append("a", "out/only-here", "needed", task="other")
    night.append("b", "out/x", "stand-in", task="x")
    night.append("a", "out/x", "cut off", task="x")
    night.deliver(*order)
    assert night.settle() == {"out/x": "stand-in", "out/only-here": "needed"}


def test_on_another_disk_the_first_try_is_hidden_where_it_is(night, memory_path):
    (night.home / "out").symlink_to(memory_path)
    for node in "ab":
        night.append(node, "out/x.npy", node, task="x")
    night.deliver("a", "b")
    night.settle()
    is_other_disk = memory_path.stat().st_dev != night.home.stat().st_dev
    assert contents(memory_path) == {"x.npy": "b"} | ({".x.npy.1-a": "a"} if is_other_disk else {})


def test_the_last_of_three_tries_stands(night):
    for node in "abc":
        night.append(node, "x", node, task="x")
    night.deliver(*"bac")
    assert night.settle() == {"x": "c"}


@pytest.mark.parametrize("steps", ["a b", "a1 b2", "a1 a2 b2", "a1 b2 b1", "a1 b1 b2", "a1 a b1"])
def test_each_nodes_own_file_stays_even_if_they_are_equal(night, steps):
    """Each step is a node, and the task that adds a row there."""
    for step in steps.split():
        night.append(step[0], "out/log", "row\n", task=step[1:])
    night.deliver("a", "b")
    rows = {name: content.count("row") for name, content in night.settle().items()}
    assert rows == {"out/log": steps.count("a"), "out/log.b": steps.count("b")}
    assert ["That happened to out/log." in note for note in night.notes] == [True]


@pytest.mark.parametrize(("ending", "seen"), [("\n", ""), ("\n", "a"), ("", "a")])
def test_a_task_that_ran_again_beside_those_that_log_takes_no_row_with_it(night, ending, seen):
    night.worker("a").begin("bystander")
    night.append("a", "log", f"one{ending}", task="short", seen=seen)
    night.append("b", "log", f"two{ending}", task="bystander", seen=seen)
    night.deliver("a", "b")
    assert night.settle() == {"log": f"one{ending}", "log.b": f"two{ending}"}


@pytest.mark.parametrize("is_later_attempt", [False, True])
@pytest.mark.parametrize(("seen", "task"), [("w", "same"), ("w", "other"), ("a", "same")])
def test_lines_are_replaced_only_by_the_task_that_wrote_them_anew(night, is_later_attempt, seen, task):
    night.append("a", "out/draw.csv", "1\n", task="same", seen=seen)
    night.deliver("a")
    if is_later_attempt:
        night.next_attempt()
    night.append("b", "out/draw.csv", "2\n", task=task, seen=seen)
    night.deliver("b")
    is_replaced = (seen, task) == ("w", "same")
    assert sorted(night.settle().values()) == (["2\n"] if is_replaced else ["1\n", "2\n"])


def test_a_file_that_a_task_wrote_twice_on_one_node_is_still_its_own(night):
    for node in "aab":
        night.append(node, "x", node, task="x")
    night.deliver("a", "b")
    assert night.settle() == {"x": "b"}


def test_a_killed_task_makes_nothing_once_its_worker_is_replaced(night):
    night.worker("a").begin("killed")
    night.worker("a", is_new=True)
    night.append("a", "log", "later", task="other")
    night.append("b", "log", "again", task="killed")
    night.deliver("a", "b")
    assert night.settle() == {"log": "later", "log.b": "again"}


def test_what_the_script_made_before_a_fix_gives_way(night):
    night.append("a", "x", "wrong", task="old code")
    night.attempts[0].restarts.append(SimpleNamespace(time=time.time()))
    night.tick()
    night.append("b", "x", "right", task="new code")
    night.deliver("a", "b")
    assert night.settle() == {"x": "right"}


def test_without_times_of_birth_only_content_tells(night, monkeypatch):
    monkeypatch.setattr(task_log, "_birth", lambda _: 0)
    for node, ending in (("a", ""), ("b", " and the rest")):
        night.append(node, "half", f"a start{ending}", task="half")
        night.append(node, "other", node, task="other")
    night.deliver("a", "b")
    assert night.settle() == {"half": "a start and the rest", "other": "a", "other.b": "b"}


def test_the_next_attempt_judges_what_a_killed_job_left(night):
    night.append("a", "out/x", "first", task="x")
    night.append("b", "out/x", "second", task="x")
    night.deliver("a", "b")
    night.next_attempt()
    assert night.settle() == {"out/x": "second"}


def test_a_piece_that_is_made_again_replaces_all_earlier_versions(night):
    for node in "ab":
        night.append(node, "out/part.0.csv", node)
    night.deliver("a", "b")
    night.settle()
    night.next_attempt()
    night.append("c", "out/part.0.csv", "c")
    night.deliver("c")
    assert night.settle() == {"out/part.0.csv": "c"}


@pytest.mark.parametrize("folder", ["", "out/"])
def test_the_last_attempts_file_has_the_name_and_the_others_stay(night, folder):
    for content in ("one", "two", "three"):
        night.append("a", f"{folder}model.pt", content)
        night.deliver("a")
        found = night.settle()
        night.next_attempt()
    names = {"model.pt": "three", "model.attempt2.pt": "two", "model.attempt1.pt": "one"}
    assert found == {folder + name: content for name, content in names.items()}


def test_the_users_own_files_and_edits_are_not_touched(night):
    (night.home / "mine").write_text("from before")
    for node, name in itertools.product("ab", ("mine", "edited")):
        night.append(node, name, node, task=name)
    night.deliver("a", "b")
    (night.home / "edited").write_text("by hand")
    assert night.settle() == {"mine": "from before", "mine.b": "b", "edited": "by hand", "edited.b": "b"}


def test_a_file_that_the_epilogue_adds_to_arrives_once(night):
    for content in ("from the script, ", "from the epilogue"):
        night.append("a", "log", content)
        night.deliver("a")
    assert (night.settle(), night.notes) == ({"log": "from the script, from the epilogue"}, [])


def test_a_second_copy_that_cannot_be_listed_is_a_failure(night):
    night.folder.copy_lists.touch()
    for node in "ab":
        night.append(node, "x", node)
    night.deliver("a")
    with pytest.raises(AssertionError, match="File exists"):
        night.deliver("b")
    assert contents(night.home) == {"x": "a"}
