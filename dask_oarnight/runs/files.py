"""File operations that are safe on NFS, without ``flock``."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dask_oarnight.errors import OARNightError

HOST = os.uname().nodename
# No holder needs this long, so an older claim from another host was left by a dead process.
_CLAIM_LIFETIME = 900


def private_opener(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def publish(path: Path, content: str) -> None:
    """Write a private file that readers see whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(draft, "w", encoding="utf-8", errors="surrogateescape", opener=private_opener) as file:
            file.write(content)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def publish_json(path: Path, content: Any) -> None:
    publish(path, json.dumps(content))


def read_bytes(path: str | Path) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def read_json(path: str | Path) -> dict[str, Any]:
    """The file's content, or nothing if it is absent or damaged."""
    try:
        content = json.loads(read_bytes(path))
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def tail(path: Path, lines: int) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 400 * lines))
            return "\n".join(file.read().decode(errors="replace").rstrip().splitlines()[-lines:])
    except OSError:
        return ""


def first_to_mark(path: Path, owner: str = HOST) -> bool:
    """Whether this call created the mark. Creating a link is atomic on every version of NFS."""
    try:
        path.symlink_to(owner)
    except FileExistsError:
        return False
    return True


def _latest_claim(directory: Path) -> int:
    return max((int(name) for name in os.listdir(directory) if name.isdigit()), default=0)


def _is_held(claim_path: Path) -> bool:
    try:
        host, pid, since = os.readlink(claim_path).split()
        if host == HOST:
            os.kill(int(pid), 0)
    except (OSError, ValueError):
        return False
    return time.time() - float(since) < _CLAIM_LIFETIME


def is_claimed(directory: Path) -> bool:
    return directory.is_dir() and _is_held(directory / str(_latest_claim(directory)))


@contextmanager
def claim(directory: Path, patience: float = 180) -> Iterator[None]:
    """Keep other processes out. Claims are numbered, so a dead one is passed over and never stolen."""
    directory.mkdir(exist_ok=True)
    give_up = time.monotonic() + patience
    while True:
        number = _latest_claim(directory) + 1
        mine = directory / str(number)
        free = not _is_held(directory / str(number - 1))
        if free and first_to_mark(mine, f"{HOST} {os.getpid()} {time.time()}"):
            if _latest_claim(directory) == number:
                break
            mine.unlink(missing_ok=True)
        if time.monotonic() > give_up:
            raise OARNightError("Another oarnight command is still working on this run. Try again shortly.")
        time.sleep(0.05)
    (directory / str(number - 3)).unlink(missing_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            first_to_mark(directory / str(number + 1), "released")
            (directory / str(number - 2)).unlink(missing_ok=True)
