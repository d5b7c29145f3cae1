"""Each side effect happens once, unless the machine was at fault."""

import errno
import subprocess

import pytest

from dask_oarnight import machine_faults
from dask_oarnight.night.scheduler.fault_detector import FaultDetector


def wrapped(cause):
    error = ValueError("cannot load the sample")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EIO, "Input/output error"),
        OSError(errno.ESTALE, "Stale file handle"),
        OSError("the read was cut short"),
        OSError(-101, "NetCDF: HDF error"),
        OSError("Unable to open file (unable to lock file)"),
        RuntimeError("NetCDF: HDF error"),
        RuntimeError("CUDA error: uncorrectable ECC error encountered"),
        RuntimeError("No CUDA GPUs are available"),
        ImportError("libmpi.so.40: cannot open shared object file"),
        ModuleNotFoundError("No module named 'h5py'"),
        subprocess.CalledProcessError(-11, "simulate"),
        subprocess.CalledProcessError(127, "simulate"),
        subprocess.CalledProcessError(1, "python", stderr="Traceback\nOSError: the read was cut short"),
        wrapped(OSError(errno.EIO, "Input/output error")),
    ],
    ids=repr,
)
def test_faults_of_the_machine(error):
    assert machine_faults.in_error(error)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("CUDA error is not a valid name"),
        KeyError("rate"),
        RuntimeError("the solver diverged"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu"),
        FileExistsError(errno.EEXIST, "File exists", "out"),
        FileNotFoundError(errno.ENOENT, "No such file or directory", "typo.csv"),
        FileNotFoundError("typo.txt not found."),
        OSError("Cannot save file into a non-existent directory: 'out'"),
        OSError("cannot write mode RGBA as JPEG"),
        OSError(-51, "NetCDF: Unknown file format"),
        ImportError("cannot import name 'fit' from 'model'"),
        subprocess.CalledProcessError(1, "simulate"),
        subprocess.CalledProcessError(1, "python", stderr="Traceback\nOSError: image file is truncated"),
        TimeoutError("ran longer than task_timeout"),
    ],
    ids=repr,
)
def test_errors_of_the_task(error):
    assert not machine_faults.in_error(error)


@pytest.mark.parametrize(
    "words",
    ["a.h5 not found.", "a.h5", "Unable to open file (name = 'a.h5', error message = 'No such file')"],
)
def test_the_missing_file_is_found_in_a_librarys_words(words):
    assert machine_faults.missing_path(FileNotFoundError(words)) == "a.h5"


def test_a_place_that_fails_alone_is_suspect():
    detector = FaultDetector()
    assert [detector.fails_alone(detector.failed("bad-0", "train", "")) for _ in range(3)] == [
        False,
        False,
        True,
    ]
    detector.failed("good-0", "train", "")
    assert not detector.fails_alone(detector.failed("bad-0", "train", ""))


SCRIPT = """
    import json, os
    from distributed import Client
    import gate

    def task(kind):
        gate.tally(kind, gate.node())
        if kind == "value":
            raise ValueError("no such sample")
        if kind == "typo":
            open("tpyo.csv")
        if gate.node() == "local-2":
            if kind == "hdf":
                raise RuntimeError("NetCDF: HDF error")
            if kind == "mount":
                open("/no/such/mount/data.nc")
            gate.mark("sick")
            raise ValueError("the sum is off")

    client = Client()
    kinds = ["value", "typo", "hdf", "mount", "sick-node"]
    errors = [client.submit(task, k, workers=["local-2"], allow_other_workers=True).exception() for k in kinds]
    print(json.dumps([error and type(error).__name__ for error in errors]))
"""


def test_only_the_machines_faults_are_retried_and_they_are_quoted(local):
    check = "[ $OARNIGHT_NODE != local-2 ] || [ ! -e sick ]"
    run = local.submit(SCRIPT, "--nodes", 2, "--cores", 1, "--health-check", check)
    (attempt,) = local.finish(run)["attempts"]
    assert local.printed(run) == ["ValueError", "FileNotFoundError", None, None, None]
    assert [len(local.lines(kind)) for kind in ("value", "typo", "hdf", "mount", "sick-node")] == [
        1,
        1,
        2,
        2,
        2,
    ]
    assert list(attempt["retried"].values()) == [1, 1, 1]
    story = local.oarnight("status", run).stdout
    assert "Tried again on another node: 3 errors" in story
    assert "1 x RuntimeError('NetCDF: HDF error')" in story
    assert "Node local-2 was faulty: after a task had failed there, its health_check" in story
    assert "NetCDF: HDF error" in local.folder(run).report.read_text()


@pytest.mark.parametrize(("flags", "tries"), [([], [1, 2, 2]), (["--retry-elsewhere", 2], [2, 2, 2])])
def test_commands(local, flags, tries):
    endings = ["exit 1", "kill -SEGV $$", "echo 'CUDA error: unknown error' >&2; exit 1"]
    commands = "\n".join(f"echo >>{number}; {ending}" for number, ending in enumerate(endings))
    flags = [*local.flags, *flags, "--nodes", 2, "--cores", 1]
    local.finish(local.json("sweep", *flags, "--file", "-", input=commands)["id"], "FAILED")
    assert [len(local.lines(str(number))) for number in range(3)] == tries
