"""Tasks' values, to and from bytes and files."""

import base64
import hashlib
import io
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from dask_oarnight.freezing import code
from dask_oarnight.runs.files import private_opener
from dask_oarnight.saving.store.records import Value
from dask_oarnight.saving.store.results import NUMBERS, ResultUnpickler, live_class

# A value up to this size goes in its record.
INLINE_SIZE = 1024
_BLOCK = 2**20


class _Pickler(cloudpickle.Pickler):
    """Saves the script's classes by name. By value, they would come back as look-alikes of today's."""

    def __init__(self, file: "Pickled") -> None:
        super().__init__(file, protocol=5)
        self.classes: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and code.is_sent_by_value(value):
            self.classes.add(code.full_name(value))
            return live_class, (code.full_name(value),)
        return super().reducer_override(value)


class Pickled:
    """A value's pickle, in pieces. Large buffers are not copied. Raises if the value cannot be pickled."""

    def __init__(self, value: Any) -> None:
        self._pieces: list[memoryview] = []
        self.size = 0
        self._classes: tuple[str, ...] = ()
        if type(value) in NUMBERS:
            self.write(pickle.dumps(value, protocol=5))
        else:
            pickler = _Pickler(self)
            pickler.dump(value)
            self._classes = tuple(sorted(pickler.classes))

    def write(self, content: Any) -> None:
        piece = content.raw() if isinstance(content, pickle.PickleBuffer) else memoryview(content)
        self._pieces.append(piece)
        self.size += piece.nbytes

    def inline(self) -> Value:
        return Value(self.size, self._classes, inline=base64.b64encode(b"".join(self._pieces)).decode())

    def store(self, path: Path, offset: int) -> Value:
        checksum = hashlib.sha256()
        # Closing sends the bytes to the file server, where they outlive this node.
        with open(private_opener(str(path), os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.seek(offset)
            for piece in self._pieces:
                checksum.update(piece)
                file.write(piece)
        return Value(self.size, self._classes, "", path.name, offset, checksum.hexdigest()[:32])


def is_intact(value: Value, directory: Path) -> bool:
    if not value.file:
        return True
    checksum = hashlib.sha256()
    end = value.offset + value.size
    try:
        with open(directory / value.file, "rb", buffering=0) as file:
            for start in range(value.offset, end, _BLOCK):
                checksum.update(os.pread(file.fileno(), min(_BLOCK, end - start), start))
    except OSError:
        return False
    return checksum.hexdigest()[:32] == value.checksum


def load(value: Value, directory: Path, classes: Mapping[str, type]) -> Any:
    """Raises if it is damaged."""
    if not value.file:
        return ResultUnpickler(io.BytesIO(base64.b64decode(value.inline)), classes).load()
    if not is_intact(value, directory):
        raise ValueError("its file is damaged or gone")
    with open(directory / value.file, "rb") as file:
        file.seek(value.offset)
        return ResultUnpickler(file, classes).load()
