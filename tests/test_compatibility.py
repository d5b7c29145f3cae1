"""What users have written and stored must keep working. Only ever add to what is pinned here."""

import json
import re
import shutil
import sys
import time

from support.site import ROOT

import dask_oarnight
from dask_oarnight.cli import main
from dask_oarnight.night.context import CurrentRun
from dask_oarnight.options.request import OPTIONS
from dask_oarnight.transport import tls

PINNED_OPTIONS = """
    reservation nodes walltime cores memory processes cluster properties gpus job_types subnets queue project backend
    policy booking max_attempts name experiment wait dry_run snapshot security share_night inputs stop_margin
    retry_elsewhere health_check stage_in stage_out notify site state_directory n_workers resource_spec
    memory_per_core_property_name job_name job_extra_directives job_directives_skip job_script_prologue shebang python
    interface protocol nanny death_timeout local_directory log_directory shared_temp_directory worker_command
    worker_extra_args scheduler_options job_cpu job_mem job_script_epilogue account
    freeze hold_on_failure stall_warning task_timeout log_limit
"""
PINNED_FLAGS = {
    "submit": "--json --state-directory --verbose",
    "plan": "--at --json",
    "status": "--group-by --experiment --cluster --status --json",
    "watch": "--group-by --experiment --cluster --status",
    "logs": "-f --attempt --node --all --json",
    "wait": "--timeout --json",
    "report": "-o --json",
    "dashboard": "--port --print",
    "cancel": "--experiment --all --json",
    "resume": "--update-code --keep-results --failed --reservation --json --walltime --nodes --memory",
    "update": "--keep-results --json",
    "results": "--experiment --csv --json",
    "change": "--nodes --reservation --yes --json",
    "again": "--nodes --reservation --wait --json",
    "deploy": "--restrict-to --json",
    "clean": "--older-than --yes --dry-run",
    "nodes": "--reason --for --json",
    "sweep": "--file --unfold --cores-per-command --gpus-per-command --json",
    "sacred": "--mongo --database --restrict-to --experiment --json",
    "doctor": "--json",
    "verify": "--timeout --json",
    "setup": "--requirements --project",
    "fetch": "",
}


def test_the_public_names():
    for owner, names in (
        (dask_oarnight, "OARNightCluster OARNightJob OARNightError Run checkpointed current_run"),
        (dask_oarnight.OARNightCluster, "book job_header job_script job_cls"),
        (dask_oarnight.Run, "get all id status directory wait logs cancel resume connect name update result"),
        (dask_oarnight.Run, "table experiment args kwargs recorded change again"),
        (CurrentRun, "job_id commit record"),
        (
            CurrentRun,
            "id attempt deadline time_left checkpoint_directory scratch_directory on_interrupt interrupt nodes",
        ),
    ):
        assert [name for name in names.split() if not hasattr(owner, name)] == []
        reference = (ROOT / "docs/api.md").read_text()
        assert [name for name in names.split() if f"`{name}" not in reference] == []


def test_the_options_and_commands_are_kept_and_documented():
    assert set(PINNED_OPTIONS.split()) <= set(OPTIONS)
    reference = (ROOT / "docs/options.md").read_text()
    for name, option in OPTIONS.items():
        default = "" if option.default in (None, ()) else f"`{option.default}`"
        assert f"| `{name}` | {default} | {option.metadata['help']} |" in reference
    assert set(PINNED_FLAGS) <= set(main.list_commands(None))
    for name, pinned in PINNED_FLAGS.items():
        command = main.get_command(None, name)
        options = [f"--{option.replace('_', '-')}" for option in OPTIONS] * (
            name in ("submit", "plan", "sweep")
        )
        assert {*pinned.split(), *options} <= {
            flag for parameter in command.params for flag in parameter.opts
        }
        assert f"oarnight {name}" in command.help
        assert re.search(rf"`{name}\b", (ROOT / "docs/commands.md").read_text())


def test_a_night_booked_in_format_1_opens_starts_and_reuses_its_results(local):
    stored = ROOT / "tests/fixtures/format-1"
    record = json.loads((stored / "run.json").read_text())
    run = shutil.copytree(stored, local.state / "runs" / record["id"])
    # What depends on the machine or on the day, and the secrets, are not in the fixture.
    for name in ("launch", "prologue", "request.json"):
        content = (
            (run / name).read_text().replace("@STATE@", str(local.state)).replace("@PYTHON@", sys.executable)
        )
        (run / name).write_text(content.replace("cd /project", f"cd {local.directory}"))
    for name, content in {
        "tls.pem": tls.new_certificate("x"),
        "dashboard-token": "x",
        "environment": "",
    }.items():
        (run / name).write_text(content)
    (run / "attempts/2/logs").mkdir(parents=True)
    job = {"start": time.time(), "walltime": 600, "nodes": 1, "cores": 1}
    for journal in (run / "events").iterdir():
        events = list(map(json.loads, journal.read_text().splitlines()))
        events = [event | {"end": job["start"] + 600} if event["attempt"] == 2 else event for event in events]
        journal.write_text("".join(json.dumps(event) + "\n" for event in events))
    assert [attempt.status for attempt in local.folder(run.name).history().attempts] == [
        "INTERRUPTED",
        "BOOKED",
    ]

    job_file = local.write("job.json", json.dumps(job))
    local.run("/bin/sh", run / "launch", "supervise", 2, env={"OARNIGHT_LOCAL_JOB": job_file})
    status = local.finish(run.name)
    assert local.oarnight("logs", "last").stdout == "1 1\n1 2\n"
    keys = "id name experiment status reason exit_code directory site backend attempts warnings"
    keys += " arguments held_until"
    assert status.keys() >= set(keys.split())
    assert status["attempts"][0].keys() >= {"job_id", "status", "start", "end", "nodes"}
    assert local.json("plan", "--backend", "local").keys() >= {"start", "end", "nodes", "site", "booking"}
