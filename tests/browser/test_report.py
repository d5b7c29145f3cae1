"""The report of a real run, in a real browser that has no network."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import matplotlib.colors
import matplotlib.image
import numpy as np
from support.site import until

from dask_oarnight.report.charts import COLOURS

ATTACK = "<script>document.title='hacked'</script>"
# The manual's picture needs a longer run, with work that shows in its charts.
PICTURE = os.environ.get("OARNIGHT_REPORT_PICTURE")
NODES, ATTEMPTS, WORK = (3, 3, 0.4) if PICTURE else (2, 2, 0)
SCRIPT = f"""
    import time
    import numpy as np
    from distributed import Client, wait
    from dask_oarnight import checkpointed, current_run
    import gate

    @checkpointed
    def simulate(seed):
        if seed == 13:
            raise ValueError("{ATTACK}")
        walk, began = np.random.default_rng(seed).normal(size={3_000_000 if PICTURE else 100}), time.time()
        while time.time() - began < {WORK}:
            walk.cumsum()
        return walk.sum()

    def summarise(value):
        time.sleep({WORK / 8})
        return abs(value)

    client, attempt = Client(), current_run().attempt
    for batch in range(2 * attempt):
        wait(client.map(summarise, client.map(simulate, range(20 * batch, 20 * batch + 20))))
        if (attempt, batch) == ({ATTEMPTS - 1}, {ATTEMPTS - 1}):
            gate.mark("halfway")
            gate.wait_for("go")
    if attempt < {ATTEMPTS}:
        current_run().interrupt("end of a stage")
"""


def chromium(page, profile, *flags):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    assert browser, "This suite needs Chromium on PATH."
    quiet = [
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    quiet += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [
        "unshare",
        "--net",
        browser,
        "--headless",
        *quiet,
        f"--user-data-dir={profile}",
        *flags,
        page.as_uri(),
    ]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_several_attempts_with_a_lost_node(oar, testbed, tmp_path):
    # Charts take seconds, and only the last report is looked at.
    charts = "test ! -e go || unset MPLBACKEND"
    flags = [
        "--nodes",
        NODES,
        "--cores",
        1,
        "--max-attempts",
        ATTEMPTS,
        "--job-script-prologue",
        charts,
    ]
    run = oar.submit(SCRIPT, *flags, "--name", "random walks")
    oar.await_file("halfway")
    testbed.kill("alpha-2", "python")
    until(lambda: oar.folder(run).history().current.node_troubles)
    oar.write("go")
    assert len(oar.finish(run, timeout=280)["attempts"]) == ATTEMPTS
    page = Path(shutil.copy(oar.folder(run).report, tmp_path))

    picture = Path(PICTURE or tmp_path / "report.png")
    screenshot = [f"--screenshot={picture}", "--window-size=1000,2400", "--hide-scrollbars"]
    document = chromium(page, tmp_path / "profile", "--dump-dom", *screenshot)
    assert "<script" not in document
    assert "<title>random walks: COMPLETED</title>" in document
    assert document.count("&lt;script&gt;document.title") == 1
    assert re.findall(r'<figure id="(\w+)"[^>]*><svg', document) == [
        "timeline",
        "tasks",
        "cpu",
        "memory",
        "kinds",
    ]
    for words in (
        "alpha-2.oar.test was lost",
        "ValueError in simulate",
        f"Attempt {ATTEMPTS} used",
        "numpy ",
    ):
        assert words in document
    tasks_saved_reused = re.findall(r'<td class="number">(\d+)</td>', document)[-3:]
    assert tasks_saved_reused == [str(80 * ATTEMPTS - 2), "40", str(40 * ATTEMPTS - 41)]
    assert not re.search(r'(src|href)="(?!#|data:)', document)

    pixels = matplotlib.image.imread(picture)[..., :3]
    for status in ("INTERRUPTED", "COMPLETED", "RUNNING"):
        assert (np.abs(pixels - matplotlib.colors.to_rgb(COLOURS[status])).max(axis=2) < 0.02).sum() > 3000


def test_markup_in_a_name_stays_text(local, tmp_path):
    run = local.submit(
        "", "--reservation", "+5h", "--name", f"</title>{ATTACK}", "--experiment", ATTACK, args=[ATTACK]
    )
    local.oarnight("report", run, "-o", "page.html")
    document = chromium(local.directory / "page.html", tmp_path / "profile", "--dump-dom")
    assert "<script" not in document
    assert document.count("&lt;script&gt;document.title") == 5
