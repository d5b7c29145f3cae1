"""What the benchmarks share: contenders take turns, and their medians are compared."""

import statistics
import subprocess
import sys
import time


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def interleaved(contenders, rounds=5):
    """By name, the median of what each function returns."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return {name: statistics.median(values) for name, values in samples.items()}


def command_seconds(*command, **options):
    return seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options))


def import_distributed():
    return command_seconds(sys.executable, "-c", "import distributed")


def show(title, ours, peer_name, peer, target=""):
    print(
        f"{title}: {ours:.3f} s; {peer_name}: {peer:.3f} s; ratio {ours / peer:.3f}",
        f"(target {target})" if target else "",
    )
