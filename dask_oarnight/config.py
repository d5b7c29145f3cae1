"""Layers keywords over Dask's configuration to make a ``Request``."""

import json
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from dask_oarnight import as_typed
from dask_oarnight.errors import BadInput
from dask_oarnight.request import OPTIONS, Nodes, Request, parse_option

SECTION = "oarnight"
# In a site's section, these say how to reach it, and mean nothing on this machine.
_SITE_KEYS = ("ssh", "base_python")
_THERE_ONLY = ("python", "state_directory")
_BESTEFFORT_DIRECTIVE = re.compile(r"""(^|\s)(-[tq]\s*|--(type|queue)[\s=]+)["']?besteffort["']?(\s|$)""")
_RENAMED = {
    "extra": "worker_extra_args",
    "job_extra": "job_extra_directives",
    "env_extra": "job_script_prologue",
    "header_skip": "job_directives_skip",
}


@dataclass(frozen=True)
class Resolved:
    request: Request
    # The options that the user set, anywhere; and those of them that came from ``jobqueue.oar``.
    given: frozenset[str]
    inherited: tuple[str, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    stock_section: str = "oar"

    def at_site(self, site: str) -> "Resolved":
        """The same request, with that site's section between the keywords and the rest."""
        usual, there = (resolve(self.keywords, self.stock_section, name) for name in (None, site))
        changes = {
            name: value
            for name in OPTIONS
            if (value := getattr(there.request, name)) != getattr(usual.request, name)
        }
        return replace(there, request=replace(replace(self.request, **changes), site=(site,)))


@cache
def dask_config() -> Any:
    """Dask's config module, with our defaults registered."""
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


def parse_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, value in keywords.items():
        if name in _RENAMED and value is not None:
            warnings.warn(f"{name} has been renamed to {_RENAMED[name]}.", FutureWarning, stacklevel=4)
        if value is not None or name not in (*OPTIONS, *_RENAMED):
            values[_RENAMED.get(name, name)] = parse_option(_RENAMED.get(name, name), value)
    return values


def parse_setting(name: str, value: Any, section: str = SECTION) -> Any:
    if (name, section) == ("sites", SECTION):
        return {site: _site_options(site) for site in site_sections()}
    return parse_option(name, value, f"jobqueue.{section}.{name.replace('_', '-')}")


def site_sections() -> dict[str, dict[str, Any]]:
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


def resolve(keywords: Mapping[str, Any], stock_section: str = "oar", site: str | None = None) -> Resolved:
    """Keywords win over the site's section, then ``jobqueue.oarnight``, then dask-jobqueue's own section."""
    explicit = parse_keywords(keywords)
    own = {
        name: parse_setting(name, value)
        for name, value in user_settings(SECTION).items()
        if name not in explicit
    }
    own.pop("sites", None)
    own |= _site_options(site)
    inherited = {name: value for name, value in _stock_settings(stock_section) if name not in own | explicit}
    values = inherited | own | explicit
    request = Request(**values)
    if "nodes" not in values and request.n_workers:
        size = math.ceil(request.n_workers / (request.processes or request.gpus or _stock_processes(request)))
        request = replace(request, nodes=Nodes(size, size))
    besteffort = "besteffort" in (request.booking, request.queue, *request.job_types) or any(
        _BESTEFFORT_DIRECTIVE.search(directive) for directive in request.job_extra_directives
    )
    if besteffort and request.booking in ("auto", "besteffort"):
        request = replace(request, booking="besteffort", reservation=values.get("reservation", "now"))
    request = replace(request, state_directory=str(state_directory(explicit.get("state_directory"))))
    return Resolved(request, frozenset(values), tuple(inherited), keywords, stock_section)


def _stock_processes(request: Request) -> int:
    from distributed.deploy.utils import nprocesses_nthreads

    return int(nprocesses_nthreads(request.cores)[0]) if request.cores else 1


def _stock_settings(section: str) -> Iterator[tuple[str, Any]]:
    for key, value in user_settings(section).items():
        name = _RENAMED.get(key, key)
        origin = f"jobqueue.{section}.{key.replace('_', '-')}"
        if name == "name" and value != "dask-worker":
            yield "job_name", parse_option("job_name", value, origin)
        elif name in OPTIONS and OPTIONS[name].metadata["stock"]:
            parsed = parse_option(name, value, origin)
            if parsed and parsed != OPTIONS[name].default:
                yield name, parsed


def user_settings(section: str) -> dict[str, Any]:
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


def distributed_settings() -> dict[str, Any]:
    """Dask's settings that differ from its defaults, by dotted key, for the night's scheduler and workers."""
    config = dask_config()
    defaults = config.merge(*config.defaults)

    def changed(prefix: str, current: Mapping[str, Any], usual: Any) -> Iterator[tuple[str, Any]]:
        for key, value in current.items():
            default = usual.get(key) if isinstance(usual, Mapping) else None
            if isinstance(value, Mapping) and not any("." in str(inner) for inner in value):
                yield from changed(f"{prefix}{key}.", value, default)
            elif value != default:
                try:
                    yield f"{prefix}{key}", json.loads(json.dumps(value))
                except (TypeError, ValueError):
                    continue  # A live object: the script sets it again at night, for itself.

    return dict(changed("distributed.", config.get("distributed", {}), defaults.get("distributed")))
