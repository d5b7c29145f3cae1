"""Runs a shell script or an executable in the place of the script's process."""

import os
import signal
import sys
from typing import NoReturn

from dask_oarnight.freezing import executables, view
from dask_oarnight.freezing.program import Program
from dask_oarnight.night.common.plan import Plan

_CANNOT_EXECUTE = 126


def become(program: Program, plan: Plan) -> NoReturn:
    assert view.current
    booked = view.as_read(program.script)
    with view.suspended():
        view.current.log.program_starts(is_python=False)
        interpreter = executables.interpreter(booked)
        is_as_typed = os.path.realpath(program.argv[0]) == program.script
    # Under its own name, an edited script is read as it was booked only through the observer library.
    is_readable = booked == program.script or plan.booked_table
    name = (program.argv[0] if is_as_typed else program.script) if is_readable else booked
    words = [*interpreter, name] if interpreter else [program.argv[0]]
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(interpreter[0] if interpreter else booked, [*words, *program.argv[1:]])
    except OSError as error:
        print(f"oarnight: {words[0]} cannot be run on this node: {error.strerror}.", file=sys.stderr)
        sys.exit(_CANNOT_EXECUTE)
