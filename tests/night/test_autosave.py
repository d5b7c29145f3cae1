"""``autosave`` with a real scheduler and workers."""

import os
import re

import pytest
from benchmarks import resuming

SCRIPT = """
    import json, os, threading
    import dask, dask.array as da, joblib, numpy as np
    from distributed import Client, wait, worker_client
    from dask_oarnight import checkpointed, current_run, never_saved
    import gate

    def noted(value, name):
        gate.tally("ran", name)
        print("Printing is no effect.")
        return value

    class Brittle:
        def __reduce__(self):
            return rebuild, (os.environ["OARNIGHT_ATTEMPT"],)

    def rebuild(attempt):
        if os.environ["OARNIGHT_ATTEMPT"] != attempt:
            raise ValueError("no longer loads")
        return Brittle()

    def brittle(value):
        return noted(Brittle(), "brittle"), value

    def nested():
        with worker_client() as client:
            return noted(client.submit(abs, -1).result(), "nested")

    async def coroutine():
        return noted(1, "coroutine")

    def late(values):
        if os.environ["OARNIGHT_ATTEMPT"] == "1":
            current_run().interrupt("the night is over")
        return float(values.sum())

    client, attempt, seen = Client(), current_run().attempt, {}
    blocks = da.ones((4, 4), chunks=(2, 4)).map_blocks(noted, "before shuffle", meta=np.empty((0, 0)))
    seen["shuffle"] = float(blocks.rechunk((4, 2), method="p2p").sum().compute())
    for name, value in (("same data", 1), ("other data", attempt)):
        scattered = client.scatter(np.full(9, value), hash=False)
        seen[name] = int(client.submit(noted, scattered, name).result().sum())
    with joblib.parallel_config(backend="dask"):
        seen["joblib"] = joblib.Parallel(batch_size=attempt + 1)(joblib.delayed(noted)(n, "joblib") for n in range(6))
        try:
            joblib.Parallel()(joblib.delayed(int)(word) for word in ("1", "x"))
        except ValueError:
            seen["joblib's error"] = True
    pair = dask.delayed(brittle)(dask.delayed(noted)(5, "before brittle")).persist()
    seen["brittle"] = dask.delayed(never_saved(lambda pair: pair[1]))(pair).compute()
    others = [client.submit(function) for function in (nested, coroutine)]
    others.append(client.submit(never_saved(noted), 1, "never saved"))
    others.append(client.submit(checkpointed(lambda: noted(os.system("true") + 1, "vouched"))))
    seen["others"] = client.gather(others)
    # Too quick to be worth storing, until the clean stop.
    in_memory = client.submit(np.ones, 10**6)
    wait(in_memory)
    seen["late"] = client.submit(late, np.ones(3)).result()
    if attempt == 1:
        threading.Event().wait()
    print(json.dumps(seen))
"""


@pytest.mark.meets_dependencies
@pytest.mark.long
def test_a_second_attempt_runs_only_what_it_must_and_says_why(local):
    run = local.submit(
        SCRIPT, "--autosave", "--stop-margin", "15s", "--max-attempts", 2, "--cores", 2, "--processes", 1
    )
    status = local.finish(run)

    assert local.printed(run, attempt=2) == {
        "shuffle": 16,
        "same data": 9,
        "other data": 18,
        "joblib": list(range(6)),
        "joblib's error": True,
        "brittle": 5,
        "others": [1, 1, 1, 1],
        "late": 3,
    }
    ran = local.lines("ran")
    assert {name: ran.count(name) for name in ran} == {
        "before shuffle": 2,
        "same data": 1,
        "other data": 2,
        "joblib": 6,
        "before brittle": 1,
        "brittle": 2,
        "nested": 2,
        "coroutine": 2,
        "never saved": 2,
        "vouched": 1,
    }
    first, second = (attempt["tasks"] for attempt in status["attempts"])
    assert first["saved"] > first["reused"] == 0
    assert second["reused"] > 10
    assert "ones" in local.folder(run).autosave_summary(1).not_saved
    assert "ones" not in local.folder(run).autosave_summary(2).not_saved
    assert not local.folder(run).all_autosaved()
    assert not status["warnings"]

    story = local.oarnight("status", run, env={"COLUMNS": "300"}).stdout
    for account in (story, local.folder(run).report.read_text()):
        assert re.search(r"[1-9]\d*% of the work reused, at most 8.0 MB on disk", account)
        assert re.search(r"Not saved: .*noted \(1\).*: it is under never_saved.", account)
        assert "Not saved: nested (1): it uses a client" in account
        assert "Not reused: brittle (1): its saved value cannot be loaded (no longer loads)." in account


@pytest.mark.long
def test_random_scripts_give_what_an_uninterrupted_run_could(local):
    faults, reused = resuming.try_seeds(local, list(range(30)))
    assert faults == {}
    assert reused > 30


@pytest.mark.long
def test_links_to_what_the_script_has_removed_keep_to_the_budget_and_are_counted(local):
    source = """
        import os, pathlib, threading
        from distributed import Client
        from dask_oarnight import current_run

        def write(step):
            return pathlib.Path(f"state-{step}").write_bytes(os.urandom(2 * 10**6))

        client = Client()
        for step in range(10):
            client.submit(write, step).result()
            pathlib.Path(f"state-{step - 1}").unlink(missing_ok=True)
        current_run().interrupt("to look at the store")
        threading.Event().wait()
    """
    run = local.submit(source, "--autosave", "--autosave-budget", "10MB", "--cores", 1)
    local.finish(run, "INTERRUPTED")
    (store,) = local.folder(run).all_autosaved()
    held = sum(path.stat().st_size for path in store.glob("links/*") if path.stat().st_nlink == 1)
    assert 0 < held <= local.folder(run).autosave_summary(1).disk <= 10**7


@pytest.mark.long
def test_results_that_no_attempt_can_reuse_are_no_progress_and_new_code_deletes_none(local):
    source = """
        import random, threading
        from distributed import Client
        from dask_oarnight import current_run

        def fit(split):
            return split

        Client().submit(fit, random.random()).result()
        if current_run().attempt < 3:
            current_run().interrupt("the night is over")
            threading.Event().wait()
        print([len(list(current_run().checkpoint_directory.parent.glob("results/*/autosave/*.journal")))])
    """
    run = local.submit(source, "--autosave", "--max-attempts", 5, "--cores", 1)
    assert len(local.finish(run, "INTERRUPTED")["attempts"]) == 2

    local.write("script.py", source.replace("return split", "return -split"))
    local.oarnight("resume", "--update-code", run)
    local.finish(run)
    assert local.printed(run, attempt=3)[0] >= 2

    receipt = local.oarnight("resume", "--update-code", "--keep-results", "--reservation", "tonight", run)
    assert "autosave freed its values" in receipt.stdout + receipt.stderr
    assert "are kept" not in receipt.stdout + receipt.stderr


@pytest.mark.long
def test_code_that_others_changed_during_an_attempt_is_none_of_that_attempts_work(local):
    package = local.write("../site-packages/installed.py")
    local.environment["PYTHONPATH"] = os.path.realpath(package.parent)
    source = """
        import gate, installed
        from distributed import Client
        from dask_oarnight import current_run

        def work(number):
            gate.tally("ran", number)

        client = Client()
        client.gather(client.map(work, range(2)))
        if current_run().attempt == 1:
            gate.mark("worked")
            gate.wait_for("edited")
            current_run().interrupt("to be continued")
    """
    run = local.submit(source, "--cores", 1, "--autosave")
    local.await_file("worked")
    local.write("script.py", source + "    print('a new last line')")
    # As uv and conda do, for each environment that has the package.
    os.link(package, package.parent.parent / "elsewhere.py")
    local.write("edited")
    local.finish(run, "INTERRUPTED")
    local.oarnight("resume", "--update-code", "--reservation", "now", run)
    local.finish(run)
    assert sorted(local.lines("ran")) == ["0", "1"]
