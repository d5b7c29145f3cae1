"""``error.json``: why an attempt's script failed, for the supervisor to quote."""

from contextlib import suppress
from dataclasses import dataclass

from dask_oarnight.runs import files, typed_json
from dask_oarnight.runs.paths import RunPaths


@dataclass(frozen=True)
class ScriptError:
    """Its fields are the file's keys."""

    # What follows "The script failed with".
    summary: str
    traceback: str = ""

    def write(self, run: RunPaths, attempt: int) -> bool:
        """Returns whether it could."""
        with suppress(OSError):  # The script's exit status still says that it failed.
            files.publish_json(run.script_error(attempt), vars(self))
            return True
        return False

    @classmethod
    def read(cls, run: RunPaths, attempt: int) -> "ScriptError | None":
        stored = files.read_json(run.script_error(attempt))
        return typed_json.load(cls, stored) if stored else None
