"""Packs files for a site, and unpacks them. Paths in an archive mirror the sender's absolute paths."""

import io
import os
import shutil
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from dask_oarnight.errors import BackendDown, OARNightError
from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.snapshot import signature
from dask_oarnight.runs.files import private_opener, publish_json
from dask_oarnight.runs.paths import BROUGHT_COMMIT, RunPaths


def files_under(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    for directory, folders, names in os.walk(path):
        folders[:] = [name for name in folders if name != "__pycache__"]
        yield from (found for name in names if os.path.isfile(found := os.path.join(directory, name)))


def code_of(program: Program, state_directory: Path) -> tuple[list[str], list[str]]:
    """The folders that the program imports from, and the files that a booking here would freeze."""
    roots = program.import_roots()
    return roots, program.select(roots, leave_out=state_directory).files


def note_sent(mirror: RunPaths, code: Iterable[str]) -> None:
    """So that ``status`` can tell what has changed here since."""
    publish_json(mirror.sent_list, {path: signature(path) for path in code})


def pack(paths: Iterable[str], output: IO[bytes], commit: str | None = None) -> None:
    """Code comes with its ``commit``, which is empty outside a repository."""
    with tarfile.open(fileobj=output, mode="w|", dereference=True) as archive:
        for path in dict.fromkeys(paths):
            archive.add(path, recursive=False)
        if commit is not None:
            _add_commit(archive, commit)


def _add_commit(archive: tarfile.TarFile, commit: str) -> None:
    member = tarfile.TarInfo(BROUGHT_COMMIT)
    member.size = len(commit)
    archive.addfile(member, io.BytesIO(commit.encode()))


def renew(path: Path, newer: Iterable[str], commit: str) -> None:
    """Put today's version of those files in an archive."""
    names, draft = dict.fromkeys(newer), path.with_name(f".{path.name}.new")
    with (
        path.open("rb") as old,
        open(draft, "wb", opener=private_opener) as output,
        tarfile.open(fileobj=output, mode="w|", dereference=True) as archive,
    ):
        for name, member, content in members(old):
            if name not in names and member.name != BROUGHT_COMMIT:
                archive.addfile(member, content)
        for name in names:
            archive.add(name, recursive=False)
        _add_commit(archive, commit)
    draft.replace(path)


def members(stream: IO[bytes]) -> Iterator[tuple[str, tarfile.TarInfo, IO[bytes]]]:
    """Each plain file of the archive, with the absolute path that it had."""
    with whole(), tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            if ".." in member.name.split("/"):
                raise OARNightError(f"The archive holds a path that leaves its folder: {member.name!r}.")
            if member.isfile() and (content := archive.extractfile(member)):
                yield "/" + member.name.lstrip("/"), member, content
        # tarfile takes a stream that stops between two files for one that has its closing block.
        if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
            raise tarfile.ReadError


@contextmanager
def whole() -> Iterator[None]:
    """Around the reading of an archive that may have been cut short."""
    try:
        yield
    except tarfile.ReadError:
        raise BackendDown("The transfer ended early, so files are missing. Run the command again.") from None


def write(target: str, member: tarfile.TarInfo, content: IO[bytes]) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    draft = Path(f"{target}.oarnight-part")
    try:
        with whole(), draft.open("wb") as file:
            shutil.copyfileobj(content, file)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    os.chmod(target, member.mode & 0o755 | 0o600)
    os.utime(target, (member.mtime, member.mtime))


def unpack(stream: IO[bytes], root: str) -> list[str]:
    """Returns the paths as the sender had them."""
    paths = []
    for path, member, content in members(stream):
        write(root + path, member, content)
        paths.append(path)
    return paths
