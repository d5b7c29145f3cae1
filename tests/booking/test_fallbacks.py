"""What an OAR site may refuse, and what is booked instead."""

import pytest

from dask_oarnight.backends.oar import commands
from dask_oarnight.booking import backlog
from dask_oarnight.errors import Refused


def refuse(simulated_oar, *parts, saying="that is not allowed here"):
    simulated_oar.system.rule = lambda words: (
        saying if any(part in " ".join(words[:-1]) for part in parts) else None
    )


def booked(simulated_oar, **options):
    """The job's options, and the run's warnings."""
    folder = simulated_oar.book(**{"booking": "batch", "reservation": "+2h", "gpus": 1} | options)
    (job,) = simulated_oar.system.live()
    return " ".join(job.words[:-1]), " ".join(folder.history().notes)


@pytest.mark.parametrize(
    ("refused", "instead", "kept"),
    [
        (["gpu IS NOT NULL"], "gpu_count > 0", ["exec:", "postpone=", "deadline="]),
        (["exec:"], "", ["gpu IS NOT NULL", "postpone=", "deadline="]),
        (["deadline="], "postpone=", ["gpu IS NOT NULL", "exec:"]),
        (["postpone="], " -r ", ["gpu IS NOT NULL", "exec:"]),
        (["gpu IS NOT NULL", "exec:", "deadline=", "postpone="], " -r ", []),
    ],
)
def test_only_what_is_refused_is_given_up(simulated_oar, refused, instead, kept):
    refuse(simulated_oar, *refused)
    options, warnings = booked(simulated_oar)
    assert [part for part in (*refused, instead, *kept) if part in options] == [instead, *kept]
    assert "The site refused" in warnings


def test_a_refused_night_type_becomes_dates(simulated_oar):
    refuse(simulated_oar, "-t night", saying="unknown job type: night")
    options, _ = booked(simulated_oar, policy="grid5000", reservation="tonight")
    assert ("postpone=" in options, "deadline=" in options) == (True, True)
    assert len([words for words in simulated_oar.calls if words[0] == "oarsub"]) == 2


def test_a_job_that_can_be_neither_postponed_nor_reserved_waits_for_its_window(simulated_oar):
    refuse(simulated_oar, "postpone=", saying="unknown job type: postpone")
    folder = simulated_oar.book(booking="besteffort", reservation="+2h")
    assert "once its window has opened" in folder.history().reason
    simulated_oar.pass_time(2 * 3600)
    assert backlog.deploy(simulated_oar.state, [])[0].status == "BOOKED"


def test_the_users_own_mistake_is_submitted_once(simulated_oar):
    refuse(simulated_oar, "weekend", saying="unknown job type: weekend")
    with pytest.raises(Refused, match="weekend"):
        booked(simulated_oar, job_types="weekend")
    assert len([words for words in simulated_oar.calls if words[0] == "oarsub"]) == 1


@pytest.mark.parametrize("properties", ["alpha", "cluster=alpha"])
def test_a_short_form_is_left_for_oarsub_to_expand(simulated_oar, properties):
    assert f"-p {properties} " in booked(simulated_oar, properties=properties, gpus=0)[0]


@pytest.mark.parametrize(
    ("condition", "is_short"),
    [
        *(
            (short, True)
            for short in ("gros-1", "gros OR grue", "gpu_count>0 and (grue)", "cluster IN (a, b)")
        ),
        *(
            (plain, False)
            for plain in ("cluster='a or b'", "gpu IS NOT NULL", "memnode >= 4", "host in ('a')")
        ),
    ],
)
def test_what_is_a_short_form(condition, is_short):
    assert commands.has_short_form(condition) is is_short


@pytest.mark.parametrize("directive", ["-t besteffort -t idempotent", "--type=besteffort -k", "-tbesteffort"])
def test_besteffort_anywhere_in_a_directive_is_no_reservation(simulated_oar, directive):
    options, _ = booked(simulated_oar, booking="auto", job_extra_directives=directive)
    assert ("-t besteffort" in options, " -r " in options) == (True, False)
