"""Inside the run, the cluster object is a full Dask cluster."""

import json
import socket
from pathlib import Path

import pytest
from support.site import until

from dask_oarnight.transport import tls


@pytest.mark.long
@pytest.mark.meets_dependencies
def test_scaling_adapting_and_attaching_again(local):
    script = """
        import asyncio, json, time
        from distributed import Client, wait
        from dask_oarnight import OARNightCluster, OARNightError
        import gate

        def settle(client, number):
            while len(client.nthreads()) != number:
                time.sleep(0.05)

        def work(number):
            gate.tally("ran", number)
            return number

        seen = {}
        with OARNightCluster(walltime="3h") as cluster, Client(cluster) as client:
            seen["at first"] = len(client.nthreads())
            while len(cluster.scheduler.workers) < 4:
                time.sleep(0.05)
            seen["jobs"] = list(cluster.workers)
            seen["names"] = {worker.name for worker in cluster.scheduler.workers.values()} == cluster.plan
            seen["lacks"] = [name for name in dir(cluster) if name[0] != "_" and not hasattr(cluster, name)]
            seen["pinned"] = client.submit(gate.node, workers=["local-2"]).result()
            futures = client.map(work, range(40))
            wait(futures)
            cluster.scale(jobs=1)
            settle(client, 2)
            seen["kept"] = sum(client.gather(futures))
            del futures
            cluster.scale(3)
            client.wait_for_workers(3)
            seen["logs"] = len(cluster.get_logs())
            cluster.adapt(minimum=0, interval="100ms")
            settle(client, 0)
            seen["adapted"] = client.submit(abs, -5).result()
            client.shutdown()

        async def again():
            async with OARNightCluster(asynchronous=True) as cluster, Client(cluster, asynchronous=True) as client:
                seen["again"] = len(await client.nthreads())
                await cluster.scale(4)
                seen["async"] = await client.submit(abs, -6)

        asyncio.run(again())
        try:
            OARNightCluster.book(__file__)
        except OARNightError as error:
            seen["book"] = "cannot book another" in str(error)
        print(json.dumps(seen))
    """
    run = local.submit(script, "--nodes", 2, "--processes", 2)
    status = local.finish(run)
    assert local.printed(run) == {
        "at first": 4,
        "jobs": ["local-1", "local-2"],
        "names": True,
        "lacks": [],
        "pinned": "local-2",
        "kept": 780,
        "logs": 5,
        "adapted": 5,
        "again": 4,
        "async": 6,
        "book": True,
    }
    assert len(local.lines("ran")) == 40
    assert "asks for another walltime" in " ".join(status["warnings"])


def test_dask_settings_of_the_afternoon_reach_scheduler_and_workers(local):
    script = """
        import dask, json, resource
        from distributed import Client
        from dask_oarnight import OARNightCluster

        dask.config.set({"distributed.scheduler.allowed-failures": 9, "distributed.worker.memory.target": 0.5})
        options = dict(security=False, nanny=False, scheduler_options={"worker_ttl": "7m", "dashboard": False})
        cluster = OARNightCluster(backend="local", reservation="now", cores=1, wait=True, **options)
        client = Client(cluster)
        print(json.dumps([
            client.run_on_scheduler(lambda dask_scheduler: [dask_scheduler.allowed_failures, dask_scheduler.worker_ttl]),
            client.submit(dask.config.get, "distributed.worker.memory.target").result(),
            cluster.scheduler_address[:3],
            cluster.dashboard_link,
            client.run_on_scheduler(resource.getrlimit, resource.RLIMIT_NOFILE)[0] > 512,
        ]))
        raise SystemExit(4)
    """
    local.write("script.py", script)
    assert (
        '[[9, 420], 0.5, "tcp", "", true]'
        in local.run("sh", "-c", "ulimit -Sn 512; python script.py", code=4).stdout
    )


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param([], id="forked"),
        pytest.param(["--resources", "a=1"], id="command line", marks=pytest.mark.meets_dependencies),
    ],
)
@pytest.mark.long
def test_what_a_site_and_a_dask_jobqueue_script_bring_along(local, tmp_path, arguments):
    local.configure(
        """
        distributed:
          scheduler: {idle-timeout: 10ms}
          nanny: {preload: ["import os; open(os.environ['HOME'] + '/nanny', 'w')"]}
          worker: {preload: slow, preload-argv: [--seconds, "1.5"]}
        """
    )
    preload = """
        import asyncio, click

        @click.command()
        @click.option("--seconds", type=float)
        async def dask_setup(worker, seconds):
            await asyncio.sleep(seconds)
            worker.slept = seconds
    """
    local.write("slow.py", preload)
    local.write("sub/here.txt", "found")
    local.write("blocked")
    disk = tmp_path / ("j" * 80)
    script = f"""
        import json, os, pathlib
        from distributed import Client, get_worker
        from dask_oarnight import OARNightCluster, current_run

        def work():
            scratch = current_run().scratch_directory
            (scratch / "result.txt").write_text("result")
            if {bool(arguments)}:
                (scratch / "blocked").mkdir()
                (scratch / "blocked/kept.txt").write_text("kept")
            return [pathlib.Path("here.txt").read_text(), get_worker().slept, str(scratch)]

        os.chdir("sub")
        cluster = OARNightCluster(
            backend="local", reservation="now", walltime="10m", cores=1, death_timeout=1, stage_out=".",
            worker_extra_args={arguments}, local_directory="$NOWHERE", encryption={not arguments},
            job_script_prologue=["export TMPDIR={disk}", "mkdir -p $TMPDIR"],
            job_script_epilogue=["ls result.txt > $OARNIGHT_SCRATCH/after.txt", "false"],
        )
        print(json.dumps(Client(cluster).submit(work).result()))
    """
    local.write("script.py", script)
    assert "idle-timeout does not apply" in local.run("python", "script.py").stdout
    run = local.runs()[0].id
    warnings = " ".join(local.finish(run)["warnings"])
    found, slept, scratch = local.printed(run)
    assert (found, slept, Path(scratch).parent) == ("found", 1.5, disk)
    assert (local.lines("result.txt"), local.lines("after.txt")) == (["result"], ["result.txt"])
    assert (tmp_path / "home/nanny").exists()
    for words in ("$NOWHERE", "longer than death_timeout", "job_script_epilogue exited with status 1"):
        assert words in warnings
    assert (f"blocked.{run}" in warnings) == bool(local.lines(f"blocked.{run}/kept.txt")) == bool(arguments)


@pytest.mark.long
def test_a_bare_client_a_slow_import_and_a_node_that_is_told_to_end(local):
    local.configure("distributed: {worker: {preload: [slow], multiprocessing-method: spawn}}")
    local.write("slow.py", "import time\ntime.sleep(1.5)")
    local.write("sub/here.txt", "found")
    script = """
        import os, pathlib, signal
        from distributed import Client
        from dask_oarnight import current_run
        import gate

        def work():
            (current_run().scratch_directory / "copy.txt").write_text(pathlib.Path("here.txt").read_text())
            return os.getppid()

        os.chdir("sub")
        os.kill(Client().submit(work, workers=["local-2"]).result(), signal.SIGTERM)
        gate.wait_for("never")
    """
    flags = ["--nodes", 2, "--cores", 1, "--death-timeout", 1, "--stage-out", "*.txt"]
    local.finish(local.submit(script, *flags, "--max-attempts", 1), "INTERRUPTED")
    assert local.lines("copy.txt") == ["found"]


def test_workers_that_cannot_start_fail_the_run_at_once(local):
    run = local.submit(
        "from distributed import Client\nClient()", "--cores", 1, "--worker-extra-args", "--preload nowhere"
    )
    assert "No worker is left" in local.finish(run, "FAILED")["reason"]
    assert "No module named 'nowhere'" in local.oarnight("logs", "--node", "local-1", run).stdout


def test_errors_that_follow_the_task_reach_the_script_and_blame_no_node(local):
    script = """
        import json
        from distributed import Client, wait
        import gate

        def fail(label):
            gate.tally(label, gate.node())
            raise ValueError(label)

        client = Client()
        pinned = client.submit(fail, "pinned", workers=["local-2-0"])
        everywhere = [client.submit(fail, "everywhere", pure=False) for _ in range(20)]
        wait([pinned, *everywhere])
        everywhere[0].result()
    """
    run = local.submit(script, "--nodes", 3, "--retry-elsewhere", 1, "--max-attempts", 3)
    status = local.finish(run, "FAILED")
    assert (status["reason"], len(status["attempts"])) == ("The script failed with ValueError: everywhere", 1)
    assert (local.lines("pinned"), len(local.lines("everywhere"))) == (["local-2"], 40)
    assert not local.folder(run).history().current.node_troubles
    assert "| ValueError: everywhere" in local.oarnight("status", run).stdout
    assert "21 &times; ValueError in fail, line 7" in local.folder(run).report.read_text()
    local.oarnight("wait", run, code=1)


def test_an_unhealthy_node_and_one_that_kills_its_workers_cost_the_script_nothing(local):
    script = """
        import os, time
        from distributed import Client
        import gate

        def work(number):
            if gate.node() == "local-2":
                os._exit(1)
            time.sleep(0.05)
            return number

        client, total = Client(), 0
        while len(client.nthreads()) > 1 or not total or not os.path.exists("retired"):
            total = sum(client.gather(client.map(work, range(30), pure=False)))
        print([total])
    """
    check = 'test $OARNIGHT_NODE != local-3 || { echo "fan stopped"; false; }'
    run = local.submit(script, "--nodes", 3, "--health-check", check)

    def troubles():
        return {node.host: node.reason for node in local.folder(run).history().current.node_troubles}

    until(lambda: len(troubles()) == 2, what=local.account)
    local.write("retired")
    local.finish(run)
    assert local.printed(run) == [435]
    assert "the worker died" in troubles()["local-2"]
    assert troubles()["local-3"] == "its health_check exited with status 1: fan stopped"


def test_with_no_usable_node_the_attempt_ends_at_once(local):
    local.list_gpus(
        "echo 'Unable to determine the device handle for GPU 0000:3B:00.0: GPU is lost.'; exit 15",
    )
    local.leave_out_dask(["scheduler"])
    run = local.submit("from distributed import Client\nClient()", "--gpus", 1)
    assert "GPU is lost" in local.finish(run, "INTERRUPTED")["reason"]


def test_a_scheduler_that_cannot_start_says_why(local):
    local.leave_out_dask(["agent"])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = json.dumps({"port": taken.getsockname()[1]})
        run = local.submit(
            "import gate\ngate.wait_for('never')", "--cores", 1, "--scheduler-options", options
        )
        assert "Address already in use" in local.finish(run, "FAILED")["reason"]


@pytest.mark.long
def test_the_users_own_certificate_and_what_cannot_be_saved_or_called_back(local):
    local.write("own.pem", tls.new_certificate("own"))
    script = """
        import json
        from distributed import Client, Security
        from dask_oarnight import OARNightCluster, checkpointed, current_run
        import gate

        roles = {f"tls_{role}_cert": "own.pem" for role in ("client", "scheduler", "worker")}
        security = Security(tls_ca_file="own.pem", require_encryption=True, **roles)
        cluster = OARNightCluster(backend="local", reservation="now", walltime="5m", cores=1, security=security, wait=True)

        @checkpointed
        def count(numbers):
            return (number for number in numbers)

        def work():
            return [sum(count([1, 2])), sum(count(iter(count([3]))))]

        client = Client(cluster.scheduler_address, security=security)
        print(json.dumps([client.submit(work).result(), "supervise 1" in cluster.job_script()]))
        current_run().on_interrupt(lambda: 1 / 0)
        current_run().interrupt("enough")
        gate.wait_for("never")
    """
    local.write("script.py", script)
    assert "[[3, 3], true]" in local.run("python", "script.py", code=1).stdout
    status = local.status("last")
    assert (status["status"], status["reason"][:29]) == ("INTERRUPTED", "The run asked to stop: enough")
    warnings = " ".join(status["warnings"])
    for words in ("cannot pickle 'generator'", "cannot be hashed", "callback failed with ZeroDivisionError"):
        assert words in warnings
