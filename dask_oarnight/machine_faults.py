"""Which errors are the machine's, so that another node may do better. Any other would only repeat its side effects."""

import errno
import os
import re
import subprocess
from collections.abc import Iterator

_NAMES = """
    EIO ESTALE ENOSPC EROFS ENXIO ENODEV ENOMEM EMFILE ENFILE ENOEXEC EREMOTEIO EHWPOISON EUCLEAN ENOLCK ENOTCONN
    ETIMEDOUT ENETDOWN ENETUNREACH ENETRESET EHOSTDOWN EHOSTUNREACH ECONNABORTED ECONNREFUSED ECONNRESET ESHUTDOWN
"""
_NUMBERS = {getattr(errno, name) for name in _NAMES.split() if hasattr(errno, name)}
_WORDS = re.compile(
    "|".join(re.escape(os.strerror(number)) for number in sorted(_NUMBERS))
    + r"|I/O error|HDF error|cannot open shared object|while loading shared libraries|No module named|GLIBC(XX)?_\d"
    r"|Illegal instruction|Bus error|Segmentation fault|command not found"
    r"|\b(cuda|cudnn|cublas|cufft|nccl|nvml|hip|miopen)[\w ]{0,24}(error|fail|not available|unavailable|insufficient)"
    r"|no (CUDA|NVIDIA|HIP|GPU)|\b(ECC|Xid)\b|\b(GPU|device)\b.{0,40}\b(lost|fallen|fault|failed|error)"
    r"|\b(bad|faulty|broken) (GPU|device|disk)",
    re.IGNORECASE,
)
# A card that is too small for the task is so on every node.
TOO_LARGE = re.compile(r"out.?of.?memory", re.IGNORECASE)
_ABSENT = r"non-?existent|not exist|not found|no such"
# An OSError that speaks of what was asked for, or of what a file holds.
_OF_THE_INPUT = re.compile(
    _ABSENT + r"|already|invalid|unknown|unsupported|format|header|signature|truncated|identify|\bmode\b",
    re.IGNORECASE,
)
_OWN_MISTAKES = (
    ValueError,
    LookupError,
    TypeError,
    AssertionError,
    AttributeError,
    ArithmeticError,
    NameError,
)
# Absolute, as most libraries give it; quoted, as h5py does; or first, as NumPy and Arrow do.
_PATH_IN_WORDS = (r"""(?:^|[\s'"])(/[^\s'"]+)""", r"'([^']+)'", r"^(\S+)")
_CANNOT_START, _LAST_SIGNAL = 126, 128 + 64


class Unhealthy(Exception):
    """The node is not fit for work."""


def in_text(words: str) -> bool:
    return bool(_WORDS.search(words)) and not TOO_LARGE.search(words)


def in_ending(code: int, last_words: str) -> bool:
    """Of a program. A shell tells of a signal, or of a program that it cannot start, from 126 up."""
    if code < 0 or _CANNOT_START <= code <= _LAST_SIGNAL or in_text(last_words):
        return True
    unnumbered = re.search(r"^OSError: (?!\[Errno)(.*)", last_words, re.MULTILINE)
    return bool(unnumbered and _in_one(OSError(unnumbered[1])))


def causes(error: BaseException) -> Iterator[BaseException]:
    """Libraries wrap what the system told them."""
    link: BaseException | None = error
    for _ in range(10):
        if link is not None:
            yield link
            link = link.__cause__


def in_error(error: BaseException) -> bool:
    return any(map(_in_one, causes(error)))


def _in_one(error: BaseException) -> bool:
    if hasattr(error, "is_machines_fault"):
        return bool(error.is_machines_fault)
    if isinstance(error, subprocess.CalledProcessError):
        return in_ending(error.returncode, str(error.stderr or "")[-500:])
    if isinstance(error, ImportError):
        return "cannot import name" not in str(error)
    if isinstance(error, ConnectionError) or (isinstance(error, OSError) and error.errno in _NUMBERS):
        return True
    # Libraries give an error of I/O no number, or one of their own.
    if type(error) is OSError and not (isinstance(error.errno, int) and error.errno > 0):
        return in_text(str(error)) or not _OF_THE_INPUT.search(str(error))
    return not isinstance(error, _OWN_MISTAKES) and in_text(f"{type(error).__name__}: {error}"[:2000])


def missing_path(error: BaseException) -> str | None:
    """A mistyped name, or a mount that one node lacks: only the other nodes can tell."""
    for cause in causes(error):
        is_said = type(cause) is OSError and re.search(_ABSENT, str(cause), re.IGNORECASE)
        if isinstance(cause, OSError) and (is_said or isinstance(cause, FileNotFoundError)):
            if isinstance(cause.filename, str | bytes | os.PathLike):
                return os.fsdecode(cause.filename)
            for pattern in _PATH_IN_WORDS:
                if found := re.search(pattern, str(cause)):
                    return found[1]
    return None
