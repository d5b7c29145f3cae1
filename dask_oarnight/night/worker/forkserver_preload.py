"""Imported by a node's fork server, to do once what each of its workers would do as it starts.

Never the user's modules: CUDA, threads and random generators do not survive a fork.
"""

from dask_oarnight.night.common.process import lasting_imports

with lasting_imports():
    import tornado.netutil
    from distributed.versions import get_versions

    import dask_oarnight.night.worker.main  # noqa: F401

    get_versions()
    # Tornado reads all of the system's certificates at a process's first TLS connection.
    if callable(read_certificates := getattr(tornado.netutil, "_client_ssl_defaults", None)):
        read_certificates()
