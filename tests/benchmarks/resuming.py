"""Random scripts on a real scheduler, stopped twice and spoilt in between. Give the first seed, and how many.

The result of each must be one that an uninterrupted run could have given, with the files as they are at the end.
"""

import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

from support import scenes
from support.site import local_site

ATTEMPTS, SEEDS_PER_RUN = 3, 100


def spoil(site, seed, attempt):
    chance, folder = random.Random(f"spoil {seed} {attempt}"), f"scene-{seed}"
    for name in scenes.INPUTS:
        if not attempt or chance.random() < 0.25:
            site.write(f"{folder}/{name}", scenes.token())
    if attempt and chance.random() < 0.25:
        site.write(f"{folder}/late/file")
    outputs = sorted((site.directory / folder).glob("out/*"))
    if outputs and chance.random() < 0.2:
        chance.choice(outputs).write_text("spoilt")
    elif outputs and chance.random() < 0.2:
        shutil.rmtree(outputs[0].parent)


def truth(directory, name):
    kind, _, path = name.rpartition(" ")
    if kind == "exists":
        return (directory / path).exists()
    return len(list((directory / path).glob("*"))) if kind == "lists" else (directory / path).read_text()


def faults(directory, seed, facts):
    facts = set(map(tuple, facts))
    if len(dict(facts)) < len(facts):
        yield f"two runs of a task, or two states, are mixed: {sorted(facts, key=str)}"
    for name, seen in facts:
        if not name.startswith(("draw ", "state ")) and seen != truth(directory, name):
            yield f"{name} is not what a task saw or wrote"
    draws = [
        draw for path in directory.glob(f"scene-{seed}/replicate-*") for draw in path.read_text().split()
    ]
    if len(set(draws)) < len(draws):
        yield "a replicate is a copy"


def try_seeds(site, seeds):
    """The faults by seed, and the number of tasks that were reused."""
    site.write("state.py", scenes.STATE)
    for seed in seeds:
        spoil(site, seed, 0)
    workers = random.Random(seeds[0]).choice([(1, 1), (2, 1), (2, 2)])
    flags = ["--autosave", "--cores", workers[0], "--processes", workers[1], "--walltime", "1h"]
    run = site.submit(Path(scenes.__file__).read_text(), *flags, args=[ATTEMPTS, *seeds])
    for attempt in range(1, ATTEMPTS):
        site.finish(run, "INTERRUPTED", timeout=900)
        for seed in seeds:
            spoil(site, seed, attempt)
        site.oarnight("resume", run)
    reused = sum(attempt["tasks"]["reused"] for attempt in site.finish(run, timeout=900)["attempts"])
    played = json.loads((site.directory / "facts.txt").read_text())
    assert list(map(int, played)) == sorted(seeds, key=scenes.disturbance)
    found = {seed: list(faults(site.directory, seed, facts)) for seed, facts in played.items()}
    return {seed: own for seed, own in found.items() if own}, reused


if __name__ == "__main__":
    first, number = map(int, sys.argv[1:])
    failed = 0
    for start in range(first, first + number, SEEDS_PER_RUN):
        seeds = range(start, min(start + SEEDS_PER_RUN, first + number))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            found, reused = try_seeds(local_site(Path(directory)), list(seeds))
        failed += len(found)
        print(f"Seeds {seeds[0]} to {seeds[-1]}: {reused} tasks reused, {found or 'no fault'}", flush=True)
    sys.exit(f"{failed} of {number} seeds failed." if failed else None)
