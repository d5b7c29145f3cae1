"""Gets the stacks of another process of this node, even while compiled code holds Python's lock there."""

import _thread
import ast
import faulthandler
import linecache
import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TextIO

from dask_oarnight.freezing.code import is_library_file
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.runs import files

# A process that is not ready for it ignores it. Not SIGURG, which a cancellation on PBS sends to all.
_SIGNAL = signal.SIGWINCH
_PATIENCE = 1
_THREAD = re.compile(r"hread 0x([0-9a-f]+).*:\n((?:  .*\n)*)")
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
# What cloudpickle leaves of the file's name, for a function that it sends by value.
_SENT = "<dynamic-code>"
_MOST_FRAMES, _MOST_SEARCHED = 6, 300
MAIN_THREAD = -1


def allow(path: Path) -> None:
    """Let ``take`` work on this process. The file's first line names it, its main thread, and a pipe to ask by."""
    with suppress(OSError, RuntimeError):  # A warning then comes without its stack.
        descriptor = files.private_opener(str(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
        requests, pipe = os.pipe()
        faulthandler.register(_SIGNAL, descriptor, all_threads=True)
        has_begun = threading.Event()
        # Unknown to threading, since a script may join every thread that it finds there.
        _thread.start_new_thread(_answer, (requests, descriptor, has_begun))
        # Python before 3.11.6 crashes if it ends first, which a short script on a busy node can.
        has_begun.wait()
        os.register_at_fork(after_in_child=lambda: faulthandler.unregister(_SIGNAL))
        heading = f"{os.getpid()} {threading.get_ident()} {pipe} {os.fstat(pipe).st_ino}\n"
        os.write(descriptor, heading.encode())


def _answer(requests: int, descriptor: int, has_begun: threading.Event) -> None:
    has_begun.set()
    with suppress(OSError):  # The user's code has closed the pipe.
        while os.read(requests, 64):
            faulthandler.dump_traceback(descriptor, all_threads=True)


def take(path: Path, snapshot: Snapshot, spare_main_thread: bool = False) -> dict[int, str]:
    """By thread, in words, innermost call first. Empty if there is no answer."""
    try:
        with path.open(errors="replace") as file:
            pid, main, pipe, inode = map(int, file.readline().split())
            file.read()
            dump = _await_dump(file) if _ask(pid, pipe, inode) else ""
            # The signal's handler takes no lock, and can crash a process whose Python threads are running.
            # With no answer, compiled code holds the lock and they all stand still.
            if not dump:
                os.kill(_other_thread(pid) if spare_main_thread else pid, _SIGNAL)
                dump = _await_dump(file)
    except (OSError, ValueError):
        return {}
    found = {int(thread, 16): _describe(frames, snapshot) for thread, frames in _THREAD.findall(dump)}
    return found | ({MAIN_THREAD: found[main]} if main in found else {})


def _ask(pid: int, pipe: int, inode: int) -> bool:
    """Whether this system has a way to ask. Raises ``OSError`` if the process or its pipe has gone."""
    if sys.platform != "linux":
        return False
    with open(os.open(f"/proc/{pid}/fd/{pipe}", os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as request:
        if os.fstat(request.fileno()).st_ino != inode:
            raise ProcessLookupError
        request.write(b"?")
    return True


def _await_dump(file: TextIO) -> str:
    dump, give_up = "", time.monotonic() + _PATIENCE
    while time.monotonic() < give_up:
        time.sleep(0.05)
        news = file.read()
        if dump and not news:
            break
        dump += news
    return dump


def _other_thread(pid: int) -> int:
    """Linux prefers the thread that a signal is sent to. In the user's, it could cut a wait of compiled code short."""
    threads = map(int, os.listdir(f"/proc/{pid}/task")) if sys.platform == "linux" else []
    return min((thread for thread in threads if thread != pid), default=pid)


def _describe(dump: str, snapshot: Snapshot) -> str:
    # The dump writes all but ASCII as escapes.
    frames = _FRAME.findall(re.sub(r"\\(?:x(..)|u(....)|U(.{8}))", _unescape, dump))
    own = [frame for frame in frames if not is_library_file(frame[0])]
    # Of the libraries' frames, the innermost says what is being waited for.
    shown = [*frames[:1], *(frame for frame in own if frame is not frames[0])][:_MOST_FRAMES]
    places = []
    for path, line, function in shown:
        if path == _SENT:
            path = _file_with(function, int(line), snapshot) or "code that the script sent"
        source = linecache.getline(snapshot.frozen(os.path.normpath(path)), int(line)).strip()[:100]
        live = path.removeprefix(os.path.join(snapshot.program.directory, ""))
        name = os.path.basename(path) if is_library_file(path) else live
        places.append(f"{name}, line {line}, in {function}" + (f" ({source})" if source else ""))
    return ", called from ".join(places)


def _file_with(function: str, line: int, snapshot: Snapshot) -> str | None:
    """The script, if it has such a function there; or else the one module that does."""
    script = snapshot.program.script
    if _defines(snapshot.frozen(script), function, line):
        return script
    modules = [path for path in snapshot.copies if path.endswith(".py")]
    found = [
        path
        for path in modules[:_MOST_SEARCHED]
        if function.isidentifier() and _defines(snapshot.tree + path, function, line)
    ]
    return found[0] if len(found) == 1 else None


@lru_cache(4096)
def _defines(path: str, function: str, line: int) -> bool:
    try:
        source = files.read_bytes(path)
        is_nameless = not function.isidentifier()
        nodes = (
            ast.walk(ast.parse(source)) if is_nameless or f"def {function}".encode() in source else iter(())
        )
    except (OSError, SyntaxError, ValueError):
        return False
    return any(
        node.lineno <= line <= (node.end_lineno or line)
        and (is_nameless or getattr(node, "name", "") == function)
        for node in nodes
        if isinstance(node, ast.FunctionDef | ast.Lambda)
    )


def _unescape(escape: re.Match[str]) -> str:
    try:
        return chr(int(escape[1] or escape[2] or escape[3], 16))
    except ValueError:
        return escape[0]
