"""Lets the tests run commands in the other containers, with no access to the Docker engine.

    control.py SOCKET           be a container's first process, and serve
    control.py SOCKET CMD...    run CMD there as root, on our own standard streams

The socket is on a shared volume. It still works when a test has killed sshd or cut the network.
"""

import json
import os
import signal
import socket
import sys


def serve(path):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.chmod(os.path.dirname(path), 0o700)
    if os.path.exists(path):
        os.remove(path)
    server = socket.socket(socket.AF_UNIX)
    server.bind(path)
    server.listen(64)
    while True:
        with server.accept()[0] as caller:
            if os.fork() == 0:
                try:
                    answer(caller)
                finally:
                    os._exit(0)


def answer(caller):
    import subprocess

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    stdin, stdout, stderr = socket.recv_fds(caller, 1, 3)[1]
    code = subprocess.call(json.load(caller.makefile()), stdin=stdin, stdout=stdout, stderr=stderr, cwd="/")
    caller.sendall(bytes([code if code >= 0 else 128 - code]))


def call(path, command):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(path)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps(command).encode())
        server.shutdown(socket.SHUT_WR)
        return (server.recv(1) or b"\xff")[0]


if __name__ == "__main__":
    sys.exit(call(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else serve(sys.argv[1]))
