"""Talks to a site's frontend through the system's ssh, over one shared connection."""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from dask_oarnight import errors, text
from dask_oarnight.backends.base import logger
from dask_oarnight.errors import BackendDown, OARNightError, Refused
from dask_oarnight.sites.protocol import ANSWER_MARK, VERSION

# Relative to the home directory there.
SETUP_DIRECTORY = ".local/share/oarnight"
DEFAULT_PYTHON = f"{SETUP_DIRECTORY}/venv/bin/python"
# The home directory must not be on sys.path: it may hold a "random.py".
_SERVE = "import sys; del sys.path[0]; from dask_oarnight.sites.server import main; main()"
_UNREACHABLE = 255


@dataclass(frozen=True)
class Frontend:
    """The host of a site on which jobs are submitted."""

    site: str
    host: str
    python: str = DEFAULT_PYTHON
    state_directory: str | None = None

    def ssh(self, command: list[str], *options: str) -> list[str]:
        sockets = Path.home() / ".ssh"
        sockets.mkdir(mode=0o700, exist_ok=True)
        settings = ["ControlMaster=auto", f'ControlPath="{sockets}/oarnight-%C"', "ControlPersist=60"]
        settings += ["ConnectTimeout=20", "ServerAliveInterval=15"]
        settings += [] if sys.stdin and sys.stdin.isatty() else ["BatchMode=yes"]
        flags = [word for setting in settings for word in ("-o", setting)]
        return ["ssh", "-T", *options, *flags, "--", self.host, text.shell_line(command)]

    def oarnight(self, *words: str) -> list[str]:
        state = ["--state-directory", self.state_directory] if self.state_directory else []
        return [self.python, "-m", "dask_oarnight", *words, *state]

    def ask(
        self, op: str, send: Path | None = None, receive: IO[bytes] | None = None, **arguments: Any
    ) -> Any:
        """One exchange: a line of JSON each way, which a file may follow. Nothing goes on a command line."""
        question = {"protocol": VERSION, "op": op, "site": self.site, "state": self.state_directory}
        logger.debug("$ ssh %s: %s", self.host, op)
        with (
            tempfile.TemporaryFile() as given,
            tempfile.TemporaryFile() as output,
            tempfile.TemporaryFile() as log,
        ):
            given.write(
                json.dumps(
                    question | {"arguments": arguments, "verbose": logger.isEnabledFor(logging.DEBUG)}
                ).encode()
                + b"\n"
            )
            with open(send or os.devnull, "rb") as attachment:
                shutil.copyfileobj(attachment, given)
            given.seek(0)
            try:
                code = subprocess.run(
                    self.ssh([self.python, "-c", _SERVE]), stdin=given, stdout=output, stderr=log
                ).returncode
            except OSError as error:
                raise BackendDown(f"Cannot run ssh: {error.strerror}.") from None
            output.seek(0)
            log.seek(0)
            complaint = log.read().decode(errors="replace").strip()
            logger.debug("%s", complaint)
            line = next((line for line in output if line.startswith(ANSWER_MARK)), None)
            if line is None or code == _UNREACHABLE:
                raise self._failure(code, " ".join(complaint.splitlines()[-2:]))
            if code or not line.endswith(b"\n"):
                last_words = " ".join(complaint.splitlines()[-1:])
                raise BackendDown(
                    f"The answer of {self.site} ended early. Run the command again. {last_words}".strip()
                )
            answer = json.loads(line[len(ANSWER_MARK) :])
            if "error" in answer:
                kind = getattr(errors, answer["kind"], OARNightError)
                raise kind(answer["error"])
            if receive:
                shutil.copyfileobj(output, receive)
                receive.seek(0)
        return answer["answer"]

    def _failure(self, code: int, complaint: str) -> OARNightError:
        if code == _UNREACHABLE:
            return BackendDown(f"Cannot reach {self.site} with 'ssh {self.host}': {complaint}")
        return Refused(
            f"dask-oarnight does not run at {self.site} ({complaint}). Run 'oarnight setup {self.site}'."
        )
