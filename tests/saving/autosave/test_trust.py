"""Which code is trusted to give the same value twice."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.utils import murmurhash3_32

from dask_oarnight.dask_internals import graphs
from dask_oarnight.saving.autosave.describing import Describer


@pytest.mark.parametrize(
    ("function", "is_steady"),
    [
        (pd.api.types.is_scalar, True),
        (pd.Timestamp.normalize, True),
        (pd.Timestamp.now.__func__, False),
        (np.random.default_rng, False),
        (murmurhash3_32, False),
    ],
)
def test_a_cython_function_is_judged_by_its_own_module_and_name(tmp_path, function, is_steady):
    task = graphs.task("key", function)
    assert Describer([], {}).describe(task).is_steady is is_steady


def test_reading_parquet_is_no_draw(tmp_path):
    pd.DataFrame({"x": [1.0, 2.0]}).to_parquet(tmp_path / "0.parquet")
    (task,) = dd.read_parquet(tmp_path).optimize().__dask_graph__().values()
    assert Describer([], {}).describe(task).is_steady
