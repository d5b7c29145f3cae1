"""A script whose own constructor books a run with no Dask, and that run's row."""


def test_ranks_get_past_the_constructor_and_each_has_its_log_and_its_values(local):
    script = """
        import os
        from distributed import Client
        from dask_oarnight import OARNightCluster, OARNightError, current_run

        options = {"backend": "local", "reservation": "now", "walltime": "10m", "ranks_per_node": 2, "nodes": 1}
        with OARNightCluster(**options) as cluster:
            for use in (lambda: Client(cluster), lambda: cluster.scale(2), cluster.adapt):
                try:
                    use()
                except OARNightError as error:
                    print(os.environ["RANK"], error)
        cluster.close()
        rank = int(os.environ["RANK"])
        current_run().record(rank=rank, hosts=current_run().nodes, **{f"only{rank}": 1})
    """
    local.run("python", local.write("script.py", script))
    (run,) = (folder.id for folder in local.runs())
    assert local.finish(run)["warnings"] == []
    for rank in (0, 1):
        assert local.oarnight("logs", run, "--rank", rank).stdout.count(f"{rank} This run has no Dask") == 3
    assert "rank-0" not in local.oarnight("logs", run, "--all").stdout
    assert "has no Dask" in local.oarnight("dashboard", run, code=1).stderr
    assert "Tasks" not in local.folder(run).report.read_text()
    local.oarnight("clean", "--yes", run)
    (row,) = local.json("results")
    assert [row[name] for name in ("rank", "hosts", "only0", "only1")] == [[0, 1], ["local-1"], 1, 1]
