"""Makes each Python of a test cheaper to start. An attempt starts half a dozen, and they live for seconds."""

import atexit
import gc
import os
import sys


class LateNumPy:
    """Dask imports NumPy at once only to allocate its buffers, which it can do without."""

    @staticmethod
    def find_spec(name, *_):
        if name == "numpy":
            importer = sys._getframe(1)
            while importer.f_code.co_filename.startswith("<frozen"):
                importer = importer.f_back
            if importer.f_globals.get("__name__") == "distributed.protocol.utils":
                raise ModuleNotFoundError(name)


class NoMatplotlib:
    """With the tests' MPLBACKEND it refuses to load, but only after most of its imports."""

    @staticmethod
    def find_spec(name, *_):
        if name == "matplotlib" and os.environ.get("MPLBACKEND") == "none":
            raise ImportError("MPLBACKEND is none")


sys.meta_path[:0] = [LateNumPy, NoMatplotlib]
# Imports leave little garbage, and the collector would search for it hundreds of times.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
# Tornado reads every authority's certificate, and none is within reach.
os.environ.setdefault("SSL_CERT_FILE", os.devnull)
