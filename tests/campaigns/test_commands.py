"""From what the user typed or saved, to a list of commands."""

import io
import itertools
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_oarnight.campaigns.command_file import read_commands
from dask_oarnight.campaigns.unfolding import Template, identify, unfold
from dask_oarnight.errors import BadInput
from dask_oarnight.gpus import Gpu
from dask_oarnight.night.agent.sizing import divide
from dask_oarnight.options.request import Request


def unfolded(*words):
    return [command.line for command in unfold([Template(words)])]


def read(content):
    return [line for _, line in read_commands(io.BytesIO(content), "list.txt")]


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("[a b c]", "a b c"),
        ("[1:4]", "1 2 3"),
        ("[0:11:5]", "0 5 10"),
        ("[2:-2:-2]", "2 0"),
        ("[0:0.4:0.1]", "0.0 0.1 0.2 0.3"),
        ("[1e-3:3e-3:1e-3]", "0.001 0.002"),
        ("[08:11]", "08 09 10"),
        ("x[1:3]-[a b]", "x1-a x1-b x2-a x2-b"),
    ],
)
def test_brackets_unfold(typed, values):
    expected = [f"run {value}" for value in values.split()]
    assert unfolded(f"run {typed}") == expected
    assert unfolded("run", typed) == expected
    # As a shell passes it on when it is not quoted.
    assert unfolded("run", *typed.split()) == expected


@pytest.mark.parametrize("line", ["[ -f a ] && b", "[[ a < b ]]", "echo ${a[0]} [] ${UID}", "ls [a-z]* [x"])
def test_the_shells_own_brackets_stay(line):
    assert unfolded(line) == [line]


def test_a_bracket_can_be_escaped_and_a_value_quoted():
    assert unfolded(r"p \[1, 2] ['a b' c]") == ["p [1, 2] 'a b'", "p [1, 2] c"]
    assert unfolded("p", "[a b", "c]") == ["p 'a b'", "p c"]


@given(st.lists(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0[{")), min_size=1))
def test_each_word_stays_one_word(words):
    assert [shlex.split(line) for line in unfolded("run", *words)] == [["run", *words]]


@given(
    st.lists(st.tuples(st.integers(-9, 9), st.integers(-9, 9), st.integers(-4, 4).filter(bool)), max_size=3)
)
def test_ranges_are_pythons(bounds):
    words = ["run", "it", *(f"[{start}:{stop}:{step}]" for start, stop, step in bounds)]
    combinations = list(itertools.product(*(range(*each) for each in bounds)))
    if combinations:
        assert [tuple(map(int, line.split()[2:])) for line in unfolded(*words)] == combinations
    else:
        with pytest.raises(BadInput, match="is empty"):
            unfolded(*words)


def test_an_id_survives_a_larger_sweep_and_tells_equal_lines_apart():
    small, large = unfolded("run [3:5] {UID}"), unfolded("run [0:9] {UID}")
    assert small == large[3:5]
    assert len({line.split()[2] for line in large}) == 9
    first, second = identify(["same", "same"])
    # Users name their files after it, so it must never change: the SHA-256 of "1 same".
    assert first.uid == "a00cb74e6c85de20" != second.uid


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("run [0:1000001]", "1,000,001 commands"),
        ("run [0:1001] [0:1000]", "1,001,000 commands"),
        ("run [0:1e40]", "far too many"),
        ("run [0:5:0]", "step of 0"),
        ("run " + "x" * 2**17, "longer than a shell takes"),
    ],
    ids=lambda value: value[:22],
)
def test_what_cannot_run_is_refused(typed, complaint):
    with pytest.raises(BadInput, match=complaint):
        unfolded(typed)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    lines = [
        "# a title \\",
        "",
        "echo été # kept ",
        " \t",
        "  # aside",
        "same",
        "same",
        "a \\",
        " b\u2028c\\ ",
    ]
    expected = ["echo été # kept", "same", "same", "a  b\u2028c\\ "]
    assert read(newline.join(lines).encode(encoding)) == expected


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("ok\necho été".encode("cp1252"), "line 2, is neither UTF-8"),
        (b"PK\3\4\0\0", "line 1, is neither UTF-8"),
        ("echo".encode("utf-16")[:-1], "not valid utf-16"),
        (b"# nothing\n\n", "holds no command"),
        (b"echo \\\n", "middle of a command"),
        (b"x" * 2**18, "line 1, is longer"),
        (b"x\n" * 1_000_001, "more than 1,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(content, complaint):
    with pytest.raises(BadInput, match=complaint):
        read(content)


@pytest.mark.parametrize(
    ("cores", "gpus", "task_size", "expected"),
    [
        (18, "", (1, 0), [(18, None)]),
        (18, "", (4, 0), [(4, None)]),
        (2, "", (4, 0), [(1, None)]),
        (32, "01234", (1, 2), [(1, "0,1"), (1, "2,3")]),
        (8, "0123", (4, 1), [(1, "0"), (1, "1")]),
    ],
)
def test_a_node_has_a_thread_for_each_command_that_fits(cores, gpus, task_size, expected):
    sizes, notes = divide(Request(), cores, 2**34, list(map(Gpu, gpus)), False, task_size)
    assert [(size.threads, ",".join(gpu.name for gpu in size.gpus) or None) for size in sizes] == expected
    assert bool(notes) == (task_size[0] > cores)
