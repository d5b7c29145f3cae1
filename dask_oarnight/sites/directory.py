"""The configured sites."""

from dask_oarnight import text
from dask_oarnight.errors import BadInput
from dask_oarnight.options import config
from dask_oarnight.sites.ssh import DEFAULT_PYTHON, Frontend


def frontend(site: str) -> Frontend | None:
    """How to reach the site. One with no ssh host is this machine."""
    section = config.site_sections().get(site, {})
    if not section.get("ssh"):
        return None
    python = str(section.get("python") or DEFAULT_PYTHON).removeprefix("~/")
    state = section.get("state_directory")
    return Frontend(site, str(section["ssh"]), python, str(state) if state else None)


def required_frontend(site: str) -> Frontend:
    if found := frontend(site):
        return found
    raise unknown(site)


def unknown(site: str) -> BadInput:
    return BadInput(
        f"The site {site!r} has no ssh host.{text.suggestion(site, config.site_sections().keys() - {site})} "
        f"Add one to Dask's configuration: jobqueue.oarnight.sites.{site}.ssh."
    )
