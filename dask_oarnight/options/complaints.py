"""Gathers what is wrong with several options, so that one message names them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from dask_oarnight.errors import BadInput, Refused


class Complaints:
    """True once it holds any."""

    def __init__(self) -> None:
        self._errors: list[BadInput | Refused] = []

    def __bool__(self) -> bool:
        return bool(self._errors)

    def add(self, error: BadInput | Refused) -> None:
        self._errors.append(error)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except (BadInput, Refused) as error:
            self.add(error)

    def raise_any(self) -> None:
        """As an error of the first one's kind, with a line for each."""
        if len(self._errors) == 1:
            raise self._errors[0]
        if self._errors:
            lines = dict.fromkeys(line for error in self._errors for line in str(error).split("\n"))
            raise type(self._errors[0])("\n".join(lines))
