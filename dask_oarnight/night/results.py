"""Saved results, laid out for NFS: each process appends to two files of its own, and reads the others'.

``NAME.data`` holds pickles end to end. ``NAME.index`` holds one fixed-size entry for each: the key, the
offset and length, and a checksum of key and pickle. The entry is written last.
"""

import hashlib
import io
import os
import pickle
import struct
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle

from dask_oarnight.runs.files import private_opener

ENTRY = struct.Struct("<32sQQ16s")
MISSING = object()
_BLOCK = 2**20
# Looking for other processes' new results may take this share of the time.
_REFRESH_SHARE = 0.005


def live_class(name: str) -> type:
    """Stands, in a saved result, for one of the user's classes."""
    raise pickle.UnpicklingError(f"{name} is known only to the call that saved this result")


class _Pickler(cloudpickle.Pickler):
    """Saves the script's classes by name. By value, they would come back as look-alikes of today's."""

    def __init__(self, file: Any, classes: Mapping[str, type]) -> None:
        super().__init__(file, protocol=5)
        self._names = {id(cls): name for name, cls in classes.items()}

    def reducer_override(self, value: Any) -> Any:
        name = self._names.get(id(value))
        return (live_class, (name,)) if name else super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, classes: Mapping[str, type]) -> None:
        super().__init__(file)
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("dask_oarnight") and name == "live_class":
            return self._classes.__getitem__
        return super().find_class(module, name)


class _Checksummed:
    """Pickle hands large buffers straight to ``write``, so an array is never copied."""

    def __init__(self, descriptor: int, offset: int, key: bytes) -> None:
        self._descriptor, self.end, self.digest = descriptor, offset, hashlib.sha256(key)

    def write(self, content: Any) -> None:
        view = content.raw() if isinstance(content, pickle.PickleBuffer) else memoryview(content)
        self.digest.update(view)
        while view:
            written = os.pwrite(self._descriptor, view, self.end)
            self.end, view = self.end + written, view[written:]


class Results:
    def __init__(self, directory: Path, writer: str) -> None:
        self._directory = str(directory)
        self._own = f"{writer}-{os.urandom(4).hex()}"
        self._data_size = self._index_size = 0
        # A key has several entries when its first one was damaged.
        self._entries: dict[bytes, tuple[tuple[str, bytes], ...]] = {}
        self._read_up_to: dict[str, int] = {}
        self._refreshed = -float("inf")
        self._refresh_times: deque[float] = deque([0], maxlen=5)
        self._reading, self._writing = threading.Lock(), threading.Lock()

    def load(self, key: bytes, classes: Mapping[str, type]) -> Any:
        """The saved result, or ``MISSING``."""
        if key not in self._entries:
            self._refresh()
        for name, entry in reversed(self._entries.get(key, ())):
            with suppress(Exception):  # Whatever is wrong with it, the task can run again.
                return self._read(name, entry, classes)
        return MISSING

    def _read(self, name: str, entry: bytes, classes: Mapping[str, type]) -> Any:
        key, offset, length, checksum = ENTRY.unpack(entry)
        digest, block = hashlib.sha256(key), b""
        with open(f"{self._directory}/{name}.data", "rb", buffering=0 if length <= _BLOCK else -1) as file:
            if offset + length > os.fstat(file.fileno()).st_size:
                raise EOFError
            for start in range(0, length, _BLOCK):
                digest.update(block := os.pread(file.fileno(), min(_BLOCK, length - start), offset + start))
            if digest.digest()[:16] != checksum:
                raise ValueError("wrong checksum")
            if length <= _BLOCK:
                return _Unpickler(io.BytesIO(block), classes).load()
            file.seek(offset)
            return _Unpickler(file, classes).load()

    def _refresh(self) -> None:
        with self._reading:
            began = time.monotonic()
            if began - self._refreshed < min(self._refresh_times) / _REFRESH_SHARE:
                return
            listed = os.listdir(self._directory) if os.path.isdir(self._directory) else []
            for name in listed:
                if name.endswith(".index") and name[:-6] != self._own:
                    with suppress(OSError):
                        self._read_index(name[:-6])
            self._refreshed = time.monotonic()
            # The first reading takes in all earlier attempts, and says nothing of the next one's cost.
            self._refresh_times.append(self._refreshed - began)

    def _read_index(self, name: str) -> None:
        known = self._read_up_to.get(name, 0)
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

    def save(self, key: bytes, result: Any, classes: Mapping[str, type]) -> None:
        """Raises if the disk is full or the result cannot be pickled; later saves are not affected."""
        with self._writing:
            if not self._index_size:
                os.makedirs(self._directory, mode=0o700, exist_ok=True)
            # Closing each time sends the bytes to the file server, where they outlive this node.
            data = self._open("data")
            try:
                output = _Checksummed(data, self._data_size, key)
                _Pickler(output, classes).dump(result)
            except BaseException:
                os.ftruncate(data, self._data_size)
                raise
            finally:
                os.close(data)
            entry = ENTRY.pack(
                key, self._data_size, output.end - self._data_size, output.digest.digest()[:16]
            )
            index = self._open("index")
            try:
                _Checksummed(index, self._index_size, b"").write(entry)
            finally:
                os.close(index)
            self._data_size, self._index_size = output.end, self._index_size + ENTRY.size
            self._remember(self._own, entry)

    def _open(self, suffix: str) -> int:
        return private_opener(f"{self._directory}/{self._own}.{suffix}", os.O_WRONLY | os.O_CREAT)
