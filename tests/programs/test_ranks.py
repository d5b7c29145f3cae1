"""``ranks_per_node``."""

import json

import psutil

BOOK = """
    import json, os, sys
    from dask_oarnight import OARNightCluster

    class Unlucky(Exception):
        pass

    def work(unlucky):
        rank = int(os.environ["RANK"])
        print("rank", rank)
        if rank == unlucky:
            raise Unlucky(rank)
        if unlucky is not None:
            raise ConnectionError("Connection closed by peer")
        names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE OMP_NUM_THREADS MASTER_ADDR MASTER_PORT".split()
        return [os.environ[name] for name in names]

    options = dict(backend="local", reservation="now", walltime="10m", nodes=2, cores=2, ranks_per_node=2)
    run = OARNightCluster.book(work, args=[json.loads(sys.argv[1])], **options)
    try:
        print(json.dumps(run.result()))
    except Unlucky as error:
        print(json.dumps(error.args))
"""


def test_a_functions_value_is_the_list_of_the_ranks_values(local):
    local.write("book.py", BOOK)
    values = json.loads(local.run("python", "book.py", "null").stdout.splitlines()[-1])
    assert [value[:5] for value in values] == [[str(rank), str(rank % 2), "4", "2", "1"] for rank in range(4)]
    assert len({tuple(value[5:]) for value in values}) == 1
    (run,) = local.runs()
    assert [local.log(run.id, f"rank-{rank}") for rank in range(4)] == [f"rank {n}\n" for n in range(4)]
    assert "rank 0" in local.oarnight("logs", run.id).stdout


def test_the_first_cause_is_reported_and_raised(local):
    local.write("book.py", BOOK)
    assert local.run("python", "book.py", "3").stdout.splitlines()[-1] == "[3]"
    assert local.status("last")["reason"] == "Rank 3, on local-2, failed with Unlucky: 3"


def test_one_ranks_failure_ends_the_others(local):
    source = """
        echo $$ >"pid-$RANK"
        [ "$RANK" = 1 ] || exec sleep 600
        until [ -s pid-0 ]; do sleep 0.05; done
        exit 5
    """
    status = local.finish(local.submit(source, "--ranks-per-node", 2, name="run.sh"), "FAILED")
    assert (status["reason"], status["exit_code"]) == ("Rank 1, on local-1, exited with status 5.", 5)
    assert not psutil.pid_exists(int(local.lines("pid-0")[0]))


def test_a_lost_node_interrupts_the_group_and_it_goes_on(local):
    source = """
        [ "$OARNIGHT_ATTEMPT" = 1 ] || exit 0
        [ "$RANK" = 0 ] || kill -KILL $PPID $$
        exec sleep 600
    """
    run = local.submit(source, "--nodes", 2, "--ranks-per-node", 1, "--max-attempts", 2, name="run.sh")
    assert [attempt["status"] for attempt in local.finish(run)["attempts"]] == ["INTERRUPTED", "COMPLETED"]
    assert "since local-2 is lost" in local.folder(run).history().attempt(1).reason


def test_no_rank_reuses_anothers_result(local):
    script = """
        import os
        from dask_oarnight import checkpointed
        import gate

        @checkpointed
        def own_share():
            return os.getpid()

        if os.environ["RANK"] == "1":
            gate.wait_for("first")
        gate.mark("second" if os.environ["RANK"] == "1" else "first", own_share())
    """
    local.finish(local.submit(script, "--ranks-per-node", 2))
    assert local.lines("first") != local.lines("second")
