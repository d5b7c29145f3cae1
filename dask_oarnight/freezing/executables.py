"""Programs that are not Python scripts: how to tell one, how it is started, and which others it names."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dask_oarnight.freezing.selection import ENVIRONMENT_MARKS

_ELF = b"\x7fELF"
_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".ksh", ".oar", ".slurm", ".sbatch", ".pbs")
_SYSTEMS_FOLDERS = ("/bin", "/sbin", "/usr", "/nix", "/gnu", "/cvmfs")
_LONGEST_SCRIPT = 2**20
# A word that ends as a script does, or that is a path with no suffix.
_PROGRAM = re.compile(
    r"(?<![^\s;&|('\"])(?:[\w.+/-]+\.(?:py|sh|exe|out|x|R|jl|pl)|[\w.+/-]*/[\w+-]+)(?![^\s;&|)'\"])"
)


def _start_of(path: str, size: int = 256) -> bytes:
    with suppress(OSError):  # Whoever reads it next says why.
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(size)
    return b""


def is_compiled(path: str) -> bool:
    return _start_of(path).startswith(_ELF)


def script_text(path: str) -> str:
    """The start of a script, to look for words in. Empty for a compiled program."""
    return "" if is_compiled(path) else _start_of(path, _LONGEST_SCRIPT).decode(errors="replace")


def _first_line(path: str) -> list[str]:
    """As Linux reads it: the interpreter, and at most one argument."""
    line = os.fsdecode(_start_of(path).partition(b"\n")[0])
    return line[2:].strip().split(None, 1) if line.startswith("#!") else []


def is_python(path: str) -> bool:
    """Unless it says otherwise."""
    if path.endswith((".py", ".ipynb")):
        return True
    if interpreter := _first_line(path):
        return "python" in " ".join(interpreter)
    return not path.endswith(_SHELL_SUFFIXES) and not is_compiled(path)


def interpreter(path: str) -> list[str]:
    """The words before the path that run it, so that a script needs no permission to execute."""
    return [] if is_compiled(path) else _first_line(path) or ["/usr/bin/env", "bash"]


def is_installed(path: str) -> bool:
    """Whether it is the system's or an environment's, or on ``PATH`` outside the user's folders."""
    folders = Path(path).parents
    if any((folder / mark).exists() for folder in folders[:6] for mark in ENVIRONMENT_MARKS):
        return True
    if Path.cwd() in folders[:-1] or Path.home() in folders[:-1]:
        return False
    on_path = (os.path.realpath(folder) for folder in os.get_exec_path())
    return any(map(Path(path).is_relative_to, (*_SYSTEMS_FOLDERS, sys.prefix, *on_path)))


def named_files(lines: Iterable[str], directory: str) -> list[str]:
    """The user's files that those lines of shell name as they would a program."""
    words = {word for line in lines for word in _PROGRAM.findall(line)}
    paths = (os.path.normpath(os.path.join(directory, word)) for word in words)
    own = (Path(directory), Path.home())
    return sorted(
        path
        for path in paths
        if os.path.isfile(path) and any(map(Path(path).is_relative_to, own)) and not is_installed(path)
    )


def is_program(path: str) -> bool:
    """On some file systems, every file is executable."""
    return not path.endswith(".py") and (path.endswith(".sh") or _start_of(path).startswith((b"#!", _ELF)))


def named_programs(lines: Iterable[str], directory: str) -> list[str]:
    return list(filter(is_program, named_files(lines, directory)))
