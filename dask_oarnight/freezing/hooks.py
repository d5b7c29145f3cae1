"""Puts a process, and the Python processes that it starts, behind a view."""

import json
import os
import sys
from typing import Any

from dask_oarnight import observer
from dask_oarnight.freezing import commands, file_hooks, import_hooks, view
from dask_oarnight.freezing.view import View


def use(seen: View | None) -> None:
    """With None, this process sees the live files again."""
    view.current = seen
    for entry in [
        entry for entry in sys.path_importer_cache if not view.is_installed(os.path.join(entry, ""))
    ]:
        del sys.path_importer_cache[entry]
    others = [
        entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != commands.STARTUP
    ]
    os.environ["PYTHONPATH"] = os.pathsep.join([commands.STARTUP, *(others if others != [""] else ())])
    os.environ[commands.VIEW] = json.dumps(seen.arguments) if seen else ""
    for module in (file_hooks, import_hooks, commands):
        module.install()


def inherit() -> None:
    """As a child's interpreter starts."""
    use(View(*json.loads(os.environ[commands.VIEW])))
    if observer.library:
        observer.library.observer_python_is_ready()
    script = sys.argv[0]
    if view.as_read(script) != script:
        sys.addaudithook(_run_booked_script)


def _run_booked_script(event: str, arguments: tuple[Any, ...]) -> None:
    """The interpreter opens its script in compiled code, just after this event."""
    if event == "cpython.run_file":
        # It could not resolve the folder of a script that is gone.
        if sys.path[:1] == [os.path.dirname(sys.argv[0])]:
            sys.path[0] = os.path.dirname(os.path.realpath(arguments[0]))
        import_hooks.run_as_main(arguments[0], vars(sys.modules["__main__"]))
        sys.exit()
