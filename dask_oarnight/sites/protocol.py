"""What travels between the user's machine and a site. Raise ``VERSION`` with any change to it or to ``server``."""

from typing import TypedDict

from dask_oarnight.runs.typed_json import Json

VERSION = 2
# Login scripts may print before us.
ANSWER_MARK = b"oarnight-answer "


class Order(TypedDict):
    """What a site needs to book a run, beside the request and the files."""

    program: Json
    is_running: bool
    campaign: Json | None
    given: list[str]
    inherited: list[str]
    asked: int
    dask: Json


class Picture(TypedDict):
    """What a mirror copies of its run."""

    events: list[Json]
    # By attempt.
    progress: dict[str, Json]
    autosave: dict[str, Json]
    # The commit of each version of the code, and the hardware of each attempt.
    provenance: Json
    job: Json | None
    # What each log has gained, in base 64, by its path in the run's folder.
    logs: dict[str, str]
    # Whether the logs were cut short for their size.
    more: bool


class Booking(TypedDict):
    """A site's answer when it has taken, resumed or updated a run."""

    record: Json
    directory: str
    receipt: str
    picture: Picture


class Commands(TypedDict):
    """What became of a sweep's commands, for programs and for people."""

    json: object
    story: list[str]
