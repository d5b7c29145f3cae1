"""The lines of ``job_script_prologue`` that failed. The launcher goes on, as a job script does, and leaves a mark."""

import re
from contextlib import suppress
from pathlib import Path

from dask_oarnight.runs.paths import RunPaths

_MARK = "oarnight: the prologue failed at line"
# Only bash tells. What fails inside a file that the prologue reads is that file's business.
TRAP = f"""trap 'oarnight_status=$?; [ "${{FUNCNAME[0]-}}" != oarnight_prologue ] || echo "{_MARK} $LINENO with $oarnight_status" >&2' ERR"""  # noqa: E501
_FAILURE = re.compile(rf"{_MARK} (\d+) with (\d+)")
_MOST, _LONGEST_OUTPUT = 3, 2**20


def read(run: RunPaths, log: Path) -> list[str]:
    """A sentence for each, from the log of a process that the launcher started."""
    found = []
    with suppress(OSError, IndexError), log.open(errors="replace") as file:  # It has not run.
        said = ""
        for printed in filter(str.strip, file.read(_LONGEST_OUTPUT).splitlines()):
            if failure := _FAILURE.search(printed):
                line = run.prologue.read_text(errors="replace").split("\n")[int(failure[1]) - 1].strip()
                words = f"The prologue's line `{line[:200]}` failed with status {failure[2]}"
                found.append(f"{words}: {said}." if said else f"{words}.")
            error = re.sub(rf"^{re.escape(str(run.prologue))}: line \d+: ", "", printed)
            said = "" if failure else error[:300].rstrip(".")
    return found[:_MOST]
