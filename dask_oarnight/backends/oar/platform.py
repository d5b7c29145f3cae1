"""Grid'5000's hardware, and the defaults that follow from it, for both back ends that reach the platform."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from dask_oarnight import text
from dask_oarnight.backends.base import reading
from dask_oarnight.backends.oar.api import Api, HttpError
from dask_oarnight.errors import BackendDown, Elsewhere, Refused
from dask_oarnight.options.request import Request
from dask_oarnight.planning.policy import PRIORITY_QUEUES

Description = dict[str, Any]
_FAST_NETWORKS = ("InfiniBand", "Omni-Path")


def named_clusters(request: Request) -> list[str]:
    return [request.cluster] if request.cluster else [name for name, _ in request.nodes.by_cluster]


class Inventory:
    """A site's clusters and nodes, as the API describes them."""

    def __init__(self, api: Api, site: str) -> None:
        self._api, self._site = api, site
        self._nodes: dict[str, list[Description]] = {}
        # Whether the nodes of the last request have another architecture than this host.
        self.is_foreign = False

    @cached_property
    def clusters(self) -> dict[str, Description]:
        return {cluster["uid"]: cluster for cluster in self._api.items(f"/sites/{self._site}/clusters")}

    def nodes(self, cluster: str) -> list[Description]:
        """A cluster's own count of nodes can be stale."""
        if cluster not in self._nodes:
            self._nodes[cluster] = list(self._api.items(f"/sites/{self._site}/clusters/{cluster}/nodes"))
        return self._nodes[cluster]

    def candidates(self, request: Request) -> list[str]:
        """The clusters from which the job may get nodes."""
        queue = "abaca" if request.queue in PRIORITY_QUEUES else request.queue or "default"
        return [name for name in named_clusters(request) if name in self.clusters] or [
            name
            for name, cluster in self.clusters.items()
            if queue in (*cluster["queues"], "besteffort")
            if "exotic" in request.job_types or not cluster.get("exotic")
        ]

    def site_of(self, cluster: str) -> str | None:
        for site in self._api.items("/sites"):
            try:
                clusters = [other["uid"] for other in self._api.items(f"/sites/{site['uid']}/clusters")]
            except HttpError as error:
                if error.status != 404:  # A site that runs Slurm lists none.
                    raise
                continue
            if cluster in clusters:
                return str(site["uid"])
        return None

    def settle(self, request: Request) -> tuple[Request, list[str]]:
        with reading("Grid'5000's API", f"the description of {self._site}"):
            return self._settle(self._expand_cluster(request))

    def _expand_cluster(self, request: Request) -> Request:
        """``properties="gros"`` and ``"cluster=gros"`` name a cluster, whose defaults then apply."""
        match = re.fullmatch(r"\s*(?:cluster\s*=\s*)?('?)(\w+)\1\s*", request.properties or "")
        if match and match[2] in self.clusters and not named_clusters(request):
            return replace(request, cluster=match[2], properties=None)
        return request

    def _settle(self, request: Request) -> tuple[Request, list[str]]:
        named = [self._cluster(name) for name in named_clusters(request)]
        changes: dict[str, Any] = {}
        if not request.queue and request.booking != "besteffort":
            changes["queue"] = _shared_queue(named)
        if any(cluster.get("exotic") for cluster in named) and "exotic" not in request.job_types:
            changes["job_types"] = (*request.job_types, "exotic")
        candidates = self.candidates(replace(request, **changes))
        nodes = [node for name in candidates for node in self.nodes(name)]
        self._check_architecture(request, nodes, is_certain=bool(named))
        # Two clusters may both call theirs ib0, and not be connected by it.
        if not request.interface and len(candidates) == 1 and (interface := _shared_fast_interface(nodes)):
            changes["interface"] = interface
        told = [f"{key} {value[-1] if isinstance(value, tuple) else value}" for key, value in changes.items()]
        longest = _longest_walltime(request, nodes)
        if request.policy in ("auto", "grid5000"):
            if level := self._access_level(request):
                changes["policy"] = {"access-level": level}
                told.append(f"{level} access")
            if longest:
                changes["policy"] = {"access-level": level or "gold", "max-walltime": f"{longest}s"}
                told.append(f"jobs of {text.duration(longest)} at most")
        notes = [f"From Grid'5000's description: {', '.join(told)}."] if told else []
        if changes.get("queue") == "testing":
            notes.append("That cluster is only in the testing queue: its nodes are not yet known to work.")
        if len(named) > 1 and not request.interface and _shared_fast_interface(nodes):
            notes.append("Clusters may not share their fast network, so Dask uses Ethernet. See interface.")
        return replace(request, **changes), notes

    def _cluster(self, name: str) -> Description:
        if name in self.clusters:
            return self.clusters[name]
        if site := self.site_of(name):
            raise Elsewhere(
                f"The cluster {name} is at {site}, not {self._site}. Book it with site={site!r}.", site
            )
        raise Refused(f"Grid'5000 has no cluster {name!r}.{text.suggestion(name, self.clusters)}")

    def _check_architecture(self, request: Request, nodes: list[Description], is_certain: bool) -> None:
        ours = os.uname().machine
        foreign = {node["architecture"]["platform_type"] for node in nodes} - {ours}
        self.is_foreign = bool(foreign) and is_certain
        if self.is_foreign and not request.python:
            raise Refused(
                f"These nodes are {text.some_of(foreign)} and this interpreter is {ours}, so it cannot run there. "
                "Build an environment on such a node, and name its interpreter with python=."
            )

    def _access_level(self, request: Request) -> str | None:
        with suppress(BackendDown, Refused, KeyError):  # Then the site decides.
            group = request.project or self._api.get(f"/users/users/{self._api.user}")["default_gga"]
            if group.replace("-", "").replace("_", "").isalnum():
                level = self._api.get(f"/users/groups/{group}")["access_level"]
                return level if level in ("gold", "silver", "bronze") else None
        return None


def _shared_queue(clusters: list[Description]) -> str:
    """Left unsaid, the queue depends on the user's group."""
    for queue in ("default", "abaca", "production", "testing"):
        if all(queue in cluster["queues"] for cluster in clusters):
            return queue
    names = text.some_of(cluster["uid"] for cluster in clusters)
    raise Refused(f"{names} share no queue. Book them in separate runs.")


def _longest_walltime(request: Request, nodes: list[Description]) -> int | None:
    """The longest job for which enough of the nodes may be booked, if they have a limit."""
    limits = [node.get("supported_job_types", {}).get("max_walltime") or 0 for node in nodes]
    best_first = sorted(limits, key=lambda limit: -(limit or float("inf")))
    if not limits or request.booking == "besteffort":
        return None
    longest: int = best_first[: request.nodes.least][-1]
    if 0 < longest < (request.walltime or 0):
        raise Refused(
            f"These nodes take jobs of {text.duration(longest)} at most. Shorten walltime, and raise max_attempts."
        )
    return longest or None


def _shared_fast_interface(nodes: list[Description]) -> str | None:
    names = [
        {
            adapter.get("name") or adapter["device"]
            for adapter in node["network_adapters"]
            if adapter.get("interface") in _FAST_NETWORKS and adapter.get("mounted") and adapter.get("ip")
        }
        for node in nodes
    ]
    return min(set.intersection(*names), default=None) if names else None
