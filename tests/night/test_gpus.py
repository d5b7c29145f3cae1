"""Which cards are the job's, how they are shared out, and the advice on them. ``tests/gpu`` has a driver."""

import os
import re

import pytest

from dask_oarnight.backends import gpu_numbers
from dask_oarnight.gpus import Gpu, gpu_names, gpu_threads, variables
from dask_oarnight.night.agent.sizing import divide
from dask_oarnight.options.request import Request
from dask_oarnight.report.figures import Figures, gpu_advice
from dask_oarnight.runs.metrics import Metrics

OAR_CORES = "".join(
    f"network_address = '{host}.site' , gpu = '9' , gpudevice = '{device}' , core = '1'\n"
    for host, device in [("n-1", 3), ("n-1", 3), ("n-1", 2), ("n-10", 0), ("n-1", "")]
)


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for name in [name for name in os.environ if re.search("_DEVICE|_NUM_THREADS|^(SLURM|OAR|PBS)_", name)]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("name", "value", "in_sight", "expected"),
    [
        ("OAR_JOB_ID", "1", 2, "0 1"),
        ("OAR_RESOURCE_PROPERTIES_FILE", OAR_CORES, 4, "2 3"),
        ("OAR_RESOURCE_PROPERTIES_FILE", OAR_CORES, 2, "0 1"),
        ("CUDA_VISIBLE_DEVICES", "3,1", 4, "3 1"),
        ("CUDA_VISIBLE_DEVICES", "GPU-b,GPU-a", 2, "GPU-b GPU-a"),
        ("CUDA_VISIBLE_DEVICES", "NoDevFiles", 2, "0 1"),
        ("SLURM_JOB_GPUS", "1,2", 4, "1 2"),
        ("SLURM_STEP_GPUS", "2,3", 2, "0 1"),
        ("PBS_GPUFILE", "n-1-gpu3\nn-10-gpu0\nn-1.site-gpu1\n", 4, "1 3"),
    ],
    ids=lambda value: str(value)[:14],
)
def test_each_way_in_which_a_job_is_told_its_cards(monkeypatch, tmp_path, name, value, in_sight, expected):
    (tmp_path / "file").write_text(value)
    monkeypatch.setenv(name, str(tmp_path / "file") if name.endswith("FILE") else value)
    cards = {str(number): [] for number in range(in_sight)}
    assert gpu_names.nvidia_names(cards, gpu_numbers.granted("n-1.site"), 2) == expected.split()


def test_an_amd_worker_sees_its_card_as_the_first(monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert gpu_names.amd_names(4, [], 2) == ["2", "3"]
    own = variables([Gpu("3", "amd")])
    assert (own["ROCR_VISIBLE_DEVICES"], own["CUDA_VISIBLE_DEVICES"]) == ("3", "0")


def test_workers_share_each_card_unless_it_takes_one_process():
    cards = [Gpu("0"), Gpu("1", is_exclusive=True), Gpu("2")]
    sizes, (note,) = divide(Request(gpus=3, workers_per_gpu=2), 12, 50, cards, False)
    assert [(size.gpus[0].name, size.threads, size.memory) for size in sizes] == [(n, 1, 10) for n in "01202"]
    assert "exclusive mode" in note


@pytest.mark.parametrize(
    ("options", "task_size", "chosen", "threads"),
    [
        ({"gpus": 4}, None, {}, "8"),
        ({"gpus": 4, "workers_per_gpu": 3}, None, {}, "2"),
        ({"gpus": 4, "workers_per_gpu": 20}, None, {}, "1"),
        ({"gpus": 4}, (1, 2), {}, "16"),
        ({"gpus": 4}, (3, 1), {}, "3"),
        ({"gpus": 4}, None, {"OMP_NUM_THREADS": 5}, "5"),
        ({}, None, {}, None),
    ],
)
def test_thread_counts_match_a_workers_share_of_the_cores(options, task_size, chosen, threads):
    found = gpu_threads.variables(Request(**options), 32, task_size, chosen)
    assert found.get("OMP_NUM_THREADS") == found.get("MKL_NUM_THREADS") == threads


@pytest.mark.parametrize(
    ("use", "memory", "busy", "words"),
    [
        (0.9, 0.1, 1, "^$"),
        (0.2, 0.1, 0.3, r"^1 of 2 GPUs was idle 80% of the time \(n GPU 1\). Workers often had no task"),
        (0.2, 0.1, 1, "at most 10% of a card's memory: raise workers_per_gpu"),
        (0.2, 0.9, 1, "load the data in more processes"),
        (None, 0.1, 1, "^$"),
    ],
)
def test_the_advice_names_idle_cards_and_a_remedy(use, memory, busy, words):
    series = {
        "gpu n:0": [1],
        "gpu-memory n:0": [1],
        "gpu n:1": [use],
        "gpu-memory n:1": [memory],
        "busy n": [busy],
    }
    assert re.search(words, "".join(gpu_advice(Figures(None, Metrics(series=series), None))))
