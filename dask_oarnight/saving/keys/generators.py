"""The global random generators, which ``random.gauss`` and SciPy's distributions point to.

Pickle sends a task a copy of such a generator, whose state differs in each attempt. Here the copy gets a
class of its own, so that a key can leave it out. It remembers how the script seeded it: a call that draws
from it is reused only under that seed.
"""

import copyreg
import hashlib
import pickle
import random
import sys
from contextlib import suppress
from functools import cache
from typing import Any

# The generator renews its 624 words in one go. Past this many renewals, it counts as seeded.
_WORDS, _MOST_RENEWALS = 624, 2000
UNSEEDED = ""
_PYTHON_GLOBAL: random.Random = random.random.__self__  # type: ignore[attr-defined]
_first_state = random.getstate()


class GlobalCopy:
    """A task's copy of a global generator."""

    # The same for all copies that follow from one seed.
    origin = UNSEEDED

    def state(self) -> bytes:
        raise NotImplementedError


class _PythonCopy(GlobalCopy, random.Random):
    """A copy of the generator behind the functions of ``random``."""

    def state(self) -> bytes:
        return repr(self.getstate()).encode()

    def __reduce__(self) -> tuple[Any, ...]:
        return _python_copy, (self.origin, self.getstate())


def _python_copy(origin: str, state: tuple[Any, ...]) -> random.Random:
    generator = _PythonCopy()
    generator.origin = origin
    generator.setstate(state)
    return generator


def _words_in_use(state: tuple[Any, ...]) -> tuple[int, ...]:
    """The same after a few draws, such as those of Dask's own retries."""
    generator = random.Random(0)
    generator.setstate(state)
    generator.getrandbits(32)
    return tuple(generator.getstate()[1][:4])


@cache
def _unseeded_words() -> set[tuple[int, ...]]:
    generator = random.Random(0)
    generator.setstate(_first_state)
    found = set()
    for _ in range(_MOST_RENEWALS):
        generator.getrandbits(32)
        found.add(generator.getstate()[1][:4])
        generator.getrandbits(32 * (_WORDS - 1))
    return found


def _reduce_python(generator: random.Random) -> Any:
    if generator is not _PYTHON_GLOBAL:
        return generator.__reduce__()
    state = generator.getstate()
    words = _words_in_use(state)
    return _python_copy, (UNSEEDED if words in _unseeded_words() else repr(words), state)


@cache
def _numpy_copy_class() -> type:
    import numpy.random

    class NumpyCopy(GlobalCopy, numpy.random.RandomState):
        """A copy of the generator behind the functions of ``numpy.random``."""

        def state(self) -> bytes:
            return pickle.dumps(self.get_state(legacy=False))

        def __reduce__(self) -> Any:
            return _numpy_copy, (self.origin, self.get_state(legacy=False))

    return NumpyCopy


def _numpy_copy(origin: str, state: Any) -> Any:
    import numpy.random

    generator = _numpy_copy_class()(getattr(numpy.random, state["bit_generator"])(0))
    generator.origin = origin
    generator.set_state(state)
    return generator


def _reduce_numpy(generator: Any) -> Any:
    if not is_global(generator):
        return generator.__reduce__()
    state = generator.get_state(legacy=False)
    # numpy.random.seed discards the sequence that the system's entropy gave.
    bits = sys.modules["numpy.random"].get_bit_generator()
    seeded = state["bit_generator"] != "MT19937" or getattr(bits, "seed_seq", None) is None
    return _numpy_copy, (hashlib.sha256(pickle.dumps(state)).hexdigest()[:16] if seeded else UNSEEDED, state)


def is_global(value: object) -> bool:
    if value is _PYTHON_GLOBAL:
        return True
    numpy_random = sys.modules.get("numpy.random")
    return value is getattr(getattr(numpy_random, "rand", None), "__self__", _PYTHON_GLOBAL)


@cache
def mark_copies() -> None:
    """From now on, a pickled global generator comes back as a ``GlobalCopy``."""
    copyreg.pickle(random.Random, _reduce_python)
    with suppress(ImportError):  # NumPy is optional.
        import numpy.random

        copyreg.pickle(numpy.random.RandomState, _reduce_numpy)
