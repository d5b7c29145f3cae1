"""Records what a real batch system answers to our commands, for ``tests/fixtures/answers``.

Run it as a testbed's user, on a fresh cluster: ``capture.py oar|slurm >FILE``. With Slurm's accounting
database and ``MinJobAge=20``, it also asks about jobs that the controller has forgotten.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from dask_oarnight import backends
from dask_oarnight.backends import base
from dask_oarnight.errors import OARNightError
from dask_oarnight.options.request import Request
from dask_oarnight.planning.calendar import Period

NAME = "night.0123abcd.1"
SCRIPTS = {"running": "sleep 300", "failed": "exit 3", "killed": "kill -9 $$", "deleted": "sleep 300"}


def submit(system, script, later=False):
    tomorrow = time.strftime("%Y-%m-%d 19:00:00", time.localtime(time.time() + 86400))
    if system == "oar":
        words = ["oarsub", "--name", NAME, "-l", "core=1,walltime=1", *["-r", tomorrow] * later, script]
    else:
        words = [
            "sbatch",
            "--parsable",
            "-J",
            NAME,
            "-t",
            "60",
            *["--begin=tomorrow"] * later,
            "--wrap",
            script,
        ]
    return subprocess.check_output(words, text=True).rpartition("OAR_JOB_ID=")[2].split()[0]


def main(system):
    backend, calls, captures = backends.load(system, Path()), [], {}

    def recording(command, *arguments, **options):
        result = base.call(command, *arguments, **options)
        calls.append([" ".join(command), result.returncode, result.stdout, result.stderr])
        return result

    def capture(title, question, job_id=None):
        calls.clear()
        try:
            question()
        except OARNightError as error:
            print(title, error, file=sys.stderr)
        captures[title] = {"job_id": job_id, "calls": list(calls)}

    def wait_for(job_id, phase):
        while backend.query([job_id])[job_id].phase != phase:
            time.sleep(0.5)

    sys.modules[type(backend).__module__].call = recording
    jobs = {title: submit(system, script) for title, script in SCRIPTS.items()}
    jobs |= {"waiting": submit(system, "true", later=True), "absent": "9999"}
    wait_for(jobs["deleted"], "running")
    backend.cancel(jobs["deleted"])
    for title in ("failed", "killed", "deleted"):
        wait_for(jobs[title], "ended")
    wait_for(jobs["running"], "running")
    for title, job_id in jobs.items():
        capture(title, lambda job_id=job_id: backend.query([job_id]), job_id)
    now = int(time.time())
    capture("version", backend.version)
    capture("identity", backend.identity)
    capture("own jobs", backend.own_jobs)
    capture("planning", lambda: backend.availability(Request(), Period(now, now + 3 * 86400), ()))
    has_accounting = system == "slurm" and not subprocess.run(["sacct"], capture_output=True).returncode
    for title in ("failed", "killed", "deleted") if has_accounting else ():
        while subprocess.run(["scontrol", "show", "job", jobs[title]], capture_output=True).returncode == 0:
            time.sleep(1)
        capture(f"forgotten {title}", lambda title=title: backend.query([jobs[title]]), jobs[title])
    json.dump(captures, sys.stdout, indent=1)


if __name__ == "__main__":
    main(sys.argv[1])
