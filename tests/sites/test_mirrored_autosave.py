"""A laptop's copy of what ``autosave`` did at a site."""

from support.attempts import Attempts

from dask_oarnight.runs import events, files
from dask_oarnight.sites import mirror


def test_the_account_reaches_the_mirror(tmp_path):
    at_site, here = Attempts(tmp_path / "site"), Attempts(tmp_path / "laptop").folder
    terms = {"job_name": "job", "start": 0, "end": 60, "nodes": 1, "booking": "batch"}
    at_site.journal.record(events.Booked(attempt=1, job_id="1", **terms))
    files.publish_json(at_site.folder.autosave_summary_file(1), {"is_on": True, "reused": 7})
    picture = mirror.picture(at_site.folder, None, None, "*")
    mirror.absorb(here, picture)
    assert here.autosave_summary(1).reused == 7
