"""Layers keywords over Dask's configuration to make a ``Request``."""

import json
import math
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any

from dask_oarnight.errors import BadInput, Complaints
from dask_oarnight.options import as_typed
from dask_oarnight.options.request import OPTIONS, Request, parse_option
from dask_oarnight.options.values import Nodes

SECTION = "oarnight"
# In a site's section, these say how to reach it, and mean nothing on this machine.
_SITE_KEYS = ("ssh", "base_python")
_THERE_ONLY = ("python", "state_directory")
_BESTEFFORT_DIRECTIVE = re.compile(r"""(^|\s)(-[tq]\s*|--(type|queue)[\s=]+)["']?besteffort["']?(\s|$)""")
# dask-jobqueue's own facts: its section for each value of ``backend``, the command that each section's
# class submits with, and the variable from which it takes an account.
_STOCK_SECTIONS = {"oar": "oar", "grid5000": "oar", "slurm": "slurm", "pbs": "pbs"}
_STOCK_COMMANDS = {"oarsub": "oar", "sbatch": "slurm", "qsub": "pbs"}
_ACCOUNT_VARIABLES = {"pbs": "PBS_ACCOUNT"}
# It serves any system for which the user has set nothing.
_USUAL_SECTION = "oar"
# These are checked, or made absolute, as they are frozen.
_NOT_COMPARED = (
    "wait",
    "dry_run",
    "state_directory",
    "inputs",
    "freeze",
    "stage_in",
    "policy",
    "site",
    "job_types",
    "job_extra_directives",
    "python",
    "after",
    "job",
)
_RENAMED = {
    "extra": "worker_extra_args",
    "job_extra": "job_extra_directives",
    "env_extra": "job_script_prologue",
    "header_skip": "job_directives_skip",
}


@dataclass(frozen=True)
class Resolved:
    """A request, and where its values came from."""

    request: Request
    # The options that the user set, anywhere; and those of them that came from dask-jobqueue's section.
    given: frozenset[str]
    inherited: tuple[str, ...]
    keywords: Mapping[str, object] = field(default_factory=dict)
    config_name: str | None = None
    # None: the request was resolved on another machine.
    stock_section: str | None = None
    notes: tuple[str, ...] = ()

    def at_site(self, site: str) -> "Resolved":
        """The same request, with that site's section between the keywords and the rest."""
        usual, there = (resolve(self.keywords, self.config_name, name) for name in (None, site))
        changes = {
            name: value
            for name in OPTIONS
            if (value := getattr(there.request, name)) != getattr(usual.request, name)
        }
        return replace(there, request=replace(replace(self.request, **changes), site=(site,)))

    def on_system(self, backend: str) -> "Resolved":
        """The same request, with this machine's section for the batch system that will take it."""
        section = _stock_section(backend)
        if self.config_name or section == self.stock_section:
            return self
        if self.stock_section is None:
            # What the user's own machine settled stays; this site's section fills the gaps.
            sent = tuple(f"jobqueue.{key}" for key in self.inherited)
            earlier = _origin_notes("the machine that sent the run", sent)
            return _inherit(replace(self, inherited=(), notes=earlier), section)
        request = replace(self.request, **{name: getattr(Request(), name) for name in self.inherited})
        if "account" in self.inherited:
            request = replace(request, project=None)
        return _inherit(
            replace(self, request=request, given=self.given - set(self.inherited), notes=()), section
        )


@cache
def dask_config() -> Any:
    """Dask's config module, with our defaults registered."""
    as_typed.refuse_alias_bombs()
    try:
        import dask.config
    except ValueError as error:
        raise BadInput(f"Dask cannot read its configuration. Mend that file, in UTF-8.\n{error}") from None
    import yaml

    defaults = Path(__file__).with_name("oarnight.yaml").read_text()
    dask.config.update_defaults(yaml.load(defaults, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    return dask.config


def state_directory(given: str | None = None) -> Path:
    chosen = given or os.path.expandvars(
        str(dask_config().get(f"jobqueue.{SECTION}.state-directory", "") or "")
    )
    if not chosen and (base := os.environ.get("XDG_STATE_HOME")):
        chosen = f"{base}/oarnight"
    return Path(os.path.abspath(os.path.expanduser(chosen))) if chosen else default_state_directory()


def default_state_directory() -> Path:
    return Path.home() / ".local/state/oarnight"


def _parse_keywords(keywords: Mapping[str, object]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    complaints = Complaints()
    for name, value in keywords.items():
        if name in _RENAMED and value is not None:
            warnings.warn(f"{name} has been renamed to {_RENAMED[name]}.", FutureWarning, stacklevel=4)
        if name in _RENAMED and keywords.get(_RENAMED[name]):
            continue  # As in dask-jobqueue, the new name wins unless it is empty.
        if name in values and not value:
            continue
        if value is not None or name not in (*OPTIONS, *_RENAMED):
            with complaints.gathering():
                values[_RENAMED.get(name, name)] = parse_option(_RENAMED.get(name, name), value)
    complaints.raise_any()
    return values


def sound_keywords(keywords: Mapping[str, object]) -> dict[str, object]:
    sound = {}
    for name, value in keywords.items():
        with suppress(BadInput):  # The caller has heard of it.
            parse_option(name, value)
            sound[name] = value
    return sound


def differing_options(keywords: Mapping[str, object], frozen: Request) -> list[str]:
    """The options for which a script asks, at night, something else than what was booked."""
    differing = []
    for name, value in keywords.items():
        is_overridden = name == "project" and frozen.account
        # A date computed from the clock differs each time that the script runs.
        if name not in _NOT_COMPARED and not is_overridden and not isinstance(value, datetime):
            with suppress(BadInput):  # What was booked stands.
                parsed = _parse_keywords({name: value})
                differing += [key for key, item in parsed.items() if item != getattr(frozen, key)]
    return differing


def parse_setting(name: str, value: Any, section: str = SECTION) -> Any:
    if (name, section) == ("sites", SECTION):
        return {site: _site_options(site) for site in site_sections()}
    return parse_option(name, value, f"jobqueue.{section}.{name.replace('_', '-')}")


def site_sections() -> dict[str, dict[str, object]]:
    sites = user_settings(SECTION).get("sites", {})
    if not isinstance(sites, Mapping) or not all(isinstance(s, Mapping | None) for s in sites.values()):
        raise BadInput(
            f"jobqueue.{SECTION}.sites must map each site's name to its options, like nancy: {{ssh: nancy.g5k}}."
        )
    return {
        str(site): {
            str(key).replace("-", "_"): value for key, value in (section or {}).items() if value is not None
        }
        for site, section in sites.items()
    }


def _site_options(site: str | None) -> dict[str, Any]:
    section = site_sections().get(site, {}) if site else {}
    skipped = _SITE_KEYS + _THERE_ONLY * ("ssh" in section)
    return {
        name: parse_setting(name, value, f"{SECTION}.sites.{site}")
        for name, value in section.items()
        if name not in skipped
    }


def resolve(
    keywords: Mapping[str, object], config_name: str | None = None, site: str | None = None
) -> Resolved:
    """Keywords win over the site's section, then ``jobqueue.oarnight``, then dask-jobqueue's own section."""
    explicit = _parse_keywords(keywords)
    own = {
        name: parse_setting(name, value)
        for name, value in user_settings(SECTION).items()
        if name not in explicit
    }
    own.pop("sites", None)
    own |= _site_options(site)
    values = own | explicit
    directory = str(state_directory(explicit.get("state_directory")))
    request = replace(Request(**values), state_directory=directory)
    resolved = Resolved(request, frozenset(values), (), keywords, config_name)
    return _inherit(resolved, config_name or _stock_section(request.backend))


def _stock_section(backend: str) -> str:
    """The section of dask-jobqueue that goes with a value of ``backend``."""
    # Failing that, a guess that asks no server. Where several systems are installed, ``on_system`` corrects it.
    installed = (
        section
        for directory in os.get_exec_path()
        for command, section in _STOCK_COMMANDS.items()
        if shutil.which(command, path=directory)
    )
    section = _STOCK_SECTIONS.get(backend) or next(installed, _USUAL_SECTION)
    is_set = _stock_settings(section) or "walltime" in user_settings(section)
    return section if is_set else _USUAL_SECTION


def _inherit(resolved: Resolved, section: str) -> Resolved:
    """Fill in, from that section of dask-jobqueue, what was not given; then what follows from it."""
    inherited = {
        name: value
        for name, value in _stock_settings(section).items()
        if name not in resolved.given and getattr(resolved.request, name) == OPTIONS[name].default
    }
    request, given = replace(resolved.request, **inherited), resolved.given.union(inherited)
    notes = [*resolved.notes, *_origin_notes(f"jobqueue.{section}", tuple(inherited))]
    if not request.walltime and user_settings(section).get("walltime"):
        notes.append(f"jobqueue.{section}.walltime is one worker job's, and is not read. Give walltime=.")
    if request.account and request.project not in (None, request.account):
        notes.append(f"The account {request.account} is charged, not the project {request.project}.")
    request = replace(request, project=request.account or request.project)
    if "nodes" not in given and request.n_workers:
        on_gpus = (request.gpus or 0) * request.workers_per_gpu
        size = math.ceil(request.n_workers / (request.processes or on_gpus or _stock_processes(request)))
        request = replace(request, nodes=Nodes(size, size))
    besteffort = "besteffort" in (request.booking, request.queue, *request.job_types) or any(
        _BESTEFFORT_DIRECTIVE.search(directive) for directive in request.job_extra_directives
    )
    if besteffort and request.booking in ("auto", "besteffort"):
        reservation = request.reservation if "reservation" in given else "now"
        request = replace(request, booking="besteffort", reservation=reservation)
    return replace(
        resolved,
        request=request,
        given=given,
        inherited=tuple(inherited),
        stock_section=section,
        notes=tuple(notes),
    )


def _origin_notes(origin: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return (f"Taken from {origin}: {', '.join(names)}.",) if names else ()


def _stock_processes(request: Request) -> int:
    from distributed.deploy.utils import nprocesses_nthreads

    return int(nprocesses_nthreads(request.cores)[0]) if request.cores else 1


def _stock_settings(section: str) -> dict[str, Any]:
    settings = {}
    variable = _ACCOUNT_VARIABLES.get(section)
    if variable and os.environ.get(variable):
        settings["account"] = parse_option("account", os.environ[variable], f"${variable}")
    # Old names first, so that the new ones win.
    for key, value in sorted(user_settings(section).items(), key=lambda item: item[0] not in _RENAMED):
        name = _RENAMED.get(key, key)
        origin = f"jobqueue.{section}.{key.replace('_', '-')}"
        if value == "":
            continue
        if name == "name" and value != "dask-worker":
            settings["job_name"] = parse_option("job_name", value, origin)
        elif name in OPTIONS and OPTIONS[name].metadata["stock"]:
            parsed = parse_option(name, value, origin)
            if parsed and parsed != OPTIONS[name].default:
                settings[name] = parsed
    return settings


def user_settings(section: str) -> dict[str, object]:
    """What the user set under ``jobqueue.SECTION``, by keyword name, as they typed it."""
    config = dask_config()
    current = config.get(f"jobqueue.{section}", None) or {}
    if not isinstance(current, Mapping):
        raise BadInput(f"jobqueue.{section} must be a mapping of options, not {current!r}.")
    defaults = config.get(f"jobqueue.{section}", {}, config.merge(*config.defaults))
    typed = as_typed.section_of(section)
    settings = {}
    for key, value in current.items():
        name = str(key).replace("-", "_")
        if name in typed or key not in defaults or value != defaults[key]:
            origin = f"jobqueue.{section}.{key}" if section == SECTION else None
            if (value := as_typed.restore(name, value, typed.get(name), origin)) is not None:
                settings[name] = value
    return settings


def distributed_settings() -> dict[str, object]:
    """Dask's settings that differ from its defaults, by dotted key, for the night's scheduler and workers."""
    config = dask_config()
    defaults = config.merge(*config.defaults)

    def changed(prefix: str, current: Mapping[str, Any], usual: Any) -> Iterator[tuple[str, Any]]:
        for key, value in current.items():
            default = usual.get(key) if isinstance(usual, Mapping) else None
            if isinstance(value, Mapping) and not any("." in str(inner) for inner in value):
                yield from changed(f"{prefix}{key}.", value, default)
            # Until distributed is imported its defaults are unknown, and null may be a change too.
            elif value != default or not isinstance(usual, Mapping) or key not in usual:
                try:
                    yield f"{prefix}{key}", json.loads(json.dumps(value, default=_plain))
                except (TypeError, ValueError):
                    continue  # A live object: the script sets it again at night, for itself.

    return dict(changed("distributed.", config.get("distributed", {}), defaults.get("distributed")))


def _plain(value: object) -> object:
    """What Dask accepts as a setting, in a form that JSON can hold."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, timedelta):
        return f"{value.total_seconds()}s"
    if isinstance(value, set | frozenset):
        return sorted(value)
    raise TypeError(value)
