"""Each kind of Dask collection, killed part of the way and run again."""

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.autosave import Killed, Night


def plus(*numbers):
    return sum(numbers) + 1


def array_reduction(home):
    values = da.random.default_rng(1).random((400, 400), chunks=100)
    return float((values - values.mean()).std().compute())


def tree(home):
    level = [dask.delayed(plus)(number) for number in range(16)]
    while len(level) > 1:
        level = [dask.delayed(plus)(*level[i : i + 2]) for i in range(0, len(level), 2)]
    return level[0].compute()


def bag(home):
    return db.from_sequence(range(100), npartitions=10).map(plus).filter(bool).sum().compute()


def groupby(home):
    table = dd.read_parquet(home / "input.parquet")
    return (
        table.assign(z=table.x.map(plus, meta=("x", int)))
        .groupby("g")
        .z.sum()
        .compute()
        .sort_index()
        .to_dict()
    )


def to_parquet(home):
    table = dd.read_parquet(home / "input.parquet")
    table.assign(z=table.x * 2).to_parquet(home / "output.parquet", overwrite=True)
    return pd.read_parquet(home / "output.parquet").z.tolist()


def to_zarr(home):
    data = xr.open_zarr(home / "input.zarr", consolidated=False)
    (data * 2).to_zarr(home / "output.zarr", mode="w", consolidated=False)
    return xr.open_zarr(home / "output.zarr", chunks=None, consolidated=False).heat.values.tolist()


@pytest.fixture
def home(run):
    (run.home / "input.parquet").mkdir()
    for part in range(8):
        table = pd.DataFrame({"x": range(part * 50, part * 50 + 50), "g": [0, 1] * 25})
        table.to_parquet(run.home / f"input.parquet/{part}.parquet")
    heat = xr.Dataset({"heat": (("t", "x"), np.arange(1.0, 81).reshape(8, 10))})
    heat.to_zarr(run.home / "input.zarr", encoding={"heat": {"chunks": (1, 10)}}, consolidated=False)
    run.next()
    return run.home


def attempt(run, workload, **options):
    night = Night(run, seconds=1, **options)
    with dask.config.set(scheduler=night.get):
        try:
            night.result = workload(run.home)
        except Killed:
            night.result = Killed
    run.next()
    return night


@pytest.mark.parametrize("workload", [array_reduction, tree, bag, groupby, to_parquet, to_zarr])
def test_three_attempts_give_the_result_of_one_and_repeat_no_task(run, home, workload):
    whole = attempt(run, workload)
    with dask.config.set(scheduler="sync"):
        assert whole.result == workload(home)
    for journal in whole.directory.glob("*.journal"):
        journal.unlink()
    third = whole.ran.total() // 3
    nights = [attempt(run, workload, limit=limit) for limit in (third, third, None)]
    assert [night.result for night in nights] == [Killed, Killed, whole.result]
    assert sum(night.ran.total() for night in nights) == whole.ran.total(), [n.explanations for n in nights]


def disk_shuffle(home):
    table = dd.read_parquet(home / "input.parquet").shuffle("g", shuffle_method="disk")
    return sorted(table.x.compute())


def test_a_shuffle_through_temporary_files_is_done_again(run, home):
    nights = []
    for limit in (12, None):
        with dask.config.set(temporary_directory=run.scratch):
            nights.append(attempt(run, disk_shuffle, limit=limit))
    assert [night.result for night in nights] == [Killed, list(range(400))]
    assert "Not saved" in nights[0].explanations
