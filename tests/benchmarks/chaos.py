"""Short runs on real OAR and Slurm, each with one to three random faults. Needs root.

Even seeds run on OAR, and odd ones on Slurm. A seed fixes the faults and the stages at which they strike, but not
the machine's timing: replay one several times, as in ``chaos 17 17 17``.
"""

import argparse
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.chaos_clusters import Oar, Slurm
from benchmarks.chaos_night import TASKS, Night, Outcome
from support import command_server


def play_all(system, seeds, kept):
    """On one cluster, from an iterator that others share."""
    outcomes = []
    with system.started() as cluster:
        for seed in seeds:
            night = Night(seed, cluster)
            try:
                outcome = night.play()
            except Exception:
                outcome = night.outcome
                outcome.problems.append(traceback.format_exc()[:3000])
            command_server.stop_servers(night.site.prefix)
            if outcome.problems or outcome.commands:
                keep(night, kept)
            if outcome.problems:
                cluster.start_afresh()
            show(outcome)
            outcomes.append(outcome)
    return outcomes


def keep(night, kept):
    place = Path(tempfile.mkdtemp(prefix=f"{night.seed}-", dir=kept))
    for name, folder in {"state": night.site.state, "project": night.site.directory}.items():
        shutil.copytree(folder, place / name, symlinks=True)
    (place / "cluster.txt").write_text(night.cluster.account())


def show(outcome: Outcome):
    faults = "; ".join(f"{kind} {details}".strip() for kind, details in outcome.faults)
    lines = [
        f"{outcome.seed} ({outcome.label}): {faults} -> {' '.join(outcome.attempts)}, {outcome.repeats} again"
    ]
    lines += [f"  reason: {reason}" for reason in outcome.reasons]
    lines += [f"  morning: {command}" for command in outcome.commands]
    lines += [f"  PROBLEM: {problem}" for problem in outcome.problems]
    print("\n".join(lines), flush=True)


def sum_up(outcomes):
    faulted = [outcome for outcome in outcomes if outcome.faults]
    print(f"\n{len(outcomes)} nights, {len(faulted)} with a fault that struck.")
    print("Faults:", dict(Counter(kind for outcome in faulted for kind, _ in outcome.faults)))
    print("Nights by kind:", dict(Counter(outcome.label.split(", ")[1] for outcome in faulted)))
    print("Faults in stage_out:", sum("stage_out" in what for each in faulted for _, what in each.faults))
    print("Reasons checked:", sum(len(outcome.reasons) for outcome in outcomes))
    print("Completed unattended:", sum(not (outcome.commands or outcome.problems) for outcome in faulted))
    print("Needed a command in the morning:", sum(bool(outcome.commands) for outcome in faulted))
    print(f"Tasks done again: {sum(outcome.repeats for outcome in faulted)} of {TASKS * len(faulted)}")
    print("Seeds with a problem:", sorted(outcome.seed for outcome in outcomes if outcome.problems))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=range(300))
    parser.add_argument("--clusters", type=int, default=3, help="of each kind, side by side")
    arguments = parser.parse_args()
    kept = tempfile.mkdtemp(prefix="chaos-")
    print(f"The folders of nights that go badly are kept in {kept}.", flush=True)
    lanes = []
    with ThreadPoolExecutor(2 * arguments.clusters) as pool:
        for parity, system in enumerate((Oar, Slurm)):
            seeds = [seed for seed in arguments.seeds if seed % 2 == parity]
            shared = iter(seeds)
            lanes += [pool.submit(play_all, system, shared, kept) for _ in seeds[: arguments.clusters]]
    outcomes = [outcome for lane in lanes for outcome in lane.result()]
    sum_up(outcomes)
    sys.exit(any(outcome.problems for outcome in outcomes))


if __name__ == "__main__":
    main()
