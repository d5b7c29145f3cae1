"""Words and figures as people read them, and users' text made safe for a terminal or a shell."""

import re
import textwrap
from collections.abc import Iterable
from datetime import datetime, tzinfo

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PLAIN_WORD = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def printable(text: str) -> str:
    """Show control characters instead of letting the terminal obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def shell_line(words: Iterable[object]) -> str:
    """Quote for any login shell. Unlike sh, csh expands ``!`` even inside single quotes."""
    return " ".join(
        word if _PLAIN_WORD.fullmatch(word) else "'" + re.sub(r"['!]", r"'\\\g<0>'", word) + "'"
        for word in map(str, words)
    )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_of(names: Iterable[str], limit: int = 5) -> str:
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def shortened(words: str, limit: int) -> str:
    """On one line, and cut between two words where there is such a place."""
    line = " ".join(words[: 10 * limit].split())
    return line if len(line) <= limit else f"{line[:limit].rpartition(' ')[0] or line[:limit]}..."


def cluster_of(host: str) -> str:
    """The hardware cluster that a host's name tells: "gros" for gros-14.nancy.grid5000.fr."""
    return host.partition(".")[0].rstrip("0123456789-")


def suggestion(word: str, known: Iterable[str], likeness: float = 0.6) -> str:
    from difflib import get_close_matches

    near = get_close_matches(word, list(known), n=1, cutoff=likeness)
    return f" Did you mean {near[0]!r}?" if near else ""


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    if minutes == 0:
        return f"{rest} s"
    if minutes < 60:
        return f"{minutes} min {rest:02}" if rest and minutes < 10 else f"{minutes} min"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02}" if minutes else f"{hours} h"


def size(number: float) -> str:
    """A number of bytes, in the decimal units that quotas use."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if number >= factor:
            return f"{number / factor:.1f} {unit}"
    return f"{number / 1e3:.0f} kB"


def moment(epoch: float, zone: tzinfo) -> str:
    local = datetime.fromtimestamp(epoch, zone)
    return f"{_WEEKDAYS[local.weekday()]} {typed_moment(epoch, zone)} {local:%Z}"


def short_moment(epoch: float, zone: tzinfo) -> str:
    local = datetime.fromtimestamp(epoch, zone)
    return f"{local.month:02}-{local.day:02} {local.hour:02}:{local.minute:02}"


def typed_moment(epoch: float, zone: tzinfo) -> str:
    """The moment as ``reservation`` takes it."""
    return f"{datetime.fromtimestamp(epoch, zone):%Y-%m-%d %H:%M:%S}".removesuffix(":00")


def iso(epoch: float | None, zone: tzinfo) -> str | None:
    return None if epoch is None else datetime.fromtimestamp(int(epoch), zone).isoformat()


def in_width(cell: str, size: int) -> str:
    return cell.ljust(size) if len(cell) <= size else cell[: size - 1] + "~"


def on_one_line(words: str) -> str:
    return printable(words).replace("\n", "\\n").replace("\t", "\\t")


def wrap(words: str, width: int, indent: str = "") -> str:
    lines = textwrap.wrap(
        printable(words),
        width,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "\n".join(lines)
