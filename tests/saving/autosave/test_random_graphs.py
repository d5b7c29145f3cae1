"""Random graphs, stopped at random points, with their files changed in between."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import dask
import pytest
from dask import delayed
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.attempts import Attempts
from support.autosave import Killed, Night

INPUTS = ("a.txt", "b.txt")


def step(kind, number, size, *before):
    """Returns what each of its ancestors saw, so that the test can tell whether one run could have given it."""
    seen = frozenset().union(*(facts for facts, _ in before))
    if kind == "draws":
        seen |= {(number, os.urandom(8))}
    elif kind in INPUTS:
        seen |= {(kind, Path(kind).read_text())}
    elif kind == "writes":
        os.makedirs("out", exist_ok=True)
        Path(f"out/{number}").write_text(repr(sorted(seen, key=repr)))
        seen |= {(f"out/{number}", Path(f"out/{number}").read_text())}
    elif kind == "fails" and os.environ.get("FAILING"):
        raise ValueError
    return seen | {(f"ran {number}", True)}, bytes(size)


@st.composite
def graphs(draw):
    kinds = st.sampled_from(["pure", "library", "draws", "draws", "writes", "fails", *INPUTS])
    sizes, shape = st.sampled_from([0, 3000, 60_000]), []
    for number in range(draw(st.integers(2, 10))):
        before = draw(st.lists(st.integers(0, number - 1), max_size=3)) if number else []
        shape.append((draw(kinds), draw(sizes), before))
    return shape


def build(shape):
    vertices, used = [], set()
    for number, (kind, size, before) in enumerate(shape):
        if kind == "library" and before:
            vertices.append(delayed(tuple)(vertices[before[0]]))
            used.add(before[0])
        else:
            vertices.append(delayed(step)(kind, number, size, *(vertices[own] for own in before)))
            used.update(before)
    return [vertex for number, vertex in enumerate(vertices) if number not in used]


def harm(kind, directory, choice):
    patterns = {"damage": "*.values", "damage journal": "*.journal", "damage link": "links/*"}
    if kind in INPUTS:
        Path(kind).write_text(Path(kind).read_text() + "+")
    elif kind == "wipe":
        shutil.rmtree("out", ignore_errors=True)
    elif paths := sorted(directory.glob(patterns[kind]), key=lambda path: path.stat().st_size):
        path = paths[choice % len(paths)]
        content = bytearray(path.read_bytes())
        content[choice * 37 % len(content)] ^= 1
        path.write_bytes(content)


ATTEMPT = st.fixed_dictionaries(
    {
        "limit": st.integers(1, 9),
        "seconds": st.sampled_from([0, 1]),
        "stops_cleanly": st.booleans(),
        "budget": st.sampled_from([40_000, 10**9]),
    }
)
HARMS = st.lists(
    st.tuples(
        st.sampled_from([*INPUTS, "wipe", "damage", "damage journal", "damage link"]), st.integers(0, 999)
    ),
    max_size=2,
)


@pytest.mark.long
@settings(max_examples=150, deadline=None, derandomize=True, phases=[Phase.generate])
@given(graphs(), st.lists(st.tuples(ATTEMPT, st.booleans(), HARMS), min_size=1, max_size=3))
def test_the_answer_is_one_that_an_uninterrupted_run_could_give(tmp_path_factory, shape, attempts):
    run, directory = Attempts(tmp_path_factory.mktemp("graph")), os.getcwd()
    os.chdir(run.home)
    try:
        for name in INPUTS:
            Path(name).write_text(name)
        for options, is_failing, harms in attempts:
            os.environ["FAILING"] = "yes" * is_failing
            night = Night(run, **options)
            with suppress(Killed, ValueError):
                dask.compute(*build(shape), scheduler=night.get)
            for kind, choice in harms:
                harm(kind, night.directory, choice)
        os.environ.pop("FAILING")
        results = dask.compute(*build(shape), scheduler=Night(run).get)

        facts = frozenset().union(*(seen for seen, _ in results))
        assert len(dict(facts)) == len(facts), "two runs of one task were mixed"
        files = {name: content for name, content in facts if name in INPUTS or str(name).startswith("out/")}
        assert files == {name: Path(name).read_text() for name in files}
        plain = dask.compute(*build(shape), scheduler="sync")
        assert [dict(seen).keys() for seen, _ in results] == [dict(seen).keys() for seen, _ in plain]
    finally:
        os.chdir(directory)
