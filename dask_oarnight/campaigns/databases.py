"""Where Sacred's runs are. An address may hold a password, so no message here repeats one."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from dask_oarnight.errors import BadInput, OARNightError

if TYPE_CHECKING:
    from pymongo import MongoClient
    from pymongo.collection import Collection

# BSON, as it is read or written.
Document = dict[str, Any]

_URL = re.compile(
    r"(?P<server>mongodb(?:\+srv)?://(?:[^@/?\s]+@)?(?P<hosts>[^@/?\s]+))"
    r"(?:/(?P<name>[^@/?\s]*))?(?P<options>\?[^@\s]*)?"
)
# As Sacred's own -m takes it.
_SHORT = re.compile(r"(?P<hosts>[\w.-]+:[0-9]{1,5})(?::(?P<name>[\w.-]+))?")
_NAME = re.compile(r'([^./\\ "$\0]+)(?:\.([^$\0]+))?')
_PATIENCE_MS = 10_000


class DatabaseDown(OARNightError):
    """A database gave no usable answer."""


@dataclass(frozen=True)
class Database:
    """One collection of Sacred's runs, and the way to its server."""

    url: str = field(repr=False)
    hosts: str
    name: str
    collection: str

    def __str__(self) -> str:
        suffix = "" if self.collection == "runs" else f".{self.collection}"
        return f"{self.hosts}/{self.name}{suffix}"

    @cached_property
    def client(self) -> "MongoClient[Document]":
        from pymongo import MongoClient

        given = "serverselectiontimeoutms" in self.url.lower()
        options: dict[str, Any] = {} if given else {"serverSelectionTimeoutMS": _PATIENCE_MS}
        return MongoClient(self.url, **options)

    @property
    def runs(self) -> "Collection[Document]":
        return self.client[self.name][self.collection]

    @contextmanager
    def speaking(self) -> Iterator[None]:
        """Raises ``DatabaseDown`` in place of the driver's errors."""
        from pymongo.errors import OperationFailure, PyMongoError

        try:
            yield
        except OperationFailure as error:
            answer = self._masked(str((error.details or {}).get("errmsg", error))).rstrip(".")
            raise DatabaseDown(
                f"{self} refused: {answer}. Check the user, the password and authSource in its address."
            ) from None
        except PyMongoError as error:
            answer = self._masked(re.split(r" \(configured timeouts|, Timeout: ", str(error))[0])
            raise DatabaseDown(f"{self} does not answer ({answer}). Check its address.") from None

    def _masked(self, words: str) -> str:
        for secret in re.findall(r"(?i)(?:://[^:@/]*:|password=)([^@&]+)(?=@|&|$)", self.url):
            if f"{self.hosts}/".find(secret) < 0:
                words = words.replace(secret, "***").replace(unquote(secret), "***")
        return words


def parse(addresses: Sequence[str], names: Sequence[str]) -> list[Database]:
    """Each of ``names`` at each address; without any, the database that the address names."""
    databases = []
    for position, address in enumerate(map(str.strip, addresses), 1):
        which = f"Database address {position}" if len(addresses) > 1 else "The database's address"
        if match := _URL.fullmatch(address):
            # The database in a URL is also where the user is looked up; its collection is ours alone.
            url = f"{match['server']}/{(match['name'] or '').partition('.')[0]}{match['options'] or ''}"
        elif match := _SHORT.fullmatch(address):
            url = f"mongodb://{match['hosts']}"
        if not match or not _is_valid(url):
            raise BadInput(
                f"{which} is not understood. Write it like mongodb://USER:PASSWORD@HOST:PORT/DATABASE or "
                "HOST:PORT:DATABASE, with a password's @ : / ? and % as %40 %3A %2F %3F and %25."
            )
        for name in names or [unquote(match["name"] or "sacred")]:
            if not (parts := _NAME.fullmatch(name)):
                raise BadInput("A database's name cannot hold a space, a slash, '$' or '\"'. Check it.")
            databases.append(Database(url, match["hosts"], parts[1], parts[2] or "runs"))
    return list({str(database): database for database in databases}.values())


def _is_valid(url: str) -> bool:
    from pymongo.errors import PyMongoError
    from pymongo.uri_parser import parse_uri

    # Parsing such an address asks the DNS. Its faults come out at the first question.
    if url.startswith("mongodb+srv"):
        url = url.replace("+srv", "", 1).partition("?")[0]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        try:
            parse_uri(url)
        except (PyMongoError, ValueError, TypeError, OSError, UserWarning):
            return False
    return True
