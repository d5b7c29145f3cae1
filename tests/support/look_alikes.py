"""Builds pairs of values that differ in one place, the same ones in every process."""

import collections
import dataclasses
import enum
import functools
import random
import types
import typing

from dask_oarnight import checkpointed
from dask_oarnight.saving.keys.fingerprint import Fingerprint
from support.attempts import script


def plain(*args, **kwargs):
    return args, kwargs


class Box:
    def __init__(self, content):
        self.content = content

    def __call__(self):
        return self.content


class Slotted:
    __slots__ = ("content",)

    def __init__(self, content):
        self.content = content


class Forgetful(Box):
    def __getstate__(self):
        return {}


class Renamed(Box):
    def __reduce__(self):
        return "plain"


class Described(property):
    pass


def given(holder, content):
    holder.content = content
    return holder


def ring(content):
    first = Box(content)
    first.next = Box([first])
    return first.next


def annotated(content):
    function = lambda x: x  # noqa: E731
    function.__annotations__ = {"x": content}
    return function


def dispatching(content):
    function = functools.singledispatch(plain)
    function.register(int, lambda _: content)
    return function


def data_class(**options):
    return dataclasses.make_dataclass("Data", [("x", int, dataclasses.field(**options))])


WRAPPINGS = {
    "list": lambda x: [0, x],
    "dict": lambda x: {"a": x},
    "set": lambda x: {Box(x), Box("other"), "word"},
    "deque": lambda x: collections.deque([x]),
    "namespace": lambda x: types.SimpleNamespace(a=x),
    "named tuple": lambda x: collections.namedtuple("Pair", "a b")(x, 0),
    "object": Box,
    "slots": Slotted,
    "own getstate": Forgetful,
    "own reduce": Renamed,
    "dict subclass": lambda x: given(type("Options", (dict,), {})(), x),
    "method": lambda x: Box(x).__call__,
    "partial": lambda x: functools.partial(plain, n=x),
    "wrapped partial": lambda x: functools.update_wrapper(functools.partial(plain, x), plain),
    "wrapping object": lambda x: functools.update_wrapper(Box(x), plain),
    "wrapping closure": lambda x: functools.wraps(plain)(lambda: x),
    "borrowed name": lambda x: functools.wraps(random.Random.choice)(lambda: x),
    "lru_cache": lambda x: functools.lru_cache(lambda: x),
    "lru_cache attribute": lambda x: given(functools.lru_cache(plain), x),
    "checkpointed": lambda x: checkpointed(lambda: x),
    "checkpointed attribute": lambda x: given(checkpointed(plain), x),
    "singledispatch": dispatching,
    "default": lambda x: lambda y=x: y,
    "keyword default": lambda x: lambda *, y=x: y,
    "function attribute": lambda x: given(lambda: 0, x),
    "annotation": annotated,
    "global": lambda x: script("f = lambda: [RATE for _ in ()]", RATE=x)["f"],
    "class attribute": lambda x: type("Row", (), {"size": x})(),
    "dunder attribute": lambda x: type("Row", (), {"__tablename__": x}),
    "sunder attribute": lambda x: type("Row", (), {"_table_": x}),
    "base": lambda x: type("Row", (type("Base", (), {"size": x}),), {}),
    "metaclass": lambda x: type("Meta", (type,), {"size": x})("Row", (), {}),
    "class with a library's name": lambda x: type("Fraction", (), {"size": x, "__module__": "fractions"}),
    "property": lambda x: type("Row", (), {"size": property(None, None, lambda _: x)}),
    "property subclass": lambda x: given(Described(plain), x),
    "partialmethod": lambda x: type("Row", (), {"size": functools.partialmethod(plain, x)}),
    "enum": lambda x: enum.Enum("Cfg", {"LR": Box(x)}),
    "enum member": lambda x: enum.Enum("Cfg", {"LR": Box(x)}).LR,
    "enum sibling": lambda x: enum.Enum("Cfg", {"LR": 1, "OTHER": Box(x)}).LR,
    "dataclass factory": lambda x: data_class(default_factory=lambda: x),
    "dataclass metadata": lambda x: data_class(metadata={"unit": x}),
    "dataclass instance": lambda x: data_class()(x),
    "generic alias": lambda x: list[type("Row", (), {"size": x})],
    "module": lambda x: given(types.ModuleType("generated"), x),
    "exception": lambda x: given(ValueError(), x),
    "shared": lambda x: [[x]] * 2,
    "ring": ring,
}


def looping(to_outer):
    outer = [inner := []]
    inner.append(outer if to_outer else inner)
    return outer


DIFFERENCES = {
    "number": lambda side: (0.1, 0.2)[side],
    "type": lambda side: (1, True)[side],
    "order": lambda side: dict.fromkeys(("ab", "ba")[side]),
    "members": lambda side: {"a", "b", "cd"[side]},
    "code": lambda side: (lambda x: x + 1, lambda x: x - 1)[side],
    "enum": lambda side: enum.Enum("Cfg", {"LR": (0.1, 0.2)[side]}).LR,
    "flag": lambda side: enum.Flag("Mode", "A B C")((3, 5)[side]),
    "literal": lambda side: (typing.Literal["a"], typing.Literal["b"])[side],
    "frozen": lambda side: dataclasses.make_dataclass("Data", ["x"], frozen=bool(side)),
    "one list or two": lambda side: ([[], []], [[]] * 2)[side],
    "one object or two": lambda side: ([Box(0), Box(0)], [Box(0)] * 2)[side],
    "cycle": looping,
}


def keys_of_pairs(seed, number):
    """Each wrapping alone, then nests of them. For each, its recipe and the two keys."""
    generator, names = random.Random(seed), list(WRAPPINGS)
    nests = [[name] for name in names]
    nests += [generator.choices(names, k=generator.randint(0, 4)) for _ in range(number - len(names))]
    pairs = []
    for nest in nests:
        difference, keys = generator.choice(list(DIFFERENCES)), []
        for side in (0, 1):
            value = DIFFERENCES[difference](side)
            for name in nest:
                value = WRAPPINGS[name](value)
            call = (value, ()) if callable(value) else (len, (value,))
            keys.append(Fingerprint(*call, {}).key.hex())
        pairs.append([[difference, *nest], *keys])
    return pairs


def grid(side, collection):
    cells = {(x, y): Box((x, y)) for x in range(side) for y in range(side)}
    for (x, y), cell in cells.items():
        around = ((x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1))
        cell.neighbours = collection(cells[place] for place in around if place in cells)
    return cells[0, 0]
