"""Ordinary Dask computations, for a script to import. They know nothing of resuming.

Each has ``size`` pieces of work, which call ``pace(workload, number)`` from a module that the test provides.
"""

import subprocess
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import xarray as xr
from distributed import get_client
from pace import pace
from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV

ROWS = 1000


def prepare(size):
    """Writes the inputs."""
    Path("input.parquet").mkdir()
    for number in range(size):
        table = pd.DataFrame({"part": number, "group": np.arange(ROWS) % 5, "x": 1.0})
        table.to_parquet(f"input.parquet/{number:04}.parquet")
    heat = xr.Dataset({"heat": (("t", "x"), np.arange(size)[:, None] + np.zeros(ROWS))})
    heat.to_zarr("input.zarr", encoding={"heat": {"chunks": (1, ROWS)}}, consolidated=False)


def warm(block):
    pace("to_zarr", int(block[0, 0]))
    return block + 1


def warmed():
    heat = xr.open_zarr("input.zarr", consolidated=False).heat
    return heat.copy(data=heat.data.map_blocks(warm, meta=heat.data._meta))


def to_zarr(size):
    warmed().to_dataset().to_zarr("output.zarr", mode="w", consolidated=False)
    return float(xr.open_zarr("output.zarr", chunks=None, consolidated=False).heat.values.sum())


def to_netcdf(size):
    warmed().drop_encoding().to_netcdf("output.nc", engine="netcdf4")
    return float(xr.load_dataarray("output.nc").values.sum())


def simulate(number):
    pace("simulator", number)
    case = Path(f"cases/{number}")
    case.mkdir(parents=True, exist_ok=True)
    (case / "input.txt").write_text(f"{number + 1}\n")
    subprocess.run("../../simulator >log.txt", shell=True, cwd=case, check=True)
    return int((case / "output.txt").read_text()) ** 0.5


def simulator(size):
    client = get_client()
    return ROWS * sum(client.gather(client.map(simulate, range(size))))


def weigh(table, workload):
    pace(workload, int(table.part.iloc[0]))
    return table.assign(x=table.x + table.part)


def weighed(workload):
    table = dd.read_parquet("input.parquet")
    return table.map_partitions(weigh, workload, meta=table._meta)


def groupby(size):
    return float(weighed("groupby").groupby("group").x.sum().compute().sum())


def groupby_without_shuffle(size):
    return float(weighed("groupby").groupby("group").x.sum(split_out=1).compute().sum())


def shuffle(size):
    return float(
        weighed("shuffle").shuffle("group", shuffle_method="p2p").map_partitions(total).sum().compute()
    )


def total(table):
    return pd.Series([table.x.sum()])


def to_parquet(size):
    weighed("to_parquet").to_parquet("output.parquet", overwrite=True)
    return float(pd.read_parquet("output.parquet").x.sum())


def leaf(number, workload):
    pace(workload, number)
    return np.full(ROWS, number + 1.0)


def tree(size):
    level = [dask.delayed(leaf)(number, "tree") for number in range(size)]
    while len(level) > 1:
        level = [dask.delayed(sum)(level[start : start + 2]) for start in range(0, len(level), 2)]
    return float(level[0].compute().sum())


def mapping(size):
    client = get_client()
    return float(np.sum(client.gather(client.map(leaf, range(size), workload="mapping"))))


def advance(block, number):
    pace("loop", number)
    return block + number + 1


def loop(size):
    state = da.zeros(ROWS)
    for number in range(size):
        state = state.map_blocks(advance, number, meta=state._meta).persist()
        reached = state.sum().compute()
    return float(reached)


class Model(BaseEstimator):
    def __init__(self, number=0):
        self.number = number

    def fit(self, features, labels):
        pace("search", self.number)
        return self

    def score(self, features, labels):
        return (self.number + 1) * features.sum()


def search(size):
    everything = np.arange(ROWS)
    grid = GridSearchCV(Model(), {"number": range(size)}, cv=[(everything, everything)], refit=False)
    with joblib.parallel_config(backend="dask"):
        grid.fit(np.ones((ROWS, 1)), np.zeros(ROWS))
    return float(grid.cv_results_["mean_test_score"].sum())


def expected(size):
    """What each of them returns."""
    return ROWS * size * (size + 1) / 2
