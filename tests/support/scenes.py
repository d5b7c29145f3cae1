"""A script of many random scenes, each drawn from one seed, for ``benchmarks.resuming`` to stop and spoil.

Each task returns the facts that it and its ancestors saw, so that one can tell whether one run could have given them.
"""

import glob
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

INPUTS = ("a.txt", "b.txt")
READERS = ("python", "compiled", "child", "cached")
WRITERS = ("writes", "child writes", "compiled writes", "renamed")
# Each of these voids the results of the scenes that follow it, so those scenes come last.
DISTURBING = ("cached", "client.run", "variable", "skips")
KINDS = (
    "pure",
    "library",
    "draws",
    "late",
    "lists",
    "reads output",
    "global",
    *READERS,
    *WRITERS,
    *DISTURBING[1:],
)
STATE = """
    import functools, pathlib
    VALUES = {}

    @functools.lru_cache(None)
    def cached(path):
        return pathlib.Path(path).read_text()
"""


def steps_of(seed):
    """Each is a kind, the steps that it takes values from, and an input's name."""
    chance, steps = random.Random(seed), []
    weights = [0.25 if kind in DISTURBING else 1 for kind in KINDS]
    for number in range(chance.randint(3, 8)):
        before = chance.sample(range(number), min(number, chance.randint(0, 2)))
        steps.append((chance.choices(KINDS, weights)[0], before, chance.choice(INPUTS)))
    return steps


def token():
    return os.urandom(6).hex()


def step(kind, path, *before):
    facts = set().union(*before)
    if kind == "draws":
        facts.add((f"draw {path}", token()))
    elif kind in ("python", "reads output"):
        facts.add((path, Path(path).read_text()))
    elif kind == "compiled":
        import pyarrow

        with pyarrow.OSFile(path) as file:
            facts.add((path, file.read().decode()))
    elif kind == "child":
        facts.add((path, subprocess.getoutput(f"cat {path} | sort")))
    elif kind == "late":
        facts.add((f"exists {path}", os.path.exists(path)))
    elif kind == "lists":
        facts.add((f"lists {path}", len(glob.glob(f"{path}/*"))))
    elif kind == "variable":
        facts.add((f"state {path}", os.environ["SCENE"]))
    return facts


def write(kind, path, final_path, *before):
    content = token()
    if kind == "child writes":
        subprocess.run(f"printf {content} >{path}.part && mv {path}.part {path}", shell=True, check=True)
    elif kind == "compiled writes":
        import pyarrow

        with pyarrow.OSFile(path, "w") as file:
            file.write(content.encode())
    else:
        Path(path).write_text(content)
    return {(final_path, content)}.union(*before)


def use_state(kind, path, *before):
    import state

    fact = (path, state.cached(path)) if kind == "cached" else (f"state {path}", state.VALUES[path])
    return {fact}.union(*before)


def set_state(name, value):
    import state

    state.VALUES[name] = value
    return True


def set_variable(value):
    os.environ["SCENE"] = value


def replicates(client, folder, count):
    for path in (f"{folder}/replicate-{number}" for number in range(count)):
        if not os.path.exists(path):
            Path(path).write_text(
                " ".join(client.gather([client.submit(token, pure=False) for _ in range(2)]))
            )


def play(client, seed, attempt, is_last):
    """Returns the facts that its tasks saw, and the state that the script set."""
    chance, folder, futures, outputs, told = random.Random(f"{seed} {attempt}"), f"scene-{seed}", [], [], []
    if chance.random() < 0.3:
        shutil.rmtree(f"{folder}/out", ignore_errors=True)
    os.makedirs(f"{folder}/out", exist_ok=True)
    steps = steps_of(seed)
    for number, (kind, places, name) in enumerate(
        steps[: None if is_last else chance.randint(1, len(steps))]
    ):
        before, own = [futures[place] for place in places], f"{folder}/out/{number}"
        if kind in WRITERS:
            path = f"{folder}/output" if kind == "renamed" else own
            future = client.submit(write, kind, path, own, *before, pure=False)
            outputs.append((own, future))
            if kind == "renamed":
                future.result()
                os.rename(path, own)
        elif kind == "reads output" and outputs:
            outputs[-1][1].result()
            future = client.submit(step, kind, outputs[-1][0], *before, pure=False)
        elif kind in ("global", "client.run", "variable"):
            told.append((f"state {own}", value := chance.choice(["same", "same", token()])))
            client.gather(futures)
            one_worker = {"workers": [min(client.nthreads())], "pure": False}
            if kind == "global":
                client.submit(set_state, own, value, **one_worker).result()
            else:
                client.run(*((set_variable, value) if kind == "variable" else (set_state, own, value)))
            future = client.submit(
                step if kind == "variable" else use_state, kind, own, *before, **one_worker
            )
            future.result()
        elif kind == "skips":
            replicates(client, folder, 3 if is_last else attempt)
            future = client.submit(step, "pure", own, *before, pure=False)
        elif kind == "library" and before:
            future = client.submit(set, before[0], pure=False)
        else:
            paths = {"late": f"{folder}/late/file", "lists": f"{folder}/late", "draws": own}
            function, path = use_state if kind == "cached" else step, paths.get(kind, f"{folder}/{name}")
            future = client.submit(
                function, "pure" if kind == "reads output" else kind, path, *before, pure=False
            )
        futures.append(future)
    return [*set().union(*client.gather(futures)), *told]


def disturbance(seed):
    return max((DISTURBING.index(kind) + 1 for kind, *_ in steps_of(seed) if kind in DISTURBING), default=0)


if __name__ == "__main__":
    from distributed import Client

    from dask_oarnight import current_run

    attempts, *seeds = map(int, sys.argv[1:])
    run = current_run()
    with Client() as client:
        played = {
            seed: play(client, seed, run.attempt, run.attempt == attempts)
            for seed in sorted(seeds, key=disturbance)
        }
    Path("facts.txt").write_text(json.dumps(played))
    if run.attempt < attempts:
        run.interrupt("the night is over")
