"""A real mongod on loopback, which asks for a password."""

import os
import shutil
import socket
import subprocess
import uuid
from urllib.parse import quote

from pymongo import MongoClient
from pymongo.errors import ConnectionFailure

from support.site import until

# Whichever way it is escaped, it holds this word.
SECRET = "hunter2"
PASSWORD = f"p@ss/{SECRET}:é"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Mongod:
    def __init__(self, directory):
        self._directory = directory
        self.host = f"127.0.0.1:{free_port()}"

    def __enter__(self):
        program = os.environ.get("OARNIGHT_MONGOD") or shutil.which("mongod")
        assert program, "These tests need mongod: on PATH, or named by OARNIGHT_MONGOD."
        self._log = self._directory / "mongod.log"
        options = ["--dbpath", self._directory, "--logpath", self._log, "--auth", "--nounixsocket"]
        options += ["--bind_ip", "127.0.0.1", "--port", self.host.partition(":")[2]]
        self._process = subprocess.Popen([program, *options, "--wiredTigerCacheSizeGB", "0.25"])
        try:
            with MongoClient(self.host, serverSelectionTimeoutMS=500) as first:
                until(lambda: self._answers(first), what=self._log.read_text)
                first.admin.command("createUser", "alice", pwd=PASSWORD, roles=["root"])
        except BaseException:
            self._process.kill()
            raise
        self.client = MongoClient(self.url(""))
        return self

    def _answers(self, client):
        assert self._process.poll() is None, self._log.read_text()[-3000:]
        try:
            return client.admin.command("ping")
        except ConnectionFailure:
            return False

    def __exit__(self, *_):
        self.client.close()
        self._process.kill()
        self._process.wait()

    def url(self, database, password=PASSWORD):
        return f"mongodb://alice:{quote(password, safe='')}@{self.host}/{database}?authSource=admin"

    def new_database(self):
        return self.client[f"db{uuid.uuid4().hex[:8]}"]
