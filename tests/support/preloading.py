"""Tests of saved results watch calls in pytest's own process, which must therefore start with the observer library."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from dask_oarnight import observer
from dask_oarnight.observer import building

BUILDS = Path(
    sys.prefix if os.access(sys.prefix, os.W_OK) else tempfile.gettempdir(),
    f".{observer.NAME}s-{os.getuid()}",
)
_TRIED = "TESTS_TRIED_OBSERVER"
# What a child needs in order to be seen. Other children do without, as a user's would.
VARIABLES = {}


def start_again_with_observer(config):
    if observer.library:
        has_workers = config.getoption("numprocesses", None) and not hasattr(config, "workerinput")
        VARIABLES.update(building.variables(BUILDS))
        for name in () if has_workers else VARIABLES:
            del os.environ[name]
    elif _TRIED not in os.environ:
        try:
            variables = building.variables(BUILDS)
        except building.Unavailable:
            return  # The tests that need it say so.
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables | {_TRIED: "1"}
        )


def lend_build(state_directory):
    """Spares a new user's first run its second of compiling."""
    if BUILDS.exists() and not state_directory.exists():
        state_directory.mkdir(mode=0o700, parents=True)
        shutil.copytree(BUILDS, state_directory / "observer")
