"""``doctor`` and ``verify``."""

import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import click

from dask_oarnight import text
from dask_oarnight.cli.common import command, json_option, print_json, request_options, warn
from dask_oarnight.control.doctor import examine
from dask_oarnight.control.verify import CASES, outcomes
from dask_oarnight.planning.durations import parse_duration
from dask_oarnight.text import wrap


@command()
@request_options(only=("backend", "policy", "nodes", "cluster", "queue", "python"))
@json_option
def doctor(state: Path, as_json: bool, **options: object) -> None:
    """Check the set-up in seconds, with a fix for each finding. Books nothing.

    \b
    Example:
      oarnight doctor --cluster gros --nodes 8
    """
    findings, width = [], shutil.get_terminal_size().columns
    for finding in examine(options | {"state_directory": state}):
        findings.append(finding)
        if not as_json:
            first, *rest = wrap(f"{finding.check}: {finding.detail}", width, " " * 8).splitlines()
            click.echo("\n".join([f"{finding.level:<8}{first[8:]}", *rest]))
            if finding.fix:
                click.echo(wrap(f"Fix: {finding.fix}", width, " " * 10))
    if as_json:
        print_json([asdict(finding) for finding in findings])
    sys.exit(any(finding.level == "problem" for finding in findings))


@command()
@request_options(
    only=(
        "backend",
        "cluster",
        "properties",
        "queue",
        "project",
        "job_types",
        "job_script_prologue",
        "python",
    )
)
@click.option(
    "--timeout", default="20m", metavar="DURATION", show_default=True, help="Then cancel what is left."
)
@json_option
def verify(state: Path, as_json: bool, timeout: str, **options: object) -> None:
    """Submit small real jobs, and check that each was given what it asked for.

    It tries one core, many cores, many nodes, GPUs if there are any, and resuming. It also checks how
    a job is listed while it waits and while it runs. A run that fails is kept, for 'oarnight status'.

    \b
    Example:
      oarnight verify --cluster gros
    """
    patience, results = parse_duration(timeout, bare_unit=1), []
    warn([f"Submitting up to {text.count(len(CASES), 'small run')}; this takes minutes."])
    for case, result, detail in outcomes(state, options, patience, warn):
        results.append({"check": case.title, "result": result, "detail": detail})
        if not as_json:
            click.echo(
                wrap(
                    f"{result:<8}{case.title}{': ' if detail else ''}{detail}",
                    shutil.get_terminal_size().columns,
                )
            )
    if as_json:
        print_json(results)
    sys.exit(any(result["result"] == "failed" for result in results))
