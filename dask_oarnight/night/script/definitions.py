"""The ``__main__`` of a booked function, as a ``spawn`` or ``forkserver`` child imports it."""

import sys

from dask_oarnight.night.script import function as _function

_function.define_in_child()
globals().update({name: value for name, value in vars(sys.modules["__main__"]).items() if name[:2] != "__"})
