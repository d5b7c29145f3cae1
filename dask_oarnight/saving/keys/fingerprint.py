"""The key of a call: a digest of the function, of all the data that it can reach, and of its arguments.

Dask's tokens will not do: an array and its transpose share one. Here each object is hashed once, from its
tag and the tokens of its parts. Changing this encoding orphans the results that users have saved.
"""

import marshal
import operator
import os
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any

from dask_oarnight.freezing import code, view
from dask_oarnight.freezing.code import ATOMS
from dask_oarnight.runs.worker_names import RANK
from dask_oarnight.saving.keys.parts import Parts, Shape, text_in_key

FUNCTION = "function"
# Ranks make the same calls with other outcomes, and need not read a variable to do so.
_RANK = os.environ.get(RANK)
# This version writes equal values alike, however they are shared or interned.
_MARSHAL = 2
# How a second meeting with an object is written: as the first was, or by reference.
_BY_CONTENT, _BY_REFERENCE, _IN_A_CYCLE = range(3)
# How many objects deep to look when putting a set's members in order.
_ORDERING_DEPTH = 6
_FEW = 32

# A token is an atom, a digest, or a list that refers to an object already met.
Seen = dict[int, tuple[object, int]]


def _digest(content: Any) -> bytes:
    return sha256(marshal.dumps(content, _MARSHAL)).digest()


class _Visit:
    """An object whose parts are being hashed."""

    __slots__ = ("identity", "is_sealed", "remaining", "sharing", "tokens")

    def __init__(self, identity: int, tag: object, parts: Sequence[Any], is_sealed: bool) -> None:
        self.identity = identity
        self.tokens: list[object] = [tag]
        self.remaining: Iterator[Any] = iter(parts)
        self.sharing = _BY_CONTENT
        # Inside a package's object, only content counts, not which parts are one and the same.
        self.is_sealed = is_sealed


class Fingerprint:
    """Raises if something cannot be hashed.

    With ``beside``, it is of the process's state rather than of a call: it holds these values too, by label,
    follows the imports within functions, and knows what cannot be hashed by its class.
    """

    parts: Parts

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        earlier: "Fingerprint | None" = None,
        beside: Mapping[str, object] | None = None,
    ) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._beside = beside
        self._earlier = earlier.parts if earlier else None
        if not self._hash_call(number_namespaces=False) and not self._hash_call(number_namespaces=True):
            raise ValueError("two of its globals cannot be told apart")
        # With only atoms to work on, a function can change nothing but what its globals are bound to.
        self._bindings = _bindings(function) if self.size == 1 else None

    def _hash_call(self, number_namespaces: bool) -> bool:
        """False if two namespaces with one name hold different values."""
        self.parts = parts = Parts(self._earlier, number_namespaces, is_of_state=self._beside is not None)
        parts.globals.pending += (self._beside or {}).items()
        parts.globals.lasting.update(self._beside or ())
        self.size = 0
        self._plain: Seen = {}
        self._previews: dict[tuple[int, int], bytes] = {}
        shared: Seen = {}
        # By label, such as "argument 2" or "global RATE".
        self.tokens = tokens = {label: self._token(value, shared) for label, value in _held(self._function)}
        tokens[FUNCTION] = self._token(self._function, shared)
        for position, value in enumerate(self._args, 1):
            tokens[f"argument {position}"] = self._token(value, shared)
        for name, value in self._kwargs.items():
            tokens[f"argument {name}="] = self._token(value, shared)
        if _RANK:
            tokens["rank"] = _RANK
        ordered = list(tokens.items())
        apart: dict[str, object] = {}
        while parts.has_pending():
            label, value = parts.globals.pending.pop()
            token = self._token(value, {})
            if _digest(apart.setdefault(label, token)) != _digest(token):
                return False
        tokens.update(apart)
        self.key = _digest([ordered, sorted(apart.items())])
        return True

    def digests(self, labels: Iterable[str] | None = None) -> dict[str, str]:
        """By label, a short digest of each argument, global and class."""
        return {
            label: _digest(self.tokens[label])[:6].hex()
            for label in (self.tokens if labels is None else labels)
        }

    def changes(self) -> list[str]:
        """The labels of what is no longer as it was when this fingerprint was taken."""
        if self._bindings is not None and all(
            map(operator.is_, self._bindings, _bindings(self._function) or ())
        ):
            return []
        now = Fingerprint(self._function, self._args, self._kwargs, self)
        if now.key == self.key:
            return []
        before, after = self.digests(), now.digests()
        changed = [label for label in before | after if before.get(label) != after.get(label)]
        self.parts.globals.lasting |= {
            label for label in now.parts.globals.lasting if not label.startswith("class ")
        }
        return changed or [FUNCTION]

    def are_task_copies(self, labels: Sequence[str]) -> bool:
        """Whether these all came with the function by value, so that no other task has them."""
        function = self._function
        if not isinstance(function, types.FunctionType) or not code.is_shipped(function.__globals__):
            return False
        return not any(
            label.startswith("argument ") or label in self.parts.globals.lasting for label in labels
        )

    def _token(self, root: Any, seen: Seen) -> object:
        """Iterative, since a chain of objects can be longer than Python's stack."""
        if type(root) in ATOMS:
            return text_in_key(root) if type(root) is str else root
        plain = self._plain
        visit = _Visit(0, None, (root,), is_sealed=False)
        stack = [visit]
        while True:
            for part in visit.remaining:
                if type(part) in ATOMS:
                    visit.tokens.append(part)
                    continue
                identity = id(part)
                if known := seen.get(identity) or plain.get(identity):
                    visit.tokens.append(known[0])
                    visit.sharing = max(visit.sharing, known[1])
                    continue
                seen[identity] = ([-len(stack)], _IN_A_CYCLE)
                visit = self._enter(part, identity, visit)
                stack.append(visit)
                break
            else:
                done = stack.pop()
                if not stack:
                    return done.tokens[1]
                visit = stack[-1]
                visit.tokens.append(self._leave(done, visit, seen))

    def _enter(self, value: Any, identity: int, holder: _Visit) -> _Visit:
        shape = self.parts.of(value)
        parts = self._in_order(shape) if shape.is_unordered else shape.parts
        is_sealed = holder.is_sealed or shape.is_foreign
        visit = _Visit(identity, shape.tag, parts, is_sealed)
        self.size += 1
        if shape.is_mutable and not is_sealed:
            visit.sharing = _BY_REFERENCE
        if len(parts) > _FEW and ATOMS.issuperset(map(type, parts)):
            visit.tokens += visit.remaining
        return visit

    def _leave(self, done: _Visit, holder: _Visit, seen: Seen) -> bytes:
        if view.current and view.current.former_tree:
            done.tokens[1:] = (text_in_key(each) if type(each) is str else each for each in done.tokens[1:])
        digest = _digest(done.tokens)
        del seen[done.identity]
        if done.sharing == _BY_CONTENT or (done.is_sealed and done.sharing == _BY_REFERENCE):
            self._plain[done.identity] = (digest, _BY_CONTENT)
        else:
            # Objects are numbered as they are finished, under an id that none can have.
            number = seen.get(0, (None, 0))[1]
            seen[0] = (None, number + 1)
            seen[done.identity] = ([number], done.sharing)
            holder.sharing = max(holder.sharing, done.sharing)
        return digest

    def _in_order(self, shape: Shape) -> list[Any]:
        """Any order would be sound. This one is the same in every process, unless members look alike."""
        return sorted(shape.parts, key=lambda member: self._preview(member, _ORDERING_DEPTH))

    def _preview(self, value: Any, depth: int) -> bytes:
        if type(value) in ATOMS:
            return marshal.dumps(value, _MARSHAL)
        if (known := self._previews.get((id(value), depth))) is None:
            shape = self.parts.of(value)
            # A cycle needs something other than tuples and frozen sets, so those are followed to the end.
            below = depth if type(value) in (tuple, frozenset) else depth - 1
            previews = [
                self._preview(part, below) for part in shape.parts if below >= 0 or type(part) in ATOMS
            ]
            known = _digest([shape.tag, sorted(previews) if shape.is_unordered else previews])
            self._previews[id(value), depth] = known
        return known


def _bindings(function: Callable[..., Any]) -> list[object] | None:
    if type(function) is not types.FunctionType or function.__closure__:
        return None
    namespace = function.__globals__
    return [namespace.get(name, namespace) for name in code.facts(function.__code__).globals]


def _held(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """A function's closure and defaults, which get labels so that a miss can name them."""
    if not isinstance(function, types.FunctionType):
        return
    body = function.__code__
    if function.__closure__:
        for name, cell in zip(body.co_freevars, function.__closure__, strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                yield f"variable {name}", cell.cell_contents
    if function.__defaults__:
        names = reversed(body.co_varnames[: body.co_argcount])
        for name, value in zip(names, reversed(function.__defaults__), strict=False):
            yield f"default of {name}", value
    for name, value in (function.__kwdefaults__ or {}).items():
        yield f"default of {name}", value
