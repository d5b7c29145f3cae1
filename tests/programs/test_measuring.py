"""``one_per_node`` and ``sweep --repeat``."""

VARIABLES = "OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS MALLOC_TRIM_THRESHOLD_"


def test_repetitions_are_interleaved_one_at_a_time_with_the_users_variables(local):
    shown = " ".join(f"${{{name}-unset}}" for name in VARIABLES.split())
    line = f"mkdir alone && echo [a b] $OARNIGHT_REPEAT {shown} >>seen && touch {{UID}}.out && rmdir alone"
    flags = ["--one-per-node", "--repeat", 2]
    run = local.json("sweep", *local.flags, *flags, "--", line, env={"MKL_NUM_THREADS": "3"})["id"]
    local.finish(run)
    assert local.lines("seen") == [f"{start} unset 3 unset unset" for start in ("a 1", "b 1", "a 2", "b 2")]
    assert len(list(local.directory.glob("*.out"))) == 4


def test_a_task_has_its_node_and_is_never_tried_twice(local):
    script = f"""
        import json, os
        from distributed import Client, KilledWorker
        import gate

        def die():
            gate.tally("ran", "once")
            os._exit(1)

        client = Client()
        seen = client.submit(lambda: [os.environ.get(name) for name in {VARIABLES.split()}]).result()
        threads = list(client.nthreads().values())
        print(json.dumps([threads, seen, isinstance(client.submit(die).exception(), KilledWorker)]))
    """
    run = local.submit(script, "--one-per-node", "--nodes", 2)
    local.finish(run)
    assert (local.printed(run), local.lines("ran")) == ([[1, 1], [None] * 4, True], ["once"])
