"""The calls of a scikit-learn search, as joblib sends them."""

import warnings

import numpy as np
from joblib import parallel_config
from joblib.parallel import SequentialBackend
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.utils.parallel import Parallel, delayed

from dask_oarnight.saving.keys.fingerprint import Fingerprint


def keys_of_fits(monkeypatch, constants):
    keys, stock = [], Parallel.__mro__[1].__call__

    def call(parallel, calls):
        calls = list(calls)
        keys.extend(Fingerprint(*own).key for own in calls)
        return stock(parallel, calls)

    with monkeypatch.context() as patch, parallel_config(SequentialBackend()):
        patch.setattr(Parallel.__mro__[1], "__call__", call)
        search = GridSearchCV(DummyRegressor(strategy="constant"), {"constant": constants}, cv=2, refit=False)
        search.fit(np.ones((4, 1)), np.arange(4.0))
    return keys


def test_a_fit_keeps_its_key_in_another_search_unless_warnings_become_errors(monkeypatch):
    first = keys_of_fits(monkeypatch, [1, 2])
    assert len(set(first)) == 4
    warnings.filterwarnings("ignore", "added by an import")
    assert keys_of_fits(monkeypatch, [1, 2]) == first
    warnings.filterwarnings("error", "now fatal")
    # Older versions do not send the filters.
    is_sent = hasattr(delayed(abs)()[0], "with_config_and_warning_filters")
    assert set(keys_of_fits(monkeypatch, [1, 2])).isdisjoint(first) == is_sent
