"""``setup`` and ``fetch``."""

from pathlib import Path

import click

from dask_oarnight.cli.common import command, run_argument, say
from dask_oarnight.options import config
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.sites import directory
from dask_oarnight.sites.catalog import open_run
from dask_oarnight.sites.setup import set_up


@command()
@click.argument(
    "site",
    shell_complete=lambda context, parameter, start: [
        *filter(lambda s: s.startswith(start), config.site_sections())
    ],
)
@click.option(
    "-r", "--requirements", type=click.Path(dir_okay=False, path_type=Path), help="A pip requirements file."
)
@click.option(
    "--project", type=click.Path(exists=True, file_okay=False, path_type=Path), help="A project to install."
)
def setup(state: Path, site: str, requirements: Path | None, project: Path | None) -> None:
    """Build or update the Python environment at SITE, with this package in it.

    By default it installs this folder's requirements.txt, and its project if it has a pyproject.toml or a
    setup.py.

    \b
    Examples:
      oarnight setup nancy
      oarnight setup rennes -r requirements-gpu.txt
    """
    frontend = directory.required_frontend(site)
    if not requirements and not project:
        requirements = next(Path().glob("requirements.txt"), None)
        project = Path() if Path("pyproject.toml").exists() or Path("setup.py").exists() else None
    sources = [
        "dask-oarnight",
        *([f"the project in {project.resolve()}"] if project else []),
        *filter(None, [requirements]),
    ]
    say(f"Installing at {site}: {', '.join(map(str, sources))}. This can take minutes.")
    set_up(frontend, str(config.site_sections()[site].get("base_python") or "python3"), requirements, project)
    say(f"{site} is ready, with {frontend.python}. Book there with --site {site}.")


@command()
@run_argument
def fetch(state: Path, folder: RunFolder) -> None:
    """Bring back the files that a run wrote at another site. A file changed here is never replaced.

    \b
    Example:
      oarnight fetch last
    """
    for line in open_run(folder).fetch():
        say(line)
