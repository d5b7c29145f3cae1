"""Tries each of the job's GPUs on this node, in a process of its own, and keeps those that work."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from dask_oarnight import machine_faults, processes, text
from dask_oarnight.backends import gpu_numbers
from dask_oarnight.gpus import Gpu, driver, gpu_names, variables
from dask_oarnight.gpus.driver import AMD, NVIDIA, Trial
from dask_oarnight.machine_faults import Unhealthy
from dask_oarnight.runs import hardware

# A driver that is not kept loaded takes seconds for each card, one after the other.
_TIMEOUT = 60


@dataclass
class CheckedGpus:
    """The cards to use, and what the user should know."""

    gpus: list[Gpu] = field(default_factory=list)
    # A clause for each card that was left out.
    faults: list[str] = field(default_factory=list)
    # Why some are used without having been tried.
    doubt: str = ""
    # The model of each card that is used.
    models: list[str] = field(default_factory=list)

    def notes(self, node: str) -> list[str]:
        notes = [f"On {node}, {fault}. The node works without it." for fault in self.faults]
        if self.doubt:
            notes.append(f"GPUs are used without having been tried, since {self.doubt}.")
        return notes


def check(node: str, wanted: int, least: int = 1) -> CheckedGpus:
    """Raises ``Unhealthy`` if fewer than ``least`` work."""
    numbers = gpu_numbers.granted(node)
    listing, failure = _output(["nvidia-smi", "-L"], {})
    cards = gpu_names.nvidia_cards(listing)
    names = gpu_names.nvidia_names(cards, numbers, wanted)
    # A card that has a UUID for a name is as good as listed.
    listed = {*cards, *(name for name in names if not name.isdigit())} if cards else set()
    findings = _try_all([Gpu(name, NVIDIA) for name in names], listed)
    if not cards and not findings.gpus:
        on_amd = _check_amd(numbers, wanted)
        if on_amd:
            findings = on_amd
        else:
            said = f": {listing[-300:]}" if listing else ""
            findings.faults = [f"nvidia-smi {failure or 'lists none'}{said}", *findings.faults[:1]]
    missing = wanted - len(findings.gpus) - len(findings.faults)
    if missing > 0 and findings.gpus:
        findings.faults += [
            f"the job was given only {text.count(wanted - missing, 'GPU')}, so one is missing"
        ]
    if len(findings.gpus) < least:
        raise Unhealthy(
            f"only {len(findings.gpus)} of its {wanted} GPUs answer: {'; '.join(findings.faults)}"
        )
    findings.models = [hardware.gpu_model(listing, gpu.name, gpu.vendor) for gpu in findings.gpus]
    return findings


def check_again(gpus: Sequence[Gpu]) -> None:
    """While workers use them. Raises ``Unhealthy``. A card that is taken, or full, says nothing."""
    free = list({gpu.name: gpu for gpu in gpus if not gpu.is_exclusive}.values())
    faults = _try_all(free, [gpu.name for gpu in free]).faults if free else []
    if faults := [fault for fault in faults if not machine_faults.TOO_LARGE.search(fault)]:
        raise Unhealthy("; ".join(faults))


def keep_dask_from_bad_cards(findings: CheckedGpus) -> None:
    """Dask's own monitor asks about a card without regard to our check, and takes a slice for a card."""
    import dask.config

    from dask_oarnight.dask_internals import gpu_work

    if findings.faults or any(gpu.is_slice for gpu in findings.gpus):
        dask.config.set({"distributed.diagnostics.nvml": False})
    gpu_work.ignore_broken_nvml()


def _check_amd(numbers: Sequence[str], wanted: int) -> CheckedGpus | None:
    """None if nothing speaks for AMD cards. Slurm sets their variable on NVIDIA's nodes too."""
    count = gpu_names.amd_card_count()
    names = gpu_names.amd_names(count, numbers, wanted)
    is_named = bool(gpu_names.named_by("ROCR_VISIBLE_DEVICES")) and not shutil.which("nvidia-smi")
    findings = _try_all([Gpu(name, AMD) for name in names], names if is_named else names[:count])
    return findings if findings.gpus or count or is_named else None


def _try_all(gpus: Sequence[Gpu], listed: Collection[str]) -> CheckedGpus:
    """A card that cannot be tried is used if it is listed: a framework may bring the library that we lack."""
    with ThreadPoolExecutor(len(gpus)) as pool:
        trials = list(pool.map(try_gpu, gpus))
    findings = CheckedGpus()
    for gpu, trial in zip(gpus, trials, strict=True):
        if not trial.problem:
            findings.gpus.append(replace(gpu, uuid=trial.uuid, is_exclusive=trial.is_exclusive))
        elif trial.was_tried:
            findings.faults.append(f"GPU {gpu.label} does not work: {trial.problem}")
        elif gpu.name in listed:
            findings.gpus.append(gpu)
            findings.doubt = trial.problem
        else:
            findings.faults.append(f"GPU {gpu.label} is not listed, and {trial.problem}")
    return findings


def try_gpu(gpu: Gpu) -> Trial:
    command = [sys.executable, "-I", "-S", driver.__file__, gpu.vendor]
    output, failure = _output(command, variables([gpu]))
    if output.startswith("Traceback"):
        return Trial(f"the check cannot run ({output.splitlines()[-1]})", was_tried=False)
    if failure:
        return Trial(f"its check {failure}")
    answers = [line for line in output.splitlines() if line.startswith('["')]
    return Trial(*json.loads(answers[-1])) if answers else Trial("the check gave no answer", was_tried=False)


def _output(command: Sequence[str], added: Mapping[str, str]) -> tuple[str, str]:
    """What the command printed, and how it failed if it did."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **added},
                start_new_session=True,
            )
            code = child.wait(_TIMEOUT)
            failure = processes.how_it_ended(code) if code else ""
        except OSError as error:
            failure = f"cannot run ({error.strerror})"
        except subprocess.TimeoutExpired:
            # Not waited for: a process that is stuck in the driver may never die.
            processes.signal_trees([child.pid], signal.SIGKILL)
            failure = f"gave no answer in {_TIMEOUT} s"
        log.seek(0)
        return log.read().strip(), failure
