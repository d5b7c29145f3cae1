"""The same configuration under stock ``OARCluster`` and under us: a worker sees the same."""

import json

SETTINGS = """
distributed:
  nanny:
    environ: {FROM_NANNY: late}
    pre-spawn-environ: {OMP_NUM_THREADS: 3, BEFORE_SPAWN: early}
  worker:
    preload: [first.py, second.py]
    preload-argv: [[--label, one], [--label, two]]
    resources: {licence: 2}
    daemon: false
    memory: {target: 0.5, spill: false}
    connections: {outgoing: 7}
    lifetime: {duration: 9 hours}
  scheduler: {allowed-failures: 9, worker-ttl: 7 minutes}
jobqueue:
  oar:
    cores: 2
    processes: 1
    memory: 512MiB
    death-timeout: 200
    local-directory: $DISK/spill
    job-script-prologue: ["export DISK=/tmp/parity SLOTS=4"]
"""
PRELOAD = """
import click

@click.command()
@click.option("--label")
def dask_setup(worker, label):
    worker.labels = [*getattr(worker, "labels", []), label]
"""
SCRIPT = """
import json, multiprocessing, os, sys
from distributed import Client, get_worker

def look():
    worker = get_worker()
    names = "FROM_NANNY BEFORE_SPAWN OMP_NUM_THREADS MKL_NUM_THREADS MALLOC_TRIM_THRESHOLD_ PYTHONHASHSEED DISK"
    memory = worker.memory_manager
    return {
        "environment": {name: os.environ.get(name) for name in names.split()},
        "preloads": worker.labels,
        "resources": worker.state.total_resources,
        "threads": worker.state.nthreads,
        "memory": [memory.memory_limit, memory.memory_target_fraction, memory.memory_spill_fraction],
        "connections": worker.state.transfer_incoming_count_limit,
        "times": [worker.lifetime, worker.death_timeout],
        "daemon": multiprocessing.current_process().daemon,
        "directories": [os.getcwd(), worker.local_directory.split("/")[:4]],
    }

if __name__ == "__main__":
    options = {"walltime": "00:10:00", "worker_extra_args": sys.argv[2:]}
    if sys.argv[1] == "stock":
        from dask_jobqueue import OARCluster
        cluster = OARCluster(n_workers=1, memory_per_core_property_name="not_applicable", **options)
    else:
        from dask_oarnight import OARNightCluster
        cluster = OARNightCluster(n_workers=1, reservation="now", wait=True, **options)
    with cluster, Client(cluster) as client:
        seen = client.submit(look).result(timeout=200)
        seen["scheduler"] = client.run_on_scheduler(
            lambda dask_scheduler: [dask_scheduler.allowed_failures, dask_scheduler.worker_ttl]
        )
        seen["jobs"] = len(cluster.workers)
    print(json.dumps(seen))
"""


def test_a_worker_sees_what_it_sees_under_stock_oarcluster(oar, testbed):
    for name, content in {"first.py": PRELOAD, "second.py": PRELOAD, "script.py": SCRIPT}.items():
        oar.write(name, content)
    # A stock job gets none of the user's variables, so it must be told where the configuration is.
    oar.configure(SETTINGS.replace("export ", f"export DASK_CONFIG={oar.environment['DASK_CONFIG']} "))

    def seen(*words):
        lines = oar.run("python", "script.py", *words).stdout.splitlines()
        return json.loads(next(line for line in lines if line.startswith("{")))

    stock = seen("stock")
    assert (stock["preloads"], stock["resources"]) == (["one", "two"], {"licence": 2})
    assert seen("ours") == stock
    # With an argument, each worker is a command line.
    assert seen("ours", "--resources", "slot=$SLOTS") == stock | {"resources": {"slot": 4}}
    testbed.assert_idle()
