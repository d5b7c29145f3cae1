"""Compiles the library on first use, once for each architecture and C library, and proves that it loads."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from dask_oarnight import observer

SOURCES = sorted(Path(__file__).parent.glob("*.c"))
# Programs pass null where the C library's headers promise none.
FLAGS = ("-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-delete-null-pointer-checks", "-std=gnu11")
# Linked to no version of the C library, it also loads into the older programs of a container.
_LINKING = ("-nostdlib", "-Wl,--no-as-needed,-z,lazy", "-l:libdl.so.2", "-lgcc")
_PROOF = "import ctypes; ctypes.CDLL(None).observer_tag"
_PATIENCE = 120
_SEPARATORS = re.compile("[ :]")


class Unavailable(Exception):
    """Says why, and what would help."""


def variables(folder: Path) -> dict[str, str]:
    """What a new process needs in order to load it. ``folder`` keeps the builds. Raises ``Unavailable``."""
    others = without_ours(os.environ.get("LD_PRELOAD", ""))
    # A program that was built with the address sanitizer refuses to start behind any preloaded library.
    sanitizer = os.environ.get("ASAN_OPTIONS", "").removeprefix("verify_asan_link_order=0").lstrip(":")
    return {
        "LD_PRELOAD": f"{others}:{_loaded() or ready(folder)}".lstrip(":"),
        "ASAN_OPTIONS": f"verify_asan_link_order=0:{sanitizer}".rstrip(":"),
    }


def consequence(error: Unavailable, saves_results: bool) -> str:
    loss = (
        "no result is saved for a next attempt"
        if saves_results
        else "compiled code reads frozen files as they are"
    )
    return f"The observer library cannot be used, so {loss}: {error}."


def without_ours(preloaded: str) -> str:
    return ":".join(path for path in _SEPARATORS.split(preloaded) if path and observer.NAME not in path)


def _loaded() -> str | None:
    paths = _SEPARATORS.split(os.environ.get("LD_PRELOAD", "")) if observer.library else ()
    return next((path for path in paths if observer.NAME in path), None)


def ready(folder: Path) -> Path:
    """A build that loads on this host. Raises ``Unavailable``."""
    if sys.platform != "linux":
        raise Unavailable("it needs Linux")
    source = ascii((FLAGS, _LINKING)).encode() + b"".join(
        path.read_bytes() for path in (*SOURCES, SOURCES[0].with_name("observer.h"))
    )
    stem = f"{observer.NAME}-{hashlib.sha256(source).hexdigest()[:12]}-{platform.machine()}"
    own = folder / f"{stem}-{os.confstr('CS_GNU_LIBC_VERSION') or ''}.so".replace(" ", "")
    try:
        # Nodes may have no compiler, and the frontend's build often suits them.
        for build in [] if own.exists() else sorted(folder.glob(f"{stem}-*.so")):
            with suppress(Unavailable):
                return _loadable(build)
        if not own.exists():
            _compile(own)
        return _loadable(own)
    except (OSError, subprocess.SubprocessError) as error:
        raise Unavailable(str(error)) from None


def _compile(target: Path) -> None:
    compilers = (shlex.split(name) for name in (os.environ.get("CC", ""), "cc", "gcc", "clang"))
    present = [words for words in compilers if words and shutil.which(words[0])]
    if not present:
        raise Unavailable("there is no C compiler. Install gcc, load its module, or name one in CC")
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        for compiler in present:
            result = _run([*compiler, *FLAGS, *map(str, SOURCES), "-o", str(draft), *_LINKING], "")
            if not result.returncode and draft.exists():
                draft.chmod(0o700)
                draft.rename(target)
                return
    raise Unavailable(f"the C compiler failed: {_complaint(result)}. Name one that works in CC")


def _loadable(build: Path) -> Path:
    """The loader cannot take a space or a colon, nor a file system without execution. A local copy serves then."""
    if _SEPARATORS.search(str(build)) or os.statvfs(build).f_flag & os.ST_NOEXEC:
        build = _local_copy(build)
    result = _run([sys.executable, "-I", "-S", "-c", _PROOF], str(build))
    if result.returncode:
        raise Unavailable(f"it does not load: {_complaint(result)}. Remove {build}, and it is built again")
    return build


def _local_copy(build: Path) -> Path:
    folder = Path(f"/tmp/{observer.NAME}-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise Unavailable(f"{folder} is not yours alone. Choose a state_directory with no space or colon")
    copy = folder / build.name
    if not copy.exists():
        os.rename(shutil.copy(build, folder / str(os.getpid())), copy)
    return copy


def _run(command: list[str], preloaded: str) -> "subprocess.CompletedProcess[str]":
    environment = os.environ | {"LD_PRELOAD": preloaded}
    return subprocess.run(
        command, input="", capture_output=True, errors="replace", env=environment, timeout=_PATIENCE
    )


def _complaint(result: "subprocess.CompletedProcess[str]") -> str:
    lines = result.stderr.splitlines()
    errors = (line for line in lines if "error" in line.lower())
    return next(errors, lines[0] if lines else f"exit status {result.returncode}")[:200]
