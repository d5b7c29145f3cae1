"""``stage_out`` brings home what its patterns name, and says what it could not."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest

from dask_oarnight.night.staging.copies import CopyList
from dask_oarnight.night.staging.patterns import is_named, unmatched_notes
from dask_oarnight.night.staging.scratch import Staging

TOP = {"a.csv", ".hidden", "run[1].txt", "é 'x' $y.json"}
OUT = {"out/b.csv", "out/.c.csv", "out/deep/d.txt"}
ALL = TOP | OUT


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def scratch(tmp_path):
    for name in ALL:
        (tmp_path / "scratch" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "scratch" / name).write_text(name)
    return tmp_path / "scratch"


def staging_of(scratch, node="gros-1"):
    """Each file goes under its own path."""
    placement = SimpleNamespace(
        target=lambda home, relative, _: home / relative, is_superseded=lambda *_: False
    )
    return Staging(scratch, node, placement, CopyList(scratch.parent / "copies", 1, node, scratch.parent))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        *((pattern, ALL) for pattern in (".", "./", "*", "**", "**/*", "./**")),
        *(
            (pattern, OUT)
            for pattern in ("out", "./out", "out/", "out/.", "out//*", "out/**", "*/", "**/out")
        ),
        ("*.csv", {"a.csv"}),
        ("**/*.csv", {"a.csv", "out/b.csv", "out/.c.csv"}),
        ("**.csv", {"a.csv", "out/b.csv", "out/.c.csv"}),
        ("out/**/*.txt", {"out/deep/d.txt"}),
        ("*.{csv,json}", {"a.csv", "é 'x' $y.json"}),
        (".*", {".hidden"}),
        ("run[1].txt", {"run[1].txt"}),
        ("[ab].cs?", {"a.csv"}),
        ("é 'x' $y.json", {"é 'x' $y.json"}),
        ("b.csv", set()),
        ("[", set()),
    ],
)
def test_patterns(scratch, home, pattern, expected):
    staging = staging_of(scratch)
    assert staging.bring_home([pattern], home).notes == []
    assert contents(home) == {name: name for name in expected}
    assert {name for name in ALL if is_named(name, [pattern])} == expected
    assert staging.unmatched([pattern]) == ([] if expected else [pattern])


def test_a_pattern_is_reported_only_if_no_node_matched_it():
    (note,) = unmatched_notes([["log", "*.cvs"], ["*.cvs"]])
    assert "'*.cvs' matched no new file" in note
    assert unmatched_notes([]) == []


@pytest.mark.parametrize("hard_links", [True, False])
def test_files_come_home_without_their_inputs_and_overwrite_nothing(scratch, home, monkeypatch, hard_links):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    (home / "data").mkdir()
    for name, content in {"data/in.txt": "input", "a.csv": "mine"}.items():
        (home / name).write_text(content)
    staging = staging_of(scratch, "gros-1.nancy")
    staging.bring_in([str(home / "data")])
    (scratch / "data/new.txt").write_text("made")
    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
        monkeypatch.setattr(shutil, "copystat", refuse)
    assert not staging.bring_home(["a.csv", "data", "data/*"], home).failures
    assert not staging_of(scratch, "gros-1.nancy").bring_home(["a.csv"], home).failures
    assert contents(home) == {
        "data/in.txt": "input",
        "data/new.txt": "made",
        "a.csv": "mine",
        "a.gros-1.csv": "a.csv",
    }


def test_a_failed_copy_stops_no_other_and_says_where_the_files_are(scratch, home):
    (home / "out").touch()
    delivery = staging_of(scratch).bring_home(["."], home)
    assert contents(home).keys() == TOP | {"out"}
    assert len(delivery.failures) == len(OUT)
    assert "could not write" in delivery.notes[0]
    assert f"kept in {scratch} on gros-1" in delivery.notes[0]


def test_links_empty_folders_and_pipes(scratch, home, tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/huge").write_text("huge")
    (scratch / "new/empty").mkdir(parents=True)
    os.mkfifo(scratch / "new/pipe")
    links = {"best": "../a.csv", "last": "../out/deep", "up": "..", "broken": "gone", "self": "self"}
    for name, destination in (links | {"corpus": tmp_path / "corpus"}).items():
        (scratch / "new" / name).symlink_to(destination)
    delivery = staging_of(scratch).bring_home(["new"], home)
    shutil.move(scratch, moved := tmp_path / "moved")
    assert (delivery.failures, len(delivery.notes)) == ([], 4)
    assert (home / "new/best").read_text() == "a.csv"
    assert (home / "new/last/d.txt").read_text() == "out/deep/d.txt"
    assert (home / "new/empty").is_dir()
    assert {path.name for path in (home / "new").iterdir() if path.is_symlink()} == {
        "up",
        "broken",
        "self",
        "corpus",
    }
    staging_of(moved).bring_home(["new/corpus"], tmp_path / "other")
    assert contents(tmp_path / "other") == {"new/corpus/huge": "huge"}


def test_half_an_input_does_not_come_home(tmp_path, home, monkeypatch):
    def fill_the_disk(source, target):
        target.write_text("half")
        staging.bring_home(["."], home)
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "scratch").mkdir()
    staging = staging_of(tmp_path / "scratch")
    monkeypatch.setattr(shutil, "copy2", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        staging.bring_in([__file__])
    staging.bring_home(["."], home)
    assert contents(home) == {}
