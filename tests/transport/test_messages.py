"""The wire form that ``oarnight dashboard`` and a supervisor of another release rely on."""

import json

import pytest

from dask_oarnight.transport import messages

OPEN = {"port": 8787, "path": "/status?token=t"}


@pytest.mark.parametrize(
    ("message", "op"),
    [
        (messages.AskRoster(), "roster"),
        (messages.DashboardGreeting(), "dashboard"),
        (messages.ListenerGreeting(), "listener"),
    ],
)
def test_the_owners_first_messages(message, op):
    line = b'{"op": "%b"}\n' % op.encode()
    assert message.encode() == line
    assert type(messages.decode(line)) is type(message)


@pytest.mark.parametrize("dashboard", [OPEN, {}])
def test_the_roster(dashboard):
    sent = {
        "op": "answer",
        "workers": {"a-0": [2, 9]},
        "scaled": True,
        "connected": 1,
        "expected": 3,
        "dashboard": dashboard,
        "nodes": [],
    }
    roster = messages.Roster({"a-0": (2, 9)}, True, 1, 3, dashboard)
    assert json.loads(roster.encode()) == sent
    assert messages.decode(json.dumps(sent).encode(), messages.Roster) == roster


def test_what_a_later_release_adds_is_ignored():
    assert messages.decode(b'{"op": "stop", "patience": 3, "why": "new"}') == messages.Stop(3)
    assert type(messages.decode(b'{"op": "new", "size": 1}')) is messages.Message
