"""Imported before a node's fork server starts, to do once what each of its workers would do as it starts.

Never the user's modules: CUDA, threads and random generators do not survive a fork.
"""

from dask_oarnight import dask_internals
from dask_oarnight.collector import lasting_objects
from dask_oarnight.freezing import file_hooks

with lasting_objects():
    from distributed.versions import get_versions

    import dask_oarnight.night.worker.main  # noqa: F401

    get_versions()
    file_hooks.install()
    dask_internals.read_system_certificates()
