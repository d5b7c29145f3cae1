"""A batch system's warning, whichever processes of the job get it."""

import signal

import psutil
import pytest

SCRIPT = """
    import os, time
    from distributed import Client
    from dask_oarnight import current_run
    import gate

    def until_the_stop():
        name = f"saved-{gate.node()}"
        current_run().on_interrupt(lambda: gate.mark(name))
        gate.mark(f"waiting-{gate.node()}")
        gate.wait_for(name)

    run = current_run()
    run.on_interrupt(lambda: gate.mark("saved-script"))
    client = Client()
    waits = [client.submit(until_the_stop, workers=node, pure=False) for node in run.nodes]
    gate.mark("supervisor", os.getppid())
    client.gather(waits)
"""


@pytest.mark.parametrize(
    ("is_warned", "number", "flags"),
    [
        (lambda words: "local-2" in words, signal.SIGTERM, []),
        (lambda words: True, signal.SIGTERM, ["--worker-extra-args", "--resources A=1"]),
        (lambda words: "script" in words, signal.SIGUSR2, ["--nodes", 1]),
    ],
    ids=["one node", "all but the supervisor", "the script"],
)
def test_a_warning_stops_the_run_cleanly_on_every_node(local, is_warned, number, flags):
    run = local.submit(SCRIPT, "--nodes", 2, "--cores", 1, *flags)
    supervisor = psutil.Process(int(local.await_file("supervisor")))
    nodes = local.folder(run).history().current.hosts
    for node in nodes:
        local.await_file(f"waiting-{node}")
    for process in [each for each in supervisor.children(recursive=True) if is_warned(each.cmdline())]:
        process.send_signal(number)

    assert number.name in local.finish(run, "INTERRUPTED")["reason"]
    assert sorted(path.name[6:] for path in local.directory.glob("saved-*")) == [*nodes, "script"]
    assert local.folder(run).history().current.node_troubles == []
