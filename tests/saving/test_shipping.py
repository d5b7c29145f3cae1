"""A checkpointed function on its way through the scheduler."""

import pickle

import cloudpickle
import pytest
from support.attempts import script

from dask_oarnight import checkpointed
from dask_oarnight.saving.keys.fingerprint import Fingerprint


def shipped(value):
    return pickle.loads(cloudpickle.dumps(value))


def test_a_function_that_shares_nothing_needs_only_plain_pickle_and_keeps_its_key():
    function = checkpointed(
        script("import math\ndef root(x, less=1): return math.sqrt(abs(x)) - less")["root"]
    )
    key = Fingerprint(function, (9,), {}).key
    cloudpickle.dumps(function)
    on_worker = pickle.loads(pickle.dumps(function))
    assert on_worker(9) == 2
    assert Fingerprint(on_worker, (9,), {}).key == key
    assert Fingerprint(function, (9,), {}).key == key


@pytest.mark.parametrize(
    "source",
    [
        "RATE = 1\ndef read(): return RATE\ndef change():\n global RATE; RATE = 2",
        "def read(): return RATE\ndef change():\n global RATE; RATE = 2",
        "def read(): return globals()['RATE']\ndef change():\n global RATE; RATE = 2",
        "BOX = [1]\ndef read(box=BOX): return box[0]\ndef change(): BOX[0] = 2",
        "def make(box): return lambda: box[0], lambda: box.insert(0, 2)\nread, change = make([1])",
    ],
)
def test_a_function_still_shares_its_state_with_the_rest_of_its_task(source):
    namespace = script(source)
    read, change = shipped(shipped((checkpointed(namespace["read"]), namespace["change"])))
    change()
    assert read() == 2
