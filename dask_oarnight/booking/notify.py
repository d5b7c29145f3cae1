"""Tells the user that a job started, stalled, is held or ended. A failure here never harms the run."""

import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dask_oarnight import text
from dask_oarnight.booking import triggers
from dask_oarnight.booking.what_next import WorkLeft, next_line
from dask_oarnight.checks.preflight import apprise_for
from dask_oarnight.runs import files
from dask_oarnight.runs.attempt import Attempt
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.states import Status
from dask_oarnight.tracking.state import command_for

_TIMEOUT = 20


@dataclass(frozen=True)
class _News:
    """One thing to tell. ``moment`` names its mark, and ``event`` is for a command."""

    moment: str
    event: str
    title: str
    body: str


def _due(folder: RunFolder, attempt: Attempt) -> Iterator[_News]:
    name, status, history = folder.record.name, attempt.status, folder.history()
    subject = f"Run {folder.id}, attempt {attempt.number},"
    title = f"oarnight: {name} is {status}"
    if attempt.outcome:
        event = "end" if status is Status.COMPLETED else "failure"
        lines = (folder.path, WorkLeft.of(folder, attempt), next_line(folder, history))
        yield _News("end", event, title, _lines(f"{subject} is {status}. {attempt.reason or ''}", *lines))
    elif status is Status.RUNNING:
        yield _News("start", "start", title, _lines(f"{subject} is {status}. ", folder.path))
        for position, alert in enumerate(attempt.alerts, 1):
            if alert.topic == "stall":
                state, command = (
                    "has stalled",
                    f"It goes on. To stop it: {command_for(folder, 'cancel', folder.id)}",
                )
            elif attempt.hold and alert.time >= attempt.hold.time:
                state, command = "has failed, and waits for a fix", next_line(folder, history) or ""
            else:
                continue
            body = _lines(f"{subject} {state}. {alert.text}", folder.path, command)
            yield _News(f"alert{position}", alert.topic, f"oarnight: {name} {state}", body)


def _lines(*parts: object) -> str:
    return text.printable("\n".join(str(part) for part in parts if part))


def catch_up(folder: RunFolder, attempt: Attempt, on_frontend: bool) -> list[str]:
    """Send what is due for this attempt and not yet sent. Returns what failed.

    Both the supervisor and the submitting host call this: one may be dead, the other may have no network.
    """
    failures = []
    for news in _due(folder, attempt) if folder.request.notify else ():
        # The batch system writes only of a job's start and end.
        is_mailed = news.moment in ("start", "end") and attempt.terms and attempt.terms.batch_mail
        for position, target in enumerate(folder.request.notify, 1):
            if target.startswith("mail:") and (is_mailed or not (on_frontend and triggers.sendmail())):
                continue
            mark = folder.notified_mark(attempt.number, news.moment, position)
            try:
                mark.parent.mkdir(parents=True, exist_ok=True)
                if files.first_to_mark(mark) and (problem := _send(target, folder, attempt.status, news)):
                    mark.unlink()
                    failures.append(
                        f"Notification {position} ({target.partition(':')[0]}) failed: {problem}."
                    )
            except OSError as error:
                failures.append(f"Notification {position} failed: {error.strerror}.")
    return failures


def has_unsent_alert(folder: RunFolder, attempt: Attempt) -> bool:
    files.see_new_files(folder.attempt(attempt.number))
    return any(
        not os.path.lexists(folder.notified_mark(attempt.number, news.moment, position))
        for news in _due(folder, attempt)
        # Neither a hook nor the batch system tells of a run in a job that the user holds.
        if news.moment not in ("start", "end") or attempt.is_borrowed
        for position in range(1, len(folder.request.notify) + 1)
    )


def _send(target: str, folder: RunFolder, status: Status, news: _News) -> str | None:
    name, event, title, body = folder.record.name, news.event, news.title, news.body
    try:
        if target.startswith("exec:"):
            told = {"EVENT": event, "RUN": folder.id, "NAME": name, "STATUS": status.value, "MESSAGE": body}
            environment = os.environ | {f"OARNIGHT_{key}": value for key, value in told.items()}
            # The command may hold a token, so it goes to the shell's input and not on its command line.
            return _run(["/bin/sh"], target[5:], env=environment, cwd=folder.record.directory)
        if target.startswith("mail:"):
            from email.message import EmailMessage

            message = EmailMessage()
            message["To"], message["Subject"] = target[5:], title
            message.set_content(body)
            return _run([triggers.sendmail() or "sendmail", "-t"], message.as_string())
        return None if apprise_for(target).notify(title=title, body=body) else "the service did not accept it"
    except Exception as error:
        return type(error).__name__


def _run(command: list[str], given: str, **options: Any) -> str | None:
    quiet = subprocess.DEVNULL
    code = subprocess.run(
        command, input=given.encode(), stdout=quiet, stderr=quiet, timeout=_TIMEOUT, **options
    ).returncode
    return f"it exited with status {code}" if code else None
