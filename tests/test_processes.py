"""Ending a tree of processes."""

import os
import signal
import subprocess
import sys

import pytest
from support.site import until

from dask_oarnight import processes
from dask_oarnight.campaigns import guard

# A child in the leader's group, one in a group of its own, and one in a session of its own.
FAMILY = """
import os, subprocess, time
for leave in (None, os.setpgrp, os.setsid):
    print(subprocess.Popen(["sleep", "60"], preexec_fn=leave).pid, flush=True)
time.sleep(60)
"""


@pytest.fixture
def family():
    with subprocess.Popen(
        [sys.executable, "-c", FAMILY], stdout=subprocess.PIPE, start_new_session=True
    ) as leader:
        pids = [leader.pid, *(int(leader.stdout.readline()) for _ in range(3))]
        yield pids
        processes.signal_trees([pids[0], pids[3]], signal.SIGKILL)


def ends(leader):
    return until(lambda: not processes.live_members([leader]), timeout=10)


def test_a_tree_holds_every_group_of_its_session_and_outlives_its_leader(family):
    leader, child, in_own_group, in_own_session = family
    assert processes.leaders_below(leader) == {in_own_session}
    assert processes.live_members([leader]).keys() == {leader, child, in_own_group}
    os.kill(leader, signal.SIGKILL)
    processes.signal_trees([leader], signal.SIGTERM)
    assert ends(leader), "the leader is a zombie, which does not count"
    assert processes.live_members([in_own_session])


def test_the_caller_is_spared():
    script = """
import os, subprocess
from dask_oarnight.processes import signal_trees
child = subprocess.Popen(["sleep", "20"])
signal_trees([os.getpid()], 9)
print(child.wait())
"""
    assert subprocess.check_output([sys.executable, "-c", script], start_new_session=True) == b"-9\n"


def test_the_guard_needs_no_site_packages_and_kills_only_what_is_still_listed(family):
    leader, *_, other = family
    orders = f"+{leader}\n+{other}\n-{other}\n"
    subprocess.run([sys.executable, "-I", "-S", guard.__file__], input=orders, text=True, check=True)
    assert ends(leader)
    assert processes.live_members([other])


@pytest.mark.parametrize("leader", [0, 1])
def test_an_id_that_names_no_tree_of_ours_signals_nothing(monkeypatch, leader):
    sent = []
    monkeypatch.setattr(os, "kill", lambda *arguments: sent.append(arguments))
    processes.signal_trees([leader], 0)
    assert sent == []


def test_a_shell_is_signalled_before_its_children_so_that_it_runs_no_next_command(monkeypatch, tmp_path):
    line = "for n in 1 2 3 4 5 6 7 8; do timeout 60 sleep 60 & done; echo; wait $!; touch next"
    with subprocess.Popen(
        ["sh", "-c", line], cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True
    ) as shell:
        shell.stdout.readline()
        until(lambda: len(set(processes.live_members([shell.pid]).values())) == 9)
        targets, kill = [], os.kill
        monkeypatch.setattr(os, "kill", lambda target, number: (targets.append(target), kill(target, number)))
        processes.signal_trees([shell.pid], signal.SIGKILL)
    assert targets[0] == -shell.pid
    assert ends(shell.pid)
    assert not (tmp_path / "next").exists()
