"""Keeps a run's folder of results apart from an older one of the same name. ``stage_out`` and ``fetch`` share it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# The pieces of one table. Two tables in one folder read as one, even where no two names are equal.
_PIECE = re.compile(r"(part[.-]\d|[0-9a-f]{32}).*")


def beside(folder: Path, run_id: str) -> Path:
    """``out.3fa85f64`` for ``out``, on the same disk. Inside it and hidden, if its parent is not the user's."""
    real = Path(os.path.realpath(folder))
    if os.path.ismount(real) or not os.access(real.parent, os.W_OK):
        return real / f".{run_id}"
    return real.with_name(f"{real.stem}.{run_id}{real.suffix}")


def is_piece(name: str) -> bool:
    return bool(_PIECE.fullmatch(name))


def holds_a_table(folder: Path) -> bool:
    """Its pieces may be in folders such as ``year=2026``."""
    with suppress(OSError):  # It is no folder.
        return any(
            is_piece(name) or ("=" in name and holds_a_table(folder / name)) for name in os.listdir(folder)
        )
    return False


def would_mix(new: Path, old: Path) -> bool:
    """Whether a name is in both folders, or both hold a table; at any depth."""
    if not new.is_dir() or not old.is_dir() or (holds_a_table(new) and holds_a_table(old)):
        return True
    return any(would_mix(new / name, old / name) for name in set(os.listdir(new)) & set(os.listdir(old)))


def merge(new: Path, old: Path) -> Iterator[Path]:
    """Move all of ``new`` into ``old``, which must not mix with it. Yields each file's new path before it moves."""
    for entry in list(new.iterdir()):
        if entry.is_dir() and not entry.is_symlink():
            (old / entry.name).mkdir(exist_ok=True)
            yield from merge(entry, old / entry.name)
        else:
            yield old / entry.name
            entry.rename(old / entry.name)
    new.rmdir()
