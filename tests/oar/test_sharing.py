"""``share_night``: several runs in one job."""

SCRIPT = """
    import json, os
    from distributed import Client
    import gate, model

    gate.wait_for("go")
    workers = Client().run(lambda: [model.VERSION, os.environ.get("FIRST_ONLY")])
    print(json.dumps(sorted(workers.values())))
    raise SystemExit(model.VERSION == 2)
"""


def test_four_runs_with_different_code_use_one_job(oar, testbed):
    runs = []
    for version, flags, env in (
        (1, ["--nodes", 2, "--walltime", "30m"], {"FIRST_ONLY": "yes"}),
        (2, ["--nodes", 1, "--walltime", "5m"], {}),
        (3, ["--nodes", 2, "--walltime", "5m"], {}),
        (4, ["--nodes", 2, "--walltime", "5m"], {}),
    ):
        oar.write("model.py", f"VERSION = {version}")
        runs.append(oar.submit(SCRIPT, "--share-night", "--cores", 1, *flags, env=env))
    assert "waits to take over job" in oar.status(runs[-1])["reason"]
    oar.write("go")
    outcomes = [oar.finish(run, "FAILED" if run == runs[1] else "COMPLETED") for run in runs]
    testbed.assert_idle()
    assert len({status["attempts"][0]["job_id"] for status in outcomes}) == 1
    assert len(testbed.sql(f"SELECT 1 FROM jobs WHERE job_name ~ '{'|'.join(runs)}'")) == 1
    workers = [worker for run in runs for worker in oar.printed(run)]
    assert list(map(tuple, workers)) == [(1, "yes")] * 2 + [(2, None)] + [(3, None)] * 2 + [(4, None)] * 2


def test_short_runs_of_one_night_need_one_reservation_and_a_larger_one_its_own(oar, testbed):
    flags = ["--share-night", "--reservation", "tomorrow night", "--walltime", "4h"]
    first, *_ = (oar.submit("", *flags, *more) for more in ([], [], [], ["--nodes", 2]))
    assert [run["status"] for run in oar.json("status")] == ["BOOKED", "QUEUED", "QUEUED", "BOOKED"]
    assert oar.oarnight("status", "-v").stderr.count("$ oar") == 1
    assert testbed.job(oar.status(first)["attempts"][0]["job_id"])["walltime"] >= 12 * 3600
