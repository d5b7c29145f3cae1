"""What a task computes, apart from its dependencies and from every name that Dask gave it.

Keys will not do: most change from one process to the next, and some stay when the work changes.
"""

import hashlib
import marshal
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

from dask.typing import Key

from dask_oarnight.dask_internals import graphs
from dask_oarnight.freezing.code import ATOMS
from dask_oarnight.saving.dependencies.lasting_state import NO_REACH, Reach
from dask_oarnight.saving.keys import trust
from dask_oarnight.saving.keys.fingerprint import Fingerprint
from dask_oarnight.saving.keys.parts import text_in_key
from dask_oarnight.saving.store.records import digest_of

_MARSHAL = 2
_SHORT = 16
_ANYTHING = Reach(has_hidden_state=True, has_unknown_library=True)
USES_CLIENT = "it uses a client, or one of Dask's shared objects"


class Description(NamedTuple):
    """Of one task."""

    digest: str
    # In the order in which the task first uses them.
    dependencies: tuple[Key, ...]
    reach: Reach = NO_REACH
    # Its functions and arguments that reach anything.
    roots: tuple[Any, ...] = ()
    is_steady: bool = True
    # Why it can never be skipped.
    refusal: str | None = None


class _Literal(NamedTuple):
    """A function or an argument, which many tasks may share."""

    # Held, so that its id stays its own.
    value: Any
    token: bytes
    reach: Reach
    is_steady: bool
    refusal: str | None


@dataclass
class _Scope:
    """The inside of a fused task."""

    tasks: Mapping[Key, Any]
    inputs: Mapping[Key, Any]
    outer: "_Scope | None"
    numbers: dict[Key, int] = field(default_factory=dict)


def content_digest(value: Any) -> str:
    """For scattered data. Raises if it cannot be hashed."""
    return digest_of(Fingerprint(tuple, (value,), {}).key, [])


class Describer:
    """For the tasks of one graph. It adds the script's classes to ``classes``, with None for an ambiguous name."""

    def __init__(self, shuffle_ids: Collection[str], classes: dict[str, type | None]) -> None:
        self._shuffle_ids, self._classes = shuffle_ids, classes
        self._literals: dict[int, _Literal] = {}

    def describe(self, spec: graphs.Spec) -> Description:
        self._dependencies: dict[Key, int] = {}
        self._used: dict[int, _Literal] = {}
        self._strings: list[str] = []
        self._is_steady = True
        try:
            content = marshal.dumps(self._token(spec, None), _MARSHAL)
        except Exception as error:
            refusal = f"it cannot be hashed ({str(error)[:100]})"
            return Description(
                "", tuple(spec.dependencies), _ANYTHING, (spec,), is_steady=False, refusal=refusal
            )
        unused = sorted(spec.dependencies - self._dependencies.keys(), key=str)
        used = self._used.values()
        reaching = [own for own in used if own.reach != NO_REACH]
        return Description(
            hashlib.blake2b(content, digest_size=16).hexdigest(),
            (*self._dependencies, *unused),
            reduce(Reach.joined, (own.reach for own in reaching), NO_REACH),
            tuple(own.value for own in reaching),
            self._is_steady and trust.UNSTEADY_METHODS.isdisjoint(self._strings),
            next((own.refusal for own in used if own.refusal), None),
        )

    def _token(self, part: Any, scope: _Scope | None) -> Any:
        match graphs.take_apart(part):
            case graphs.Reference(key):
                return self._reference(key, scope)
            case graphs.Fused(tasks, output, inputs):
                return self._reference(output, _Scope(tasks, inputs, scope))
            case graphs.Invocation(function, args, kwargs):
                called = self._literal(function)
                was_steady = self._is_steady
                tokens = [self._token(argument, scope) for argument in args]
                named = [(name, self._token(argument, scope)) for name, argument in kwargs.items()]
                if trust.is_seeded_draw(function):
                    self._is_steady = was_steady
                return ["call", called, tokens, named]
            case graphs.Constant(value):
                return self._literal(value)

    def _reference(self, key: Key, scope: _Scope | None) -> object:
        if scope is None:
            return ["dependency", self._dependencies.setdefault(key, len(self._dependencies))]
        if key in scope.inputs:
            return self._token(scope.inputs[key], scope.outer)
        if key in scope.numbers:
            return ["again", scope.numbers[key]]
        number = scope.numbers[key] = len(scope.numbers)
        return ["step", number, self._token(scope.tasks[key], scope)]

    def _literal(self, value: Any) -> object:
        kind = type(value)
        if kind is str:
            self._strings.append(value)
            return ["shuffle"] if value in self._shuffle_ids else text_in_key(value)
        if kind in ATOMS:
            return value
        # Array graphs are full of these two, and a fingerprint of each would be slow.
        if kind is tuple and len(value) <= _SHORT:
            return tuple(map(self._literal, value))
        if kind is slice:
            return ["slice", self._literal((value.start, value.stop, value.step))]
        if graphs.is_lock(value):
            return ["lock"]
        if id(value) not in self._literals:
            self._literals[id(value)] = self._examine(value)
        literal = self._used[id(value)] = self._literals[id(value)]
        self._is_steady &= literal.is_steady
        return literal.token

    def _examine(self, value: Any) -> _Literal:
        fingerprint = Fingerprint(value, (), {}) if callable(value) else Fingerprint(tuple, (value,), {})
        parts = fingerprint.parts
        for name, cls in parts.classes.items():
            name = name.rstrip("'")
            self._classes[name] = cls if self._classes.get(name, cls) is cls else None
        strings = parts.held_strings()
        members = parts.values()
        uses_client = any(map(trust.uses_client, members)) or not trust.CLIENT_FUNCTIONS.isdisjoint(
            parts.names
        )
        seeds = ascii([generator.origin for generator in parts.generator_copies]).encode()
        return _Literal(
            value,
            fingerprint.key + seeds,
            Reach.of(parts),
            all(map(trust.is_steady, members)) and trust.UNSTEADY_METHODS.isdisjoint(strings),
            USES_CLIENT if uses_client else None,
        )
