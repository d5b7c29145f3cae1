"""Checks of options' values. Each takes what a user may have typed, and returns the value or raises ``BadInput``."""

import json
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

from dask_oarnight import text
from dask_oarnight.errors import BadInput
from dask_oarnight.options import variables
from dask_oarnight.planning.durations import parse_duration, parse_time_of_day
from dask_oarnight.planning.policy import load_policy


@dataclass(frozen=True)
class Nodes:
    """How many nodes are asked for."""

    least: int = 1
    # None: as many as are free.
    most: int | None = 1
    by_cluster: tuple[tuple[str, int], ...] = ()

    def __str__(self) -> str:
        if self.by_cluster:
            return ",".join(f"{cluster}:{number}" for cluster, number in self.by_cluster)
        if self.most is None:
            return "max" if self.least == 1 else f"{self.least}..max"
        return str(self.least) if self.least == self.most else f"{self.least}..{self.most}"


def whole(least: int, most: int = 10**6) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"[0-9]+(\.0)?", str(value).strip()) or float(value) < least:
            raise BadInput(f"{value!r} is not a whole number of {least} or more.")
        if float(value) > most:
            raise BadInput(f"{value!r} is too large: give {most:,} at most.")
        return int(float(value))

    return parse


count = whole(1)


def one_line(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike):
        raise BadInput(f"{value!r} is not text.")
    line = str(value)
    if not line.strip() or re.search(r"[\x00-\x1f\x7f-\x9f]", line):
        raise BadInput(f"{value!r} must be one line of text, with no control character.")
    return line


def free_text(value: Any) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise BadInput(f"{value!r} is not text.")
    return value


def identifier(value: Any) -> str:
    if not re.fullmatch(r"[\w.-]+", word := one_line(value).strip(), re.ASCII):
        raise BadInput(f"{value!r} may hold only letters, digits, '_', '.' and '-'.")
    return word


def queue_name(value: Any) -> str:
    # Slurm takes several partitions, and PBS a queue of another server.
    if not re.fullmatch(r"[\w.-]+([,@][\w.-]+)*", word := one_line(value).strip(), re.ASCII):
        raise BadInput(f"{value!r} may hold only letters, digits, '_', '.' and '-'.")
    return word


def directory(value: Any) -> str | None:
    if value == "":
        return None
    if variables.needs_a_shell(path := one_line(value)):
        raise BadInput(
            f"{value!r} needs a shell. Only $NAME, ${{NAME}} and ${{NAME:-default}} are expanded: "
            "export the path in a variable, and name that."
        )
    return path


def switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise BadInput(f"{value!r} is neither true nor false.")
    return word in ("true", "yes", "on", "1")


def choice(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise BadInput(f"{value!r} is not one of {', '.join(choices)}.{text.suggestion(word, choices)}")
        return word

    return parse


def each(parse: Callable[[Any], str]) -> Callable[[Any], tuple[str, ...]]:
    return lambda value: tuple(map(parse, value if isinstance(value, list | tuple) else [value]))


def site_names(value: Any) -> tuple[str, ...]:
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    names = [part for name in each(str)(names) for part in name.split(",")]
    return ("any",) if "any" in names else tuple(dict.fromkeys(map(identifier, names)))


def seconds(value: Any) -> int:
    return parse_duration(value, bare_unit=1)


def limit(value: Any) -> int:
    """Zero stands for none, so that a flag can undo what the configuration sets."""
    return 0 if str(value).strip().lower() in ("0", "off", "no", "none", "never", "false") else seconds(value)


def reservation(value: Any) -> str:
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, int) and value >= 60:
        return parse_time_of_day(value).isoformat()
    return one_line(value)


def node_count(value: Any) -> Nodes:
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif ":" in (word := "".join(str(value).split())):
        pairs = [pair.partition(":")[::2] for pair in word.split(",")]
    elif match := re.fullmatch(r"(?:(\d+)\.\.)?(\d+|max)", word.lower()):
        most = None if match[2] == "max" else count(match[2])
        least = count(match[1]) if match[1] else most or 1
        if most and least > most:
            raise BadInput(f"{value!r} is an empty range: put the smaller number first.")
        return Nodes(least, most)
    else:
        raise BadInput(f"{value!r} is not a size. Write it like 8, '4..16', 'max' or 'gros:4,grue:1'.")
    by_cluster = {identifier(cluster): count(number) for cluster, number in pairs}
    if not pairs or len(by_cluster) < len(pairs):
        raise BadInput(f"{value!r} must name each cluster once.")
    total = sum(by_cluster.values())
    return Nodes(total, total, tuple(by_cluster.items()))


def _size(least: int, what: str) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        from dask.utils import parse_bytes

        try:
            size = parse_bytes(value)
        except (ValueError, TypeError, AttributeError, OverflowError):
            size = 0
        if not least <= size < 2**60:
            raise BadInput(f"{value!r} is not a usable amount of {what}. Write it like '16GB'.")
        return size

    return parse


memory_size = _size(10**7, "memory")
disk_size = _size(10**4, "disk")


def mapping(value: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(value if isinstance(value, str) else json.dumps(value)))
    except (TypeError, ValueError) as error:
        raise BadInput(
            f"it must be a mapping of plain values, to be stored until the night ({error})."
        ) from None


def usage_policy(value: Any) -> str | dict[str, Any]:
    if isinstance(value, Mapping):
        value = json.dumps(dict(value), default=str)
    setting: str | dict[str, Any] = str(value).strip().lower()
    if str(value).lstrip().startswith("{"):
        setting = {key.replace("_", "-"): item for key, item in mapping(value).items() if item is not None}
    load_policy(setting)
    return setting


def security(value: Any) -> bool | dict[str, str]:
    if not hasattr(value, "get_tls_config_for_role"):
        return switch(value)
    keys = ["tls_ca_file"]
    keys += [f"tls_{role}_{part}" for role in ("client", "scheduler", "worker") for part in ("cert", "key")]
    files = {key: getattr(value, key) for key in keys if getattr(value, key)}
    # Certificates held in memory are temporary ones, which is what each run gets anyway.
    if not files or any("\n" in path for path in files.values()):
        return True
    return {key: os.path.abspath(path) for key, path in files.items()}


def notification(value: Any) -> str:
    # A URL holds a token, so no message here repeats the value.
    target = str(value).strip()
    if re.fullmatch(r"mail:[\w.+=-]+@[\w.-]+|exec:.*\S.*|[a-z][a-z0-9]*://\S+", target, re.DOTALL | re.ASCII):
        return target
    raise BadInput("each entry is 'mail:ADDRESS', 'exec:COMMAND' or an Apprise URL.")


def shell_words(value: Any) -> str:
    try:
        shlex.split(str(value))
    except ValueError as error:
        raise BadInput(f"{value!r} cannot be split into words: {error}.") from None
    return str(value)


def shebang(value: Any) -> str:
    command = " ".join(one_line(value).strip().removeprefix("#!").split())
    command = command if command.startswith("/") else f"/usr/bin/env {command}"
    if not re.fullmatch(r"/(\S*/|\S*env (-S )?)(sh|bash|dash|ksh|zsh)( -\S+)*", command):
        raise BadInput(f"{value!r} is not a shell of the sh family. Use '#!/usr/bin/env bash'.")
    return f"#!{command}"


def scratch_pattern(value: Any) -> str:
    pattern = one_line(value)
    if re.match(r"/|~/|~$|\$\{?[A-Z_]+\}?(/|$)", pattern) or ".." in pattern.split("/"):
        raise BadInput(f"{value!r} must be a pattern under the scratch directory, like 'out/*.csv'.")
    if math.prod(braces.count(",") + 1 for braces in pattern.split("{")) > 1000:
        raise BadInput(f"{value!r} has too many choices in braces. Use '*' for some of them.")
    return pattern


def job_id(value: Any) -> str:
    word = one_line(value).strip()
    if not re.fullmatch(r"[0-9][\w.+\[\]-]*", word, re.ASCII):
        raise BadInput(f"{value!r} is not a job's id. Give the number that oarstat or squeue shows.")
    return word
