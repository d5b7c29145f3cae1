"""Each Python child of a run finds this file on ``PYTHONPATH``, and so imports the booked code.

The child may be any Python, with or without this package. Its own ``sitecustomize`` still runs.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if entry != _HERE]

if os.environ.get("OARNIGHT_VIEW"):
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(_HERE))))
    try:
        try:
            __import__("dask_oarnight")
        finally:
            sys.path.pop()
        from dask_oarnight.freezing import hooks

        hooks.inherit()
    except Exception:  # This Python is too old, or the run has been removed.
        pass

_OURS = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if __name__ not in str(error):
        raise
finally:
    sys.modules.setdefault(__name__, _OURS)
