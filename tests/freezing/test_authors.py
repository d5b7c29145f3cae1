"""A frozen file is read as it was booked if a person changed it, and as it is now if a run did."""

import re
import shutil
from pathlib import Path

import pytest
from support.site import until

READ = (
    "import os, gate\ngate.wait_for('go')\nprint(open({0!r}).read() if os.path.exists({0!r}) else 'absent')"
)
BUSY = "import gate\n{0}\ngate.mark('running')\ngate.wait_for('done')"


@pytest.fixture
def site(local):
    local.leave_out_dask()
    local.write("best.yaml", "old")
    return local


def later(site, source, *flags):
    return site.submit(source, *flags, "--reservation", "+1h", name="later.py")


def read_by(site, run):
    site.oarnight("cancel", run)
    site.write("go")
    site.oarnight("resume", "--reservation", "now", run)
    site.finish(run)
    return site.log(run, attempt=2).strip()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("open('best.yaml', 'w').write('new')", "new"),
        ("open('draft', 'w').write('new'); os.replace('draft', 'best.yaml')", "new"),
        ("os.remove('best.yaml')", "absent"),
        ("os.system('echo new >best.yaml')", "new"),
        ("os.system('rm best.yaml')", "absent"),
        ("""subprocess.run([sys.executable, '-c', 'open("best.yaml", "w").write("new")'])""", "new"),
    ],
)
def test_what_another_run_wrote_is_read_as_it_is_now(site, change, expected):
    reader = later(site, READ.format("best.yaml"))
    writer = site.submit(f"import os, subprocess, sys\n{change}")
    site.finish(writer)
    assert site.status(reader)["warnings"] == []
    assert f"run {reader} is to read a file that it wrote" in site.oarnight("clean", "-y", writer).stderr
    assert read_by(site, reader) == expected


def test_a_follower_reads_tonights_value_from_a_sweep(site):
    site.write("best.json", "last week")
    command = "until [ -e go ]; do sleep 0.05; done; printf tonight >best.json"
    sweep = site.json("sweep", *site.flags[:-2], "--cores", 1, "--", command)["id"]
    follower = site.submit(READ.format("best.json"), "--after", sweep)
    site.write("go")
    site.finish(follower)
    assert site.log(follower) == "tonight\n"


def test_a_persons_edit_after_a_runs_is_not_read(site):
    reader = later(site, READ.format("best.yaml"))
    site.finish(site.submit("open('best.yaml', 'w').write('new')"))
    site.write("best.yaml", "edit")
    assert read_by(site, reader) == "old"


@pytest.mark.parametrize("doing", ["", "import os; os.system('true')", "open('best.yaml').read()"])
def test_an_edit_while_a_run_is_at_work_is_a_persons(site, doing):
    reader = later(site, READ.format("best.yaml"))
    busy = site.submit(BUSY.format(doing) + "\nprint(open('best.yaml').read())")
    site.await_file("running")
    site.write("best.yaml", "new")
    site.write("done")
    (warning,) = site.finish(busy)["warnings"]
    assert re.match("Changed since the booking: best.yaml.*other programs may have read the new one", warning)
    assert site.log(busy) == "old\n"
    assert read_by(site, reader) == "old"


def test_what_the_prologue_makes_is_read(site):
    site.write("go")
    run = site.submit(READ.format("best.yaml"), "--job-script-prologue", "printf new >best.yaml")
    site.finish(run)
    assert site.log(run) == "new\n"


def test_two_variants_and_what_is_said_by_day(site):
    """The script is elsewhere, in no project."""
    site.write("../tools/train.py", "import sys\nprint(open('best.yaml').read(), open(sys.argv[1]).read())")
    runs, receipts = [], []
    for number in ("1", "2"):
        site.write("best.yaml", number)
        site.write("../common/extra.toml", number)
        words = ["--reservation", "+1h", "../tools/train.py", "../common/extra.toml"]
        receipts.append(site.oarnight("submit", *site.flags, *words).stdout)
        runs.append(receipts[-1].split()[2])
    advice = rf"Changed since the booking: \S+/extra.toml, best.yaml\. .* oarnight update {runs[0]}"
    assert re.search(f"Run {runs[0]} waits. {advice}", receipts[1])
    assert re.fullmatch(advice, *site.status(runs[0])["warnings"])
    assert site.status(runs[1])["warnings"] == []
    for words in ([], [runs[0]]):
        assert "best.yaml" in site.oarnight("status", *words).stdout
    assert [read_by(site, run) for run in runs] == ["1 1", "2 2"]


def test_update_takes_the_changes_and_an_upgrade_is_named_by_day(site, tmp_path):
    (old := tmp_path / "site-packages/other-1.0.dist-info").mkdir(parents=True)
    site.environment["PYTHONPATH"] = old.parent
    run = later(site, "")
    site.write("later.py", "pass")
    old.rename(old.with_name("other-2.0.dist-info"))
    packages, files = site.status(run)["warnings"]
    assert "other 1.0 -> 2.0" in packages
    assert "later.py" in files
    assert site.json("update", run)["warnings"] == []


def test_a_run_folder_does_not_grow_with_the_data(site):
    def entries():
        run = site.submit("import os\nprint(len(os.listdir('data')))")
        site.finish(run)
        until(lambda: site.folder(run).report.exists())
        return len(list((site.folder(run).path / "code").rglob("*")))

    site.write("data/get.sh")
    few = entries()
    for number in range(90):
        for name in (f"{number}.csv", f"data/{number}.json", f"data/{number}/a.csv"):
            site.write(name)
    assert entries() == few


def test_what_an_earlier_release_wrote_in_the_copy_comes_out_and_is_kept(site):
    source = """
        import pathlib
        from dask_oarnight import current_run
        if current_run().attempt == 1:
            current_run().interrupt("to be continued")
        else:
            print([path.read_text() for path in sorted(pathlib.Path(__file__).parent.glob("out/*"))])
    """
    run = site.submit(source)
    site.finish(run, "INTERRUPTED")
    folder = site.folder(run)
    shutil.rmtree(folder.writes(1))
    old = Path(f"{folder.code(1)}/tree{site.directory}")
    (old / "out").mkdir()
    (old / "data").symlink_to(site.directory / "data")
    for name in ("a", "b"):
        (old / "out" / name).write_text("attempt 1")
    site.write("out/b", "mine")
    site.oarnight("resume", run)
    assert str(old / "out/b") in " ".join(site.finish(run)["warnings"])
    assert site.log(run, attempt=2) == "['attempt 1', 'mine']\n"
    assert "keeping 2 files" in site.oarnight("clean", "--yes", run).stdout
