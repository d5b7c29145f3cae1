"""``oarnight sacred``, with real Sacred and a real mongod, on the local back end."""

import json
import os
import signal
from collections import Counter
from textwrap import dedent

import psutil
from support.mongo import SECRET
from support.site import until

EXPERIMENT = """
import json, os, random, time
from sacred import Experiment
import gate

ex = Experiment("trial", save_git_info=False)

@ex.config
def config():
    x = 0
    does = "nothing"
    shape = (1, 2)

@ex.named_config
def wide():
    extra = "named"

@ex.automain
def main(x, does, shape, _run):
    again = os.path.exists(f"began-{x}")
    gate.mark(f"began-{x}", os.getpid())
    gate.tally("began", x)
    _run.log_scalar("loss", x)
    if does == "hang" and not again:
        time.sleep(600)
    if does == "meet":
        gate.wait_for("met")
    if does == "fail" and not os.path.exists("mended"):
        raise ValueError("not yet")
    if does == "die" and not again:
        os.kill(os.getpid(), 9)
    if os.environ["OARNIGHT_NODE"] == os.environ.get("BAD_NODE"):
        raise OSError("bad node")
    return ["booked", x, _run.config["seed"]]
"""

ENQUEUE = """
import json, os, sys
from sacred.observers import MongoObserver
from trial import ex

ex.observers.append(MongoObserver(os.environ["URL"], db_name=sys.argv[1]))
for config in json.loads(sys.argv[2]):
    options = {"--queue": True, "--force": True, "--priority": config.pop("priority", None)}
    ex.run(config_updates=config, named_configs=["wide"], options=options)
"""


def enqueue(site, mongod, database, *configs):
    site.write("trial.py", EXPERIMENT)
    site.write("enqueue.py", ENQUEUE)
    site.run("python", "enqueue.py", database.name, json.dumps(configs), env={"URL": mongod.url("")})
    return list(database.runs.find())


def book(site, mongod, database, *flags, **env):
    env["OARNIGHT_MONGO"] = mongod.url(database.name)
    return site.json("sacred", *site.flags, "--cores", 1, *flags, env=env)["id"]


def statuses(database):
    return [entry["status"] for entry in database.runs.find().sort("_id")]


def test_two_runs_drain_one_queue_and_show_no_password(local, mongod, database):
    # The first two keep a run each until both are at work.
    configs = [{"x": x, "does": "meet", "priority": "9"} for x in (0, 1)] + [{"x": x} for x in range(2, 6)]
    queued = enqueue(local, mongod, database, *configs)
    flags = ["sacred", *local.flags, "--cores", 1, "--mongo", mongod.url(database.name)]
    shown = [local.oarnight(*flags, "--dry-run"), local.oarnight(*flags, "-v")]
    assert len(shown[0].stdout.splitlines()) == 6
    book(local, mongod, database)
    local.write("trial.py", EXPERIMENT.replace("booked", "edited"))
    runs = [run.id for run in local.runs()]
    until(lambda: len(local.lines("began")) == 2, what=local.account)
    lines = [" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])]
    assert not [line for line in lines if SECRET in line and database.name in line]
    local.write("met")
    jobs = {run: local.finish(run)["attempts"][0]["job_id"] for run in runs}

    assert Counter(local.lines("began")) == Counter("012345")
    entries = list(database.runs.find())
    assert statuses(database) == ["COMPLETED"] * 6
    for before, after in zip(queued, entries, strict=True):
        assert after["result"] == ["booked", before["config"]["x"], before["config"]["seed"]]
        assert (after["config"], after["meta"]) == (before["config"], before["meta"])
        assert after["experiment"]["base_dir"] == str(local.directory)
        claim = after["oarnight"]
        assert (claim["job_id"], claim["cluster"], claim["node"]) == (jobs[claim["run"]], "local", "local-1")
    assert {entry["oarnight"]["run"] for entry in entries} == set(runs)
    assert database.metrics.count_documents({}) == 6

    shown += [local.oarnight(*words, runs[0]) for words in (["status"], ["status", "--json"], ["logs"])]
    assert SECRET not in "".join(result.stdout + result.stderr for result in shown) + str(entries)
    holders = [path for path in local.state.rglob("*") if not path.is_symlink() and path.is_file()]
    holders = [path for path in holders if SECRET.encode() in path.read_bytes()]
    assert [(path.name, path.stat().st_mode & 0o777) for path in holders] == [("sacred.json", 0o600)] * 2


def test_an_entry_cut_off_by_the_walltime_completes_in_the_next_attempt(local, mongod, database):
    (queued,) = enqueue(local, mongod, database, {"does": "hang"})
    # On a loaded machine, a job may be over before its entry begins. The spare attempts are for that.
    flags = ["--walltime", "40s", "--stop-margin", "10s", "--max-attempts", 5, "--restrict-to", "queued"]
    run = book(local, mongod, database, *flags)
    *earlier, _ = local.finish(run)["attempts"]
    assert {attempt["status"] for attempt in earlier} == {"TIMED_OUT"}
    (entry,) = database.runs.find()
    assert (entry["status"], entry["result"]) == ("COMPLETED", ["booked", 0, queued["config"]["seed"]])
    assert local.lines("began")[:2] == ["0", "0"]
    assert entry["oarnight"]["attempt"] > 1


def test_failed_and_killed_entries_stop_no_other_and_can_be_retried(local, mongod, database):
    configs = [{"x": 0, "does": "fail"}, {"x": 1, "does": "die"}, {"x": 2, "priority": "1"}]
    enqueue(local, mongod, database, *configs)
    run = book(local, mongod, database)
    assert "2 failed entries" in local.finish(run, "FAILED")["reason"]
    assert local.lines("began") == ["2", "0", "1"]
    assert statuses(database) == ["FAILED", "INTERRUPTED", "COMPLETED"]
    assert "not yet" in database.runs.find_one()["fail_trace"][-1]
    local.write("mended")
    local.oarnight("resume", "--failed", run)
    local.finish(run)
    assert local.lines("began")[3:] == ["0", "1"]
    assert statuses(database) == ["COMPLETED"] * 3
    assert "fail_trace" not in database.runs.find_one()


def test_a_killed_jobs_entry_is_taken_up_and_a_bad_node_fails_none(local, mongod, database):
    enqueue(local, mongod, database, {"x": 0, "does": "hang"})
    run = book(local, mongod, database)
    experiment = psutil.Process(int(local.await_file("began-0")))
    supervisor = next(parent for parent in experiment.parents() if "supervise" in parent.cmdline())
    # The driver first: given a moment, it would tidy up.
    for process in [*(p for p in supervisor.children() if "script" in p.cmdline()), supervisor]:
        os.kill(process.pid, signal.SIGKILL)
    until(lambda: local.status(run)["status"] == "INTERRUPTED")
    until(lambda: not experiment.is_running() or experiment.status() == psutil.STATUS_ZOMBIE)
    assert statuses(database) == ["RUNNING"]

    enqueue(local, mongod, database, {"x": 1})
    local.finish(book(local, mongod, database, "--nodes", 2, BAD_NODE="local-2"))
    assert [(e["status"], e["oarnight"]["node"]) for e in database.runs.find()] == [
        ("COMPLETED", "local-1")
    ] * 2
    assert len(local.lines("began")) > 3


def test_experiments_are_found_however_their_file_is_laid_out(local, mongod, database):
    other = mongod.new_database()
    define = """
        import os
        from sacred import Experiment
        from sacred.observers import MongoObserver

        def make(name):
            ex = Experiment(name, save_git_info=False)
            ex.observers.append(MongoObserver(os.environ["URL"], db_name={!r}, collection_prefix={!r}))

            @ex.main
            def main(_run):
                _run.log_scalar("loss", 1)
                return name

            return ex
    """
    usual, prefixed = (dedent(define).format(*place) for place in ((database.name, ""), (other.name, "my")))
    local.write("guarded.py", usual + "if __name__ == '__main__':\n    make('guarded').run_commandline()")
    local.write("bare.py", usual + "make('bare').run(options={'--queue': True})")
    local.write("package/__init__.py")
    local.write("package/names.py", "NAME = 'packaged'")
    ending = "from .names import NAME\nex = make(NAME)\nif __name__ == '__main__':\n    ex.run_commandline()"
    local.write("package/train.py", prefixed + ending)
    for words in (["guarded.py", "--queue"], ["bare.py"], ["-m", "package.train", "--queue"]):
        local.run("python", *words, env={"URL": mongod.url("")})
    names = ["--database", database.name, "--database", f"{other.name}.my_runs"]
    local.finish(book(local, mongod, database, *names, URL=mongod.url("")))
    assert [entry["result"] for entry in database.runs.find()] == ["guarded", "bare"]
    assert [entry["result"] for entry in other.my_runs.find()] == ["packaged"]
    assert other.my_metrics.count_documents({}) == 1
