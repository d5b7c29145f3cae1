"""PyTorch's tensors in keys, in saved results and on the wire. ``tests/test_real_gpu.py`` has those on a card."""

import copy
import pickle

import cloudpickle
import pytest
import torch
from distributed.protocol import deserialize, serialize
from support.attempts import Attempts

from dask_oarnight import dask_internals
from dask_oarnight.dask_internals import gpu_work
from dask_oarnight.saving.keys.fingerprint import Fingerprint


def key(value):
    return Fingerprint(abs, (value,), {}).key


def values():
    torch.manual_seed(0)
    grid, trained = torch.arange(6.0).reshape(2, 3), torch.nn.Linear(2, 2)
    trained(torch.ones(2)).sum().backward()
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.1, momentum=0.9)
    optimizer.step()
    return [
        *(grid, grid + 1, grid.T, grid.reshape(3, 2), grid[0], grid[1], grid[:, 0], grid[0, 1], grid[:0]),
        *(grid.bfloat16(), grid.half(), grid.view(torch.int32), grid > 2, grid * 1j, (grid * 1j).conj()),
        *(grid.clone().requires_grad_(), torch.nn.Parameter(grid), grid.to_sparse(), (grid * 2).to_sparse()),
        *(
            torch.nn.Linear(2, 2),
            torch.nn.Linear(2, 2),
            torch.nn.Linear(2, 2).state_dict(),
            optimizer.state_dict(),
        ),
        torch.utils.data.TensorDataset(grid, grid),
    ]


def test_equal_tensors_share_a_key_wherever_they_lie_and_no_others_do():
    first, again = values(), values()
    keys = list(map(key, first))
    assert len(set(keys)) == len(keys)
    assert list(map(key, again)) == keys
    assert [key(pickle.loads(cloudpickle.dumps(value))) for value in first] == keys


def test_a_saved_tensor_comes_back_and_a_call_that_trains_its_argument_is_not_saved(tmp_path):
    attempts, model = Attempts(tmp_path), torch.nn.Linear(2, 2)

    def predict(model, points):
        return model(points).detach().bfloat16()

    def train(model, points):
        model(points).sum().backward()

    expected = attempts.call(predict, model, torch.ones(2))
    assert not attempts.notes
    attempts.call(train, copy.deepcopy(model), torch.ones(2))
    assert "it changes its argument model" in attempts.notes[0]
    attempts.next()
    assert attempts.reuses(predict, copy.deepcopy(model), torch.ones(2))
    torch.testing.assert_close(attempts.result, expected, rtol=0, atol=0)
    assert not attempts.reuses(predict, model, torch.zeros(2))


def test_a_tensor_within_an_autograd_graph_has_no_key():
    with pytest.raises(TypeError, match="detach it"):
        key(torch.ones(2, requires_grad=True) * 2)


def test_a_tensor_that_numpy_cannot_hold_is_sent_all_the_same(monkeypatch):
    gpu_work.send_any_tensor()
    for tensor, way in [(torch.ones(2), "dask"), (torch.ones(2, dtype=torch.bfloat16), "pickle")]:
        header, frames = serialize(tensor, on_error="raise")
        assert header["serializer"] == way
        torch.testing.assert_close(deserialize(header, frames), tensor)
    monkeypatch.setattr(dask_internals, "fallbacks", [])
    monkeypatch.delattr("distributed.protocol.torch.serialize_torch_Tensor")
    with pytest.warns(UserWarning, match="unable to return a tensor"):
        gpu_work._register_tensors.__wrapped__()
