"""Runs ``oarnight`` commands in forks of a process that has done their imports, which are most of their cost.

Each command still has a process, an environment, descriptors and an exit status of its own.
"""

import atexit
import gc
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from importlib import import_module

# What the commands import only once they need it.
_LATE_IMPORTS = """
    cryptography.x509 dask.config holidays.countries psutil rich.console rich.table yaml
    dask_oarnight.follow dask_oarnight.report.page dask_oarnight.transport.tls
"""
# By the words that lead to their host and user.
_idle_servers = defaultdict(list)


def run(prefix, words, directory, environment, input):
    """As ``subprocess.run``, for ``oarnight WORDS`` behind that prefix."""
    server = _take_server(prefix)
    request = {"words": words, "directory": directory, "environment": environment, "input": input}
    try:
        print(json.dumps(request), file=server.stdin, flush=True)
        answer = server.stdout.readline()
        assert answer, "The command server has died."
    except BaseException:
        server.kill()
        raise
    _idle_servers[tuple(prefix)].append(server)
    return subprocess.CompletedProcess(["oarnight", *words], *json.loads(answer))


def _take_server(prefix):
    idle = _idle_servers[tuple(prefix)]
    while idle:
        server = idle.pop()
        if server.poll() is None:
            return server
        server.communicate()  # It went down with its testbed.
    coverage = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("COVERAGE_")]
    command = [*prefix, "env", "LANG=C.UTF-8", *coverage, sys.executable, "-I", __file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@atexit.register
def stop_servers(prefix=None):
    for idle in [_idle_servers[tuple(prefix)]] if prefix else _idle_servers.values():
        while idle:
            idle.pop().communicate()


def _import_commands():
    # Dask reads its settings as it is imported, and must find none.
    inherited = dict(os.environ)
    os.environ["HOME"] = "/nonexistent"
    from dask_oarnight.cli import main

    for name in main.list_commands(None):
        main.get_command(None, name)
    for name in _LATE_IMPORTS.split():
        import_module(name)
    os.environ.clear()
    os.environ.update(inherited)
    gc.freeze()
    return main


def _become(request, streams):
    for descriptor, stream in enumerate(streams):
        os.dup2(stream.fileno(), descriptor)
    os.chdir(request["directory"])
    os.environ.update(request["environment"], PWD=request["directory"])
    sys.argv = [os.path.join(os.path.dirname(sys.executable), "oarnight"), *request["words"]]


def _serve():
    main = _import_commands()
    # Not sys.stdin, whose buffer the commands inherit.
    with open(os.dup(0)) as requests:
        for request in map(json.loads, requests):
            with _stream(request["input"]) as given, _stream() as output, _stream() as errors:
                child = os.fork()
                if not child:
                    _become(request, (given, output, errors))
                    break
                code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
                output.seek(0)
                errors.seek(0)
                print(json.dumps([code, output.read(), errors.read()]), flush=True)
        else:
            return
    main()


def _stream(content=""):
    file = tempfile.TemporaryFile("w+")  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


if __name__ == "__main__":
    _serve()
