"""Asking the stand-in driver whether a context is ruined. Each case needs a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from dask_oarnight.gpus import driver

# Those after which, says cuda.h of CUDA 13.0, the process must be started again or the context destroyed.
DOCUMENTED = [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911]
OUT_OF_MEMORY = 2
PROGRAM = """
import ctypes, json, threading
from driver import NVIDIA, lasting_error

driver = ctypes.CDLL("libcuda.so.1")

def launch_in_a_thread(error):
    thread = threading.Thread(target=driver.launch, args=[error])
    thread.start()
    thread.join()

def state():
    is_active = ctypes.c_int()
    driver.cuDevicePrimaryCtxGetState(0, None, ctypes.byref(is_active))
    return driver.cuCtxSynchronize(), is_active.value

{}
before = state()
print(json.dumps(lasting_error(NVIDIA)))
assert state() == before, "Asking has changed the driver's state."
"""


@pytest.fixture
def ask_after(machine):
    variables = machine({"0": "works"}) | {"PYTHONPATH": str(Path(driver.__file__).parent)}

    def ask(statement):
        command = [sys.executable, "-c", PROGRAM.format(statement)]
        return json.loads(subprocess.check_output(command, env=variables))

    return ask


def test_each_error_that_cuda_calls_lasting_is_known(ask_after):
    assert [code for code in DOCUMENTED if not ask_after(f"driver.launch({code})")] == []


def test_a_kernel_from_another_thread_is_seen(ask_after):
    assert ask_after("launch_in_a_thread(700)") == "an illegal memory access"


@pytest.mark.parametrize(
    "statement",
    ["", "driver.cuInit(0)", "driver.launch(0)", "launch_in_a_thread(0)", f"driver.launch({OUT_OF_MEMORY})"],
)
def test_a_context_that_is_unused_or_sound_is_left_as_it_was(ask_after, statement):
    assert ask_after(statement) is None
