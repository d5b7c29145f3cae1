"""What only a real NVIDIA card can show. It needs PyTorch and CuPy, and is left out where there is no card."""

import io
import json
import os
import pickle
import re
from importlib.util import find_spec

import pytest
from support.site import until
from support.training import check_recipe

from dask_oarnight.gpus import Gpu, gpu_check
from dask_oarnight.saving.store.results import ResultUnpickler

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (find_spec("torch") and find_spec("cupy")), reason="It needs PyTorch and CuPy."),
]


@pytest.fixture
def site(local):
    """Where the driver is not in the system's own folders, these lead to it."""
    local.environment["PATH"] += f":{os.environ['PATH']}"
    local.environment |= {
        name: os.environ[name] for name in ("LD_LIBRARY_PATH", "CUDA_PATH") if name in os.environ
    }
    return local


def test_the_check_passes_the_card_by_number_and_by_uuid_and_fails_one_that_is_not_there(monkeypatch):
    findings = gpu_check.check("here", 1)
    assert not findings.notes("here")
    (card,) = findings.gpus
    assert card.uuid.startswith("GPU-")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"99,{card.uuid}")
    findings = gpu_check.check("here", 2)
    assert [gpu.name for gpu in findings.gpus] == [card.uuid]
    assert findings.faults == ["GPU 99 does not work: cuInit failed with CUDA_ERROR_NO_DEVICE"]
    assert gpu_check.try_gpu(Gpu(card.name)).uuid == card.uuid


def test_the_recipe_ends_with_the_weights_of_an_uninterrupted_run(site):
    check_recipe(site, [], "cuda", "jobqueue: {oarnight: {backend: local, reservation: now, walltime: 10m}}")


RUIN = """
    import json, os
    from distributed import Client, wait
    import gate

    def innocent(number):
        import torch
        return torch.full([3], number, device="cuda")

    def assertion():
        import torch
        gate.tally("guilty", os.getpid())
        return torch.ones(3, device="cuda")[torch.tensor([7], device="cuda")].item()

    def illegal_access_that_nobody_waits_for():
        import cupy
        gate.tally("guilty", os.getpid())
        cupy.RawKernel('extern "C" __global__ void stray() { *(volatile int *)8 = 1; }', "stray")((1,), (1,), ())
        return "unnoticed"

    def out_of_memory():
        import torch
        gate.tally("guilty", os.getpid())
        torch.empty(2**40, device="cuda")

    client, sums, errors = Client(), [], []
    for guilty in (out_of_memory, assertion, illegal_access_that_nobody_waits_for):
        before = client.map(innocent, range(4), pure=False)
        wait(before)
        culprit = client.submit(guilty, priority=1)
        after = client.map(innocent, range(4), pure=False)
        errors.append(repr(culprit.exception()))
        sums.append(sum(int(tensor.sum()) for tensor in client.gather(before + after)))
    print(json.dumps([sums, errors]))
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_only_the_task_that_ruins_a_context_fails(site, workers):
    run = site.submit(RUIN, "--gpus", 1, "--workers-per-gpu", workers)
    status = site.finish(run)
    sums, errors = site.printed(run)
    assert sums == [36, 36, 36]
    for error, words in zip(
        errors, ["out of memory", "device-side assert", "illegal memory access"], strict=True
    ):
        assert words in error
    first, second, third = site.lines("guilty")
    assert second != third
    assert first == second or workers > 1
    assert json.dumps(status).count("its worker was replaced") >= 2
    assert site.json("nodes") == []


SAVED = """
    import json, os, sys
    import cupy, torch
    from distributed import Client
    from dask_oarnight import checkpointed, current_run
    import gate

    def double(array):
        gate.tally("ran", current_attempt())
        return array * 2

    def current_attempt():
        return os.environ["OARNIGHT_ATTEMPT"]

    def describe(array):
        return [str(array.device), float(array.sum())]

    client, attempt = Client(), current_run().attempt
    if os.environ["HOW"] == "checkpointed":  # As if it were not installed: Dask sends CuPy's arrays with it.
        sys.modules["numba"] = None
        client.run(lambda: sys.modules.update(numba=None))
    # So that the arrays lie at other addresses in each attempt.
    padding = torch.ones(attempt * 2**20, device="cuda"), cupy.ones(attempt * 2**20)
    arrays = [torch.ones(4), torch.ones(4, device="cuda"), torch.ones(4, dtype=torch.bfloat16).cuda(), cupy.ones(4)]
    function = double if os.environ["HOW"] == "autosave" else checkpointed(double)
    futures = [client.submit(function, array) for array in arrays]
    on_worker = client.gather(client.map(describe, futures))
    in_script = list(map(describe, client.gather(futures)))
    scattered = client.gather([client.submit(describe, client.scatter(array * 2)) for array in arrays])
    print(json.dumps([on_worker, in_script, scattered]))
    if attempt == 1:
        current_run().interrupt("the night is over")
"""


@pytest.mark.parametrize("how", ["checkpointed", "autosave"])
def test_saved_arrays_are_found_again_and_come_back_on_their_kind_of_device(site, how):
    flags = ["--gpus", 1, "--max-attempts", 2, *(["--autosave"] if how == "autosave" else [])]
    run = site.submit(SAVED, *flags, env={"HOW": how})
    status = site.finish(run)
    expected = [[device, 8] for device in ("cpu", "cuda:0", "cuda:0", "<CUDA Device 0>")]
    assert site.printed(run, 1) == site.printed(run, 2) == [expected] * 3
    assert site.lines("ran") == ["1"] * 4, status


def test_a_tensor_from_a_card_that_is_not_here_comes_back_on_ours():
    import torch

    elsewhere = pickle.dumps(torch.ones(3, device="cuda")).replace(b"cuda:0", b"cuda:9")
    with pytest.raises(RuntimeError, match="device 9"):
        pickle.loads(elsewhere)
    tensor = ResultUnpickler(io.BytesIO(elsewhere), {}).load()
    assert (str(tensor.device), tensor.tolist()) == ("cuda:0", [1, 1, 1])


LOAD = """
    import json, os, time
    from distributed import Client
    import gate

    def work():
        import torch
        quarter = torch.empty(torch.cuda.mem_get_info()[1] // 4, dtype=torch.uint8, device="cuda")
        matrix = torch.randn(8192, 8192, device="cuda")
        while not os.path.exists("seen"):
            (matrix @ matrix).sum().item()
        return torch.get_num_threads()

    print(json.dumps([Client().submit(work, resources={"GPU": 1}).result()]))
"""


def test_a_busy_card_shows_in_the_progress_and_in_the_report(site):
    site.draw_charts()
    run = site.submit(LOAD, "--gpus", 1, "--cores", 2)
    folder = site.folder(run)
    until(
        lambda: any(use > 80 and memory >= 25 for use, memory in folder.progress(1).gpus.values()),
        what=site.account,
    )
    site.write("seen")
    site.finish(run)
    assert site.printed(run) == [2]
    site.oarnight("report", run)
    page = folder.report.read_text()
    assert re.search("Use of each GPU.*local-1 GPU 0.*Memory of each GPU", page, re.DOTALL)
