"""File operations that are safe on NFS, without ``flock``."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

HOST = os.uname().nodename
# Enough for a launch.
_ROOM = 2**16


def private_opener(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def publish(path: Path, content: str) -> None:
    """Write a private file that readers see whole or not at all."""
    with publishing(path) as file:
        file.write(content.encode("utf-8", "surrogateescape"))


@contextmanager
def publishing(path: Path) -> Iterator[IO[bytes]]:
    """As ``publish``, for content that is written piece by piece."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(draft, "wb", opener=private_opener) as file:
            yield file
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def publish_json(path: Path, content: Any) -> None:
    publish(path, json.dumps(content))


def see_new_files(directory: Path) -> None:
    """NFS hides a new file, for up to a minute, from a client that has looked for it. Opening its folder ends that."""
    with suppress(OSError):  # What is read next says what is wrong.
        os.close(os.open(directory, os.O_RDONLY))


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


def read_folder(directory: str) -> list[tuple[str, dict[str, Any]]]:
    """The stem and the content of each JSON file that is whole. Nothing, if there is no such folder."""
    try:
        names = os.listdir(directory)
    except OSError:
        return []
    found = ((name[:-5], read_json(f"{directory}/{name}")) for name in names if name.endswith(".json"))
    return [(stem, content) for stem, content in found if content]


def tail(path: Path, lines: int) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 400 * lines))
            return "\n".join(file.read().decode(errors="replace").rstrip().splitlines()[-lines:])
    except OSError:
        return ""


def is_lack_of_room(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def lack_of_room(directory: str | Path) -> OSError | None:
    """By writing, since a quota does not show in the free space."""
    import tempfile

    try:
        with tempfile.NamedTemporaryFile(dir=directory, prefix=".oarnight-") as probe:
            probe.write(bytes(_ROOM))
    except OSError as error:
        return error if is_lack_of_room(error) else None
    return None


def no_room(place: str | Path, error: OSError) -> str:
    what = "quota" if error.errno == errno.EDQUOT else "disk"
    return f"The {what} was full at {place} ({error.strerror})."


def first_to_mark(path: Path, owner: str = HOST) -> bool:
    """Whether this call created the mark. Creating a link is atomic on every version of NFS."""
    try:
        path.symlink_to(owner)
    except FileExistsError:
        return False
    return True
