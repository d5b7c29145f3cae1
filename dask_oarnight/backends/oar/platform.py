"""Grid'5000's hardware, and the defaults that follow from it, for both back ends that reach the platform."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from dask_oarnight import text
from dask_oarnight.backends.oar.api import Api
from dask_oarnight.errors import BackendDown, Elsewhere, Refused
from dask_oarnight.request import Request

Description = dict[str, Any]
PRODUCTION_QUEUES = ("abaca", "production")
_FAST_NETWORKS = ("InfiniBand", "Omni-Path")


def named_clusters(request: Request) -> list[str]:
    return [request.cluster] if request.cluster else [name for name, _ in request.nodes.by_cluster]


class Hardware:
    def __init__(self, api: Api, site: str) -> None:
        self._api, self._site = api, site
        self._nodes: dict[str, list[Description]] = {}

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
        return [name for name in named_clusters(request) if name in self.clusters] or [
            name
            for name, cluster in self.clusters.items()
            if (request.queue or "default") in (*cluster["queues"], "besteffort")
            if "exotic" in request.job_types or not cluster.get("exotic")
        ]

    def site_of(self, cluster: str) -> str | None:
        for site in self._api.items("/sites"):
            if any(other["uid"] == cluster for other in self._api.items(f"/sites/{site['uid']}/clusters")):
                return str(site["uid"])
        return None

    def settle(self, request: Request) -> tuple[Request, list[str]]:
        named = [self._cluster(name) for name in named_clusters(request)]
        changes: dict[str, Any] = {}
        if not request.queue and request.booking != "besteffort":
            # Left unsaid, the queue depends on the user's group.
            usable = [
                q for q in ("default", *PRODUCTION_QUEUES, "testing") if all(q in c["queues"] for c in named)
            ]
            if not usable:
                raise Refused(
                    f"{text.some_of(named_clusters(request))} share no queue. Book them in separate runs."
                )
            changes["queue"] = usable[0]
        if any(cluster.get("exotic") for cluster in named) and "exotic" not in request.job_types:
            changes["job_types"] = (*request.job_types, "exotic")
        nodes = [node for name in self.candidates(replace(request, **changes)) for node in self.nodes(name)]
        self._check_architecture(request, nodes, is_certain=bool(named))
        if not request.interface and (interface := _shared_fast_interface(nodes)):
            changes["interface"] = interface
        told = [f"{key} {value[-1] if isinstance(value, tuple) else value}" for key, value in changes.items()]
        if request.policy in ("auto", "grid5000") and (level := self._access_level(request)):
            changes["policy"] = {"access-level": level}
            told.append(f"{level} access")
        return replace(request, **changes), [f"From Grid'5000's description: {', '.join(told)}."] * bool(told)

    def _cluster(self, name: str) -> Description:
        if name in self.clusters:
            return self.clusters[name]
        if site := self.site_of(name):
            raise Elsewhere(
                f"The cluster {name} is at {site}, not {self._site}. Book it with site={site!r}.", site
            )
        raise Refused(f"Grid'5000 has no cluster {name!r}.{text.suggestion(name, self.clusters)}")

    @staticmethod
    def _check_architecture(request: Request, nodes: list[Description], is_certain: bool) -> None:
        ours = os.uname().machine
        foreign = {node["architecture"]["platform_type"] for node in nodes} - {ours}
        if foreign and is_certain and not request.python:
            raise Refused(
                f"These nodes are {text.some_of(foreign)} and this interpreter is {ours}, so it cannot run there. "
                "Build an environment on such a node, and name its interpreter with python=."
            )

    def _access_level(self, request: Request) -> str | None:
        with suppress(BackendDown, Refused, KeyError):
            group = request.project or self._api.get(f"/users/users/{self._api.user}")["default_gga"]
            if group.replace("-", "").replace("_", "").isalnum():
                level = self._api.get(f"/users/groups/{group}")["access_level"]
                return level if level in ("gold", "silver", "bronze") else None
        return None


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
