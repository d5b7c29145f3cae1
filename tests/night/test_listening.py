"""The thread that waits for the order to stop, as its process ends."""

import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from dask_oarnight.transport import messages
from dask_oarnight.transport.link import tls
from dask_oarnight.transport.tls import new_certificate

# Its first exit handler runs after ours, and keeps it alive until its input ends.
SCRIPT = """
import atexit, os, sys, threading
from types import SimpleNamespace
from unittest import mock

process = os.getpid()

@atexit.register
def linger():
    if os.getpid() == process:
        print("lingering", flush=True)
        sys.stdin.read()

from dask_oarnight.night import context

plan = SimpleNamespace(supervisor=("127.0.0.1", int(sys.argv[1])), deadline=0, code_version=1)
with mock.patch.multiple(context, RunFolder=mock.DEFAULT, Plan=mock.DEFAULT, Recorder=mock.DEFAULT) as made:
    os.environ.update({context.process.RUN: "run", context.process.ATTEMPT: "1"})
    made["Plan"].read.return_value = plan
    made["RunFolder"].return_value.certificate = sys.argv[2]
    context.session().is_worker = True
    run = context.current_run()
"""
NEVER_ENDING_CALLBACK = """
began = threading.Event()
run.on_interrupt(lambda: (began.set(), threading.Event().wait()))
print("ready", flush=True)
began.wait(60)
"""


@contextmanager
def listener(tmp_path, ending):
    """The process, and the supervisor's end of its link."""
    certificate = tmp_path / "pem"
    certificate.write_text(new_certificate("run"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        command = [sys.executable, "-c", SCRIPT + ending, str(server.getsockname()[1]), certificate]
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process,
            tls(certificate, server=True).wrap_socket(server.accept()[0], server_side=True) as link,
        ):
            link.settimeout(60)
            assert link.recv(1000) == messages.ListenerGreeting().encode()
            yield process, link
    assert process.returncode == 0


def order_the_stop(link):
    link.sendall(messages.Stop(patience=1).encode())
    return messages.decode(link.recv(1000))


@pytest.mark.parametrize("in_callback", [False, True])
def test_it_hangs_up_before_openssl_frees_what_it_reads_with(tmp_path, in_callback):
    with listener(tmp_path, NEVER_ENDING_CALLBACK if in_callback else "") as (process, link):
        if in_callback:
            assert process.stdout.readline() == "ready\n"
            assert order_the_stop(link) == messages.Heard(1)
        assert process.stdout.readline() == "lingering\n"
        with suppress(ssl.SSLEOFError, ConnectionError):
            assert link.recv(1000) == b""


def test_a_fork_that_ends_leaves_its_parent_listening(tmp_path):
    ending = "os.fork() or sys.exit()\nos.wait()\n" + NEVER_ENDING_CALLBACK
    with listener(tmp_path, ending) as (process, link):
        assert process.stdout.readline() == "ready\n"
        assert order_the_stop(link) == messages.Heard(1)
