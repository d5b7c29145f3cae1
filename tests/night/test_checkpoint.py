"""``checkpointed``, the clean stop and continuation, with real workers."""

import pytest

from dask_oarnight import OARNightError, checkpointed, current_run

ONE = ["--cores", 1]


def statuses(status):
    return [attempt["status"] for attempt in status["attempts"]]


def test_outside_a_run_it_just_calls():
    calls = []
    assert [checkpointed(calls.append)(1) for _ in range(2)] == [None, None]
    assert (calls, current_run()) == ([1, 1], None)
    with pytest.raises(OARNightError, match="plain function"):
        checkpointed(lambda: (yield))


@pytest.mark.long
@pytest.mark.meets_dependencies
def test_every_way_of_calling_is_reused_by_the_next_attempt(local):
    local.write(
        "library.py",
        "import gate, dask_oarnight\n@dask_oarnight.checkpointed\ndef double(x):\n gate.tally('ran', 0)\n return 2 * x",
    )
    script = """
        import dataclasses, json, pathlib
        import dask, dask.array as da, dask.dataframe as dd, numpy as np, pandas as pd
        from distributed import Client
        from dask_oarnight import checkpointed, current_run
        import gate, library

        @dataclasses.dataclass
        class Point:
            x: int

        @checkpointed
        def same(value):
            gate.tally("ran", 0)
            return value

        @checkpointed
        def fragile():
            gate.tally("raised", 0)
            raise ValueError

        @checkpointed
        def write(path):
            gate.tally("ran", 0)
            return path.write_text("out")

        def scaler(factor):
            return checkpointed(lambda x: gate.tally("ran", 0) or x * factor)

        client = Client()
        square = np.arange(4).reshape(2, 2)
        frame = pd.DataFrame({"a": [1, 2, 3, 4], "b": list("wxyz")})
        results = [
            client.gather(client.map(library.double, [1, 2])),
            client.submit(same, client.submit(library.double, 5)).result(),
            client.submit(same, Point(1)).result() == Point(1),
            [client.submit(same, array, pure=False).result().tolist() for array in (square, square.T)],
            [client.submit(scaler(factor), 1).result() for factor in (2, 3)],
            dask.delayed(same)("lazy").compute(),
            da.arange(4, chunks=2).map_blocks(same).compute().tolist(),
            dd.from_pandas(frame, 2).map_partitions(same).compute().a.tolist(),
            client.submit(write, pathlib.Path("out.txt")).result(),
            repr(client.submit(fragile).exception()),
        ]
        print(json.dumps([results, len(open("ran").readlines())]))
        if current_run().attempt == 1:
            current_run().interrupt("to be continued")
    """
    run = local.submit(script, *ONE, "--max-attempts", 3)
    status = local.finish(run)
    assert (statuses(status), status["warnings"]) == (["INTERRUPTED", "COMPLETED"], [])
    arrays = [[[0, 1], [2, 3]], [[0, 2], [1, 3]]]
    expected = [[2, 4], 10, True, arrays, [2, 3], "lazy", [0, 1, 2, 3], [1, 2, 3, 4], 3, "ValueError()"]
    assert local.printed(run, 1)[0] == expected
    assert local.printed(run, 2) == local.printed(run, 1)
    assert len(local.lines("raised")) == 2
    first, second = (attempt["tasks"] for attempt in status["attempts"])
    assert (first["reused"], second["saved"], second["reused"]) == (0, 0, first["saved"])
    assert f"Results: 0 saved, {first['saved']} reused" in local.oarnight("status", run).stdout

    # Without Matplotlib, the page only lacks its charts.
    local.folder(run).report.unlink()
    local.draw_charts()
    blocked = "import runpy, sys; sys.modules.update(matplotlib=None, numpy=None)\n"
    blocked += "runpy.run_module('dask_oarnight.report', None, '__main__')"
    assert "has no charts" in local.run("python", "-c", blocked, local.folder(run)).stderr
    assert f'<td class="number">{first["saved"]}</td>' in local.folder(run).report.read_text()


@pytest.mark.long
def test_what_is_reused_and_what_is_computed_again_across_real_processes(local):
    script = """
        import json, multiprocessing, threading
        from random import gauss
        from distributed import Client, wait, worker_client
        from scipy import stats
        from dask_oarnight import checkpointed, current_run
        import gate

        run, MEMO = current_run(), {}

        @checkpointed
        def factorial(n):
            gate.tally("ran", n)
            return n * factorial(n - 1) if n else 1

        @checkpointed
        def noisy(law):
            gate.tally("ran", "noisy")
            return MEMO.setdefault("value", gauss(0, 1) + law.rvs())

        @checkpointed
        def output(name):
            gate.tally("ran", name)
            (run.scratch_directory / name).write_text(name)

        def train():
            stop = threading.Event()
            run.on_interrupt(stop.set)
            if run.attempt == 1:
                gate.wait_for("waiting")
                run.interrupt("at epoch 13")
                stop.wait()
            return 13 if stop.is_set() else 100

        @checkpointed
        def from_a_task():
            with worker_client() as client:
                future = client.submit(train, key="train")
                client.publish_dataset(future, name="for the script, however late it asks")
                gate.mark("waiting")
                return future.result()

        @checkpointed
        def from_the_script():
            return Client.current().submit(train, key="train").result()

        with multiprocessing.get_context("fork").Pool(1) as pool:
            found = pool.map(factorial, [2])
        client = Client()
        found += client.gather([client.submit(factorial, 3), client.submit(noisy, stats.norm(0, 1))])
        wait(client.map(output, ["kept.csv", "lost.csv"]))
        if run.attempt == 1:
            (run.scratch_directory / "lost.csv").unlink()
            never = client.map(abs, range(500), workers=["nowhere"])
        waiter = client.submit(from_a_task)
        gate.wait_for("waiting")
        found.append(from_the_script())
        print(json.dumps([*found, waiter.result() if run.attempt == 2 else None]))
    """
    run = local.submit(script, *ONE, "--max-attempts", 2, "--stage-out", "*.csv")
    status = local.finish(run)
    first, second = local.printed(run, 1), local.printed(run, 2)
    assert (first[:2], first[3]) == ([2, 6], 13)
    assert second == [*first[:3], 100, 100]
    assert sorted(local.lines("ran")) == [*"0123", "kept.csv", "lost.csv", "lost.csv", "noisy"]
    assert sorted(path.name for path in local.directory.glob("*.csv")) == ["kept.csv", "lost.csv"]
    assert status["attempts"][0]["tasks"]["total"] == 506
    assert status["attempts"][1]["tasks"] == {"total": 6, "done": 6, "failed": 0, "saved": 3, "reused": 4}
    # The tasks that the first attempt left were cut by its stop, not forgotten.
    assert status["warnings"] == []


BUGGY = """
    import cloudpickle
    from dask_oarnight import checkpointed
    import gate

    @checkpointed
    def work(number):
        gate.tally("ran", number)
        {}
        return open("input.txt").read()

    as_on_a_worker = cloudpickle.loads(cloudpickle.dumps(work))
    print([as_on_a_worker(number) for number in range(3)])
    raise SystemExit(1)
"""


@pytest.mark.long
def test_new_code_or_new_inputs_void_the_results_unless_the_user_vouches(local):
    local.write("input.txt", "old")
    local.leave_out_dask()
    run = local.submit(BUGGY.format("assert number < 2"), *ONE, "--inputs", "input.txt")

    def ran_after(*flags):
        before = len(local.lines("ran"))
        local.oarnight("resume", *flags, run)
        local.finish(run, "FAILED")
        return "".join(local.lines("ran")[before:])

    local.finish(run, "FAILED")
    local.write("script.py", BUGGY.format("pass"))
    assert ran_after("--update-code", "--keep-results") == "2"
    local.write("script.py", BUGGY.format("assert number < 9"))
    assert ran_after("--update-code") == "012"
    local.write("input.txt", "newer")
    assert ran_after("--keep-results") == "012"
    assert "['newer', 'newer', 'newer']" in local.oarnight("logs", "--attempt", 4, run).stdout
    assert "Earlier results are not reused: the inputs changed." in local.status(run)["warnings"]


def test_a_run_stops_after_an_attempt_that_saved_nothing_new(local):
    script = "from dask_oarnight import *\ncheckpointed(abs)(-1)\ncurrent_run().interrupt('stuck')"
    local.leave_out_dask()
    status = local.finish(local.submit(script, *ONE, "--max-attempts", 5), "INTERRUPTED")
    assert statuses(status) == ["INTERRUPTED"] * 2
    assert "saved nothing new" in status["reason"]


@pytest.mark.long
def test_a_script_that_saves_nothing_uses_its_attempts_and_no_more(local):
    script = """
        import threading
        from dask_oarnight import current_run
        import gate

        run, stop = current_run(), threading.Event()
        run.on_interrupt(stop.set)
        stop.wait()
        gate.tally("stopped", (run.attempt, run.time_left.total_seconds(), run.deadline.tzinfo is not None))
    """
    local.leave_out_dask()
    run = local.submit(script, *ONE, "--max-attempts", 2, "--walltime", "16s", "--stop-margin", "8s")
    assert statuses(local.finish(run, "TIMED_OUT")) == ["TIMED_OUT"] * 2
    assert local.lines("stopped") == ["(1, 0.0, True)", "(2, 0.0, True)"]
