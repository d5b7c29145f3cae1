"""Saved results, laid out for NFS: each process appends to two files of its own, and reads the others'.

``NAME.data`` holds records end to end: the length of the dependencies, those, then a pickle.
``NAME.index`` holds one fixed-size entry for each: the key, the offset and length, and a checksum of key and record.
The entry is written last. The first release's records are bare pickles, and its names lack the final ``.2``.
"""

import hashlib
import io
import os
import pickle
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import cloudpickle

from dask_oarnight.runs.calls import ENTRY
from dask_oarnight.runs.files import HOST, private_opener
from dask_oarnight.saving.keys import generators, tensors

_LENGTH = struct.Struct("<I")
_WITH_DEPENDENCIES = ".2"
_BLOCK = 2**20
# Small enough to be written in one go with their dependencies.
NUMBERS = (int, float, bool, type(None))
# Looking for other processes' new results may take this share of the time.
_REFRESH_SHARE = 0.001
# Each flush waits for the file server. So results that come faster than this share one.
_FLUSH_PERIOD = 0.1


class Found(NamedTuple):
    """A saved result, and the attempt that saved it."""

    value: Any
    attempt: int


# Given a record's dependencies and attempt, whether the record may be used.
Check = Callable[[bytes, int], bool]


def _attempt_of(named_entry: tuple[str, bytes]) -> int:
    number = named_entry[0].partition("-")[0]
    return int(number) if number.isdecimal() else 0


def live_class(name: str) -> type:
    """Stands, in a saved result, for one of the user's classes."""
    raise pickle.UnpicklingError(f"{name} is known only to the call that saved this result")


class _ByNamePickler(cloudpickle.Pickler):
    """Saves the script's classes by name. By value, they would come back as look-alikes of today's."""

    def __init__(self, file: Any, classes: Mapping[str, type]) -> None:
        super().__init__(file, protocol=5)
        self._names = {id(cls): name for name, cls in classes.items()}

    def reducer_override(self, value: Any) -> Any:
        name = self._names.get(id(value))
        return (live_class, (name,)) if name else super().reducer_override(value)


class ResultUnpickler(pickle.Unpickler):
    """Gives a result today's classes, and today's GPUs."""

    def __init__(self, file: BinaryIO, classes: Mapping[str, type]) -> None:
        super().__init__(file)
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("dask_oarnight") and name == "live_class":
            return self._classes.__getitem__
        # A value can hold a copy of a global generator, which earlier releases kept there.
        module = generators.__name__ if module == "dask_oarnight.results.generators" else module
        found = super().find_class(module, name)
        return tensors.load_storage if (module, name) == ("torch.storage", "_load_from_bytes") else found


class _Appended:
    """A file that this process alone writes. A killed process loses nothing of it; a lost node, what is not flushed."""

    def __init__(self, path: str) -> None:
        self._descriptor = private_opener(path, os.O_WRONLY | os.O_CREAT)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = 0

    def write(self, content: bytes | memoryview) -> None:
        while content:
            written = os.pwrite(self._descriptor, content, self.size)
            self.size, content = self.size + written, content[written:]

    def truncate(self, size: int) -> None:
        self.size = size
        os.ftruncate(self._descriptor, size)

    def flush(self) -> None:
        """NFS sends a file's bytes to the server whenever a descriptor of it is closed."""
        os.close(os.dup(self._descriptor))


class _Checksummed:
    """Pickle hands large buffers straight to ``write``, so an array is never copied."""

    def __init__(self, file: _Appended, key: bytes) -> None:
        self._file, self.digest = file, hashlib.sha256(key)

    def write(self, content: Any) -> None:
        view = content.raw() if isinstance(content, pickle.PickleBuffer) else memoryview(content)
        self.digest.update(view)
        self._file.write(view)


class Store:
    """One process's view of a folder of results."""

    def __init__(self, directory: Path, attempt: int) -> None:
        self._directory = str(directory)
        self._own = f"{attempt}-{HOST}-{os.urandom(4).hex()}{_WITH_DEPENDENCIES}"
        self.has_first_release_records = False
        self._files: tuple[_Appended, _Appended] | None = None
        self._flushed = -float("inf")
        # A key has several entries when its first one was damaged, or its files changed.
        self._entries: dict[bytes, tuple[tuple[str, bytes], ...]] = {}
        self._read_up_to: dict[str, int] = {}
        self._refreshed = -float("inf")
        self._refresh_times: deque[float] = deque([0], maxlen=5)
        self._reading, self._writing = threading.Lock(), threading.Lock()

    def load(self, key: bytes, classes: Mapping[str, type], check: Check) -> Found | None:
        tried = self._entries.get(key, ())
        if tried and (found := self._first_usable(tried, classes, check)):
            return found
        self._refresh()
        return self._first_usable(self._entries.get(key, ())[len(tried) :], classes, check)

    def _first_usable(
        self, entries: tuple[tuple[str, bytes], ...], classes: Mapping[str, type], check: Check
    ) -> Found | None:
        oldest_first = sorted(entries, key=_attempt_of)
        for name, entry in reversed(oldest_first):
            with suppress(Exception):  # Whatever is wrong with it, the task can run again.
                if found := self._read(name, entry, classes, check):
                    return found
        return None

    def _read(self, name: str, entry: bytes, classes: Mapping[str, type], check: Check) -> Found | None:
        key, offset, length, checksum = ENTRY.unpack(entry)
        digest, block = hashlib.sha256(key), b""
        with open(f"{self._directory}/{name}.data", "rb", buffering=0 if length <= _BLOCK else -1) as file:
            if offset + length > os.fstat(file.fileno()).st_size:
                raise EOFError
            for start in range(0, length, _BLOCK):
                block = os.pread(file.fileno(), min(_BLOCK, length - start), offset + start)
                digest.update(block)
            if digest.digest()[:16] != checksum:
                raise ValueError("wrong checksum")
            record: BinaryIO = io.BytesIO(block) if length <= _BLOCK else file
            record.seek(0 if length <= _BLOCK else offset)
            dependencies = b""
            if name.endswith(_WITH_DEPENDENCIES):
                dependencies = record.read(*_LENGTH.unpack(record.read(_LENGTH.size)))
            attempt = _attempt_of((name, entry))
            return (
                Found(ResultUnpickler(record, classes).load(), attempt)
                if check(dependencies, attempt)
                else None
            )

    def _refresh(self) -> None:
        with self._reading:
            began = time.monotonic()
            if began - self._refreshed < min(self._refresh_times) / _REFRESH_SHARE:
                return
            listed = os.listdir(self._directory) if os.path.isdir(self._directory) else []
            for name in listed:
                if name.endswith(".index") and name[:-6] != self._own:
                    with suppress(OSError):  # Its results are misses until the next reading.
                        self._read_index(name[:-6])
            self._refreshed = time.monotonic()
            # The first reading takes in all earlier attempts, and says nothing of the next one's cost.
            self._refresh_times.append(self._refreshed - began)

    def _read_index(self, name: str) -> None:
        known = self._read_up_to.get(name, 0)
        self.has_first_release_records |= not name.endswith(_WITH_DEPENDENCIES)
        # Opening, unlike stat, makes NFS ask the server.
        with open(f"{self._directory}/{name}.index", "rb", buffering=0) as file:
            file.seek(known)
            content = file.readall()
        whole = len(content) - len(content) % ENTRY.size
        for start in range(0, whole, ENTRY.size):
            self._remember(name, content[start : start + ENTRY.size])
        self._read_up_to[name] = known + whole

    def _remember(self, name: str, entry: bytes) -> None:
        self._entries[entry[:32]] = (*self._entries.get(entry[:32], ()), (name, entry))

    def save(self, key: bytes, result: Any, classes: Mapping[str, type], dependencies: bytes) -> None:
        """Raises if the disk is full or the result cannot be pickled; later saves are not affected."""
        with self._writing:
            data, index = self._own_files()
            start, index_start = data.size, index.size
            try:
                output = _Checksummed(data, key)
                header = _LENGTH.pack(len(dependencies)) + dependencies
                if type(result) in NUMBERS:
                    output.write(header + pickle.dumps(result, protocol=5))
                else:
                    output.write(header)
                    _ByNamePickler(output, classes).dump(result)
                entry = ENTRY.pack(key, start, data.size - start, output.digest.digest()[:16])
                index.write(entry)
                if time.monotonic() - self._flushed > _FLUSH_PERIOD:
                    self.flush()
            except BaseException:
                index.truncate(index_start)
                data.truncate(start)
                raise
            self._remember(self._own, entry)

    def flush(self) -> None:
        """Send what was saved to the file server, where it outlives this node."""
        for file in self._files or ():
            file.flush()
        self._flushed = time.monotonic()

    def _own_files(self) -> tuple[_Appended, _Appended]:
        if self._files is None:
            os.makedirs(self._directory, mode=0o700, exist_ok=True)
            stem = f"{self._directory}/{self._own}"
            self._files = _Appended(f"{stem}.data"), _Appended(f"{stem}.index")
        return self._files
