"""What a booking of several attempts says about going on."""

import pytest

from dask_oarnight.booking.receipt import receipt
from dask_oarnight.booking.submission import LocalSubmission
from dask_oarnight.freezing.program import Program
from dask_oarnight.options import config


@pytest.mark.parametrize(
    ("source", "options", "is_suggested"),
    [
        ("pass", {}, True),
        ("pass", {"snapshot": False}, True),
        ("pass", {"max_attempts": 1}, False),
        ("pass", {"autosave": True}, False),
        ("from dask_oarnight import checkpointed", {}, False),
        ("import dask_oarnight\ndask_oarnight.current_run().checkpoint_directory", {}, False),
    ],
)
def test_autosave_is_suggested_to_a_run_with_no_means_of_resuming(
    simulated_oar, tmp_path, source, options, is_suggested
):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/helper.py").write_text(source)
    (tmp_path / "project/main.py").write_text("import helper")
    usual = {"backend": "oar", "state_directory": simulated_oar.state, "max_attempts": 3, "walltime": "1h"}
    state = LocalSubmission(
        config.resolve(usual | options), Program.of_script(tmp_path / "project/main.py")
    ).book()
    assert ("With autosave=True" in receipt(state)) == is_suggested
