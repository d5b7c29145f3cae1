"""``python -m dask_oarnight.report RUN``, as the end of each attempt calls it.

The page is published without its charts first, in case the job ends before they are drawn.
"""

import gc
import sys

from dask_oarnight.runs import files
from dask_oarnight.runs.events import Ended
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.tracking.state import RunState


def main(path: str) -> None:
    # The nodes wait for this process, which is too short-lived to need the collector.
    gc.disable()
    from dask_oarnight.report.page import render

    folder = RunFolder(path)
    # The supervisor says "ended" only once this report exists, so its verdict is taken as the end.
    verdicts = (attempt.verdict for attempt in folder.history().attempts if attempt.verdict)
    state = RunState(folder, folder.history(Ended(attempt=verdict.attempt) for verdict in verdicts))
    try:
        files.publish(folder.report, render(state, with_charts=False))
        files.publish(folder.report, render(state))
    except OSError as error:
        sys.exit(f"The report was not written: {error.strerror}. 'oarnight report' writes it later.")
    gc.freeze()


if __name__ == "__main__":
    main(sys.argv[1])
