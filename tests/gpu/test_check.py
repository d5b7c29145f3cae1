"""The check of a node's cards, against the stand-in driver."""

import os
import re

import psutil
import pytest
from support.site import until

from dask_oarnight.gpus import gpu_check, gpu_names
from dask_oarnight.night.agent.health import Unhealthy

MIG = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-5d5ba0d6)
  MIG 3g.20gb     Device  0: (UUID: MIG-aaaaaaaa-1)
  MIG 2g.10gb     Device  1: (UUID: MIG-bbbbbbbb-2)
  MIG 1g.5gb      Device  2: (UUID: MIG-cccccccc-3)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-6e6cb1e7)"""
SLICES = re.findall(r"MIG-[\w-]+", MIG)


@pytest.fixture
def check(machine, monkeypatch, tmp_path):
    for name in [name for name in os.environ if re.search("VISIBLE_DEVICES|^(SLURM|OAR|PBS)_", name)]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(gpu_names, "_AMD_TOPOLOGY", tmp_path / "topology")

    def run(cards, wanted=None, least=1, variables=None, **options):
        for name, value in (machine(cards, **options) | (variables or {})).items():
            monkeypatch.setenv(name, value)
        return gpu_check.check("node", wanted or len(cards), least)

    return run


def names(findings):
    return [gpu.name for gpu in findings.gpus]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ("dead", "cuCtxCreate failed with CUDA_ERROR_ECC_UNCORRECTABLE"),
        ("forgets", "gave back other bytes"),
        ("crashes", "SIGABRT"),
    ],
)
def test_a_card_that_is_listed_and_bad_costs_only_that_card(check, state, words):
    findings = check({"0": "works", "1": state, "2": "works"})
    assert names(findings) == ["0", "2"]
    (note,) = findings.notes("node")
    assert re.match(f"On node, GPU 1 does not work: .*{words}", note)


def test_a_card_that_hangs_is_given_up_and_its_check_is_ended(check, monkeypatch):
    monkeypatch.setattr(gpu_check, "_TIMEOUT", 5)
    before = psutil.Process().children()
    findings = check({"0": "hangs", "1": "works"})
    assert names(findings) == ["1"]
    assert findings.faults == ["GPU 0 does not work: its check gave no answer in 5 s"]
    until(lambda: all(child in before or child.status() == "zombie" for child in psutil.Process().children()))


@pytest.mark.parametrize(("other", "least"), [("dead", 1), ("works", 2)])
def test_a_node_is_unhealthy_if_too_few_cards_work_for_one_task(check, other, least):
    with pytest.raises(Unhealthy, match=f"only {least - 1} of its 2 GPUs answer: GPU 0 does not work"):
        check({"0": "dead", "1": other}, least=least)


def test_only_the_jobs_cards_are_tried(check):
    findings = check(
        {"0": "hangs", "1": "exclusive", "2": "dead"}, 1, variables={"CUDA_VISIBLE_DEVICES": "1"}
    )
    assert [(gpu.name, gpu.is_exclusive) for gpu in findings.gpus] == [("1", True)]
    assert not findings.faults


def test_a_card_that_was_not_granted_is_not_taken(check):
    findings = check({"0": "works", "1": "works"}, variables={"CUDA_VISIBLE_DEVICES": "1"})
    assert names(findings) == ["1"]
    assert "given only 1 GPU" in findings.faults[0]


@pytest.mark.parametrize(
    ("granted", "wanted", "expected"),
    [("", 4, [SLICES[0], SLICES[2], "1"]), (f"{SLICES[2]},{SLICES[0]}", 2, [SLICES[2], SLICES[0]])],
)
def test_each_mig_slice_counts_as_a_gpu(check, granted, wanted, expected):
    cards = dict(zip([*SLICES, "1"], ["works", "dead", "works", "works"], strict=True))
    findings = check(cards, wanted, listing=MIG, variables={"CUDA_VISIBLE_DEVICES": granted})
    assert names(findings) == expected
    assert len(findings.faults) == wanted - len(expected)


@pytest.mark.parametrize(
    "variables", [{}, {"ROCR_VISIBLE_DEVICES": "0,1,2", "CUDA_VISIBLE_DEVICES": "0,1,2"}]
)
def test_amd_cards_are_tried_through_their_own_library(check, variables):
    findings = check({"0": "works", "1": "dead", "2": "works"}, vendor="amd", variables=variables)
    assert [(gpu.name, gpu.vendor) for gpu in findings.gpus] == [("0", "amd"), ("2", "amd")]
    assert [fault.partition(" failed")[0] for fault in findings.faults] == [
        "GPU 1 does not work: hipSetDevice"
    ]


def test_without_the_drivers_library_listed_cards_are_used_and_the_user_is_told(check):
    findings = check({"0": "works"}, 2, vendor=None)
    assert names(findings) == ["0"]
    assert "GPU 1 is not listed" in findings.faults[0]
    assert "without having been tried, since libcuda cannot be loaded" in findings.notes("node")[-1]
