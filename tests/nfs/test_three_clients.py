"""A run whose booking, supervisor, second node and readers are on different clients of the kernel's NFS server."""

import json
import subprocess
from pathlib import Path

import pytest
from support.site import BIN, ROOT

SCRIPT = """
import json, os, socket, time
from distributed import Client
from dask_oarnight import checkpointed, current_run

@checkpointed
def square(number):
    (current_run().checkpoint_directory / f"ran-{number}-{os.urandom(4).hex()}").touch()
    return number * number

@checkpointed
def read_rate():
    with open("rate.txt") as file:
        return file.read()

def draw():
    is_first = not os.path.exists("tried")
    open("tried", "w").close()
    (current_run().scratch_directory / "out").mkdir(exist_ok=True)
    (current_run().scratch_directory / "out/draw").write_text("first" if is_first else "second")
    if is_first:
        raise OSError(5, "Input/output error")

run = current_run()
with Client() as client:
    client.wait_for_workers(2)
    # The other node's memory of the file's size and dates is stale each time.
    other = "node-2-0" if socket.gethostname() == "node-1" else "node-1-0"
    for rate in ("0.1", "0.2", "0.3", "0.45") if run.attempt == 1 else ():
        with open("rate.txt", "w") as file:
            file.write(rate)
        time.sleep(2.1)  # So that its dates count as settled.
        assert client.submit(read_rate, workers=[other], pure=False).result() == rate
    # In the second attempt, each result is asked of the node that did not save it.
    nodes = [f"node-{1 + (number + run.attempt) % 2}-0" for number in range(10 * run.attempt)]
    squares = client.gather([client.submit(square, n, workers=[node]) for n, node in enumerate(nodes)])
    print(json.dumps({"head": socket.gethostname(), "total": sum(squares)}))
    if run.attempt == 1:
        run.interrupt("half way")
    else:
        client.submit(draw).result()
"""
COUNTER = """
from pathlib import Path
from dask_oarnight.runs import claims, files
for _ in range(20):
    with claims.claim(Path("claims")):
        files.see_new_files(Path())
        files.publish_json(Path("count"), {"n": files.read_json("count").get("n", 0) + 1})
"""
SCENE = """
set -e
mkdir -p /run/spool /run/bin
for name in oarsub oarstat oarnodes oarsh ssh; do ln -s {stand_in} /run/bin/$name; done
echo "127.0.0.1 localhost frontend node-1 node-2" >/run/hosts && mount --bind /run/hosts /etc/hosts
export PATH=/run/bin:{bin}:$PATH
for host in frontend node-1 node-2; do on $host python {here}/counter.py & done; wait
on frontend sh -c 'ls >/dev/null; cat count; echo'
on frontend cp {here}/script.py .
on frontend oarnight submit --backend oar --reservation now --walltime 20m --nodes 2 --max-attempts 2 \\
    --stage-out out script.py >/dev/null
on frontend timeout 600 oarnight logs -f last >/run/followed 2>/run/verdict || true
on frontend oarnight status --json last >/run/status
grep -q COMPLETED /run/verdict || {{ on frontend oarnight logs --all last; cat /run/verdict /run/status; exit 1; }}
on frontend sh -ec 'test "$(cat out/*) $(cat replaced.*/out/*)" = "second first"'
cat /run/status; grep '^{{' /run/followed
on frontend sh -c 'ls .local/state/oarnight/runs/*/checkpoint | wc -l; wc -l </run/spool/count'
"""


@pytest.mark.timeout(900)
def test_two_attempts_reuse_each_others_results_and_readers_miss_nothing(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "counter.py").write_text(COUNTER)
    stand_in = Path(__file__).with_name("batch_stand_in.sh")
    (tmp_path / "scene").write_text(SCENE.format(stand_in=stand_in, bin=BIN, here=tmp_path))
    result = subprocess.run(
        [ROOT / "ci/nfs-testbed", "run", tmp_path / "scene"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stdout)
    count, (status,), *printed, executions, jobs = map(json.loads, filter(None, result.stdout.splitlines()))
    assert count == {"n": 60}
    assert [attempt["status"] for attempt in status["attempts"]] == ["INTERRUPTED", "COMPLETED"]
    assert [attempt["tasks"]["done"] for attempt in status["attempts"]] == [14, 21]
    assert printed == [{"head": "node-1", "total": 285}, {"head": "node-2", "total": 2470}]
    assert (executions, jobs) == (20, 2)
    assert [("matched no new file" in words, "twice" in words) for words in status["warnings"]] == [
        (True, False),
        (False, True),
    ]
