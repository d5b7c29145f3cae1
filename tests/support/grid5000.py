"""A loopback server that answers as Grid'5000's API does.

Run as a script on the testbed's frontend, it passes jobs on to the real OAR there.
"""

import json
import os
import re
import subprocess
import tempfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


def node(name, cores=4, platform=None, fast=None, gpus=0):
    adapters = [
        {"device": "eth0", "name": "eno1", "interface": "Ethernet", "mounted": True, "ip": "192.0.2.1"}
    ]
    adapters += [
        {"device": fast, "name": fast, "interface": "InfiniBand", "mounted": True, "ip": "192.0.2.2"}
    ] * bool(fast)
    described = {
        "uid": name,
        "architecture": {"nb_cores": cores, "platform_type": platform or os.uname().machine},
    }
    return (
        described
        | {"network_adapters": adapters}
        | ({"gpu_devices": dict.fromkeys(range(gpus), 1)} if gpus else {})
    )


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        url = urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        path, query = url.path.removeprefix("/stable"), dict(parse_qsl(url.query))
        self.server.seen.append((self.command, path, body))
        is_admitted = self.server.admits(self.headers)
        if reply := self.server.answer(self.command, path, query, body) if is_admitted else (401, "Who?"):
            status, content = reply
            if isinstance(content, list):
                offset, limit = (
                    int(query.get("offset", 0)),
                    min(int(query.get("limit", 50)), self.server.page),
                )
                content = {"total": len(content), "offset": offset, "items": content[offset : offset + limit]}
            self.send_response(status)
            self.send_header("Content-Type", "text/plain" if isinstance(content, str) else "application/json")
            self.end_headers()
            self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    do_GET = do_POST = do_DELETE = respond

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """``sites`` maps each site to its clusters, and each of those to its description and its nodes."""

    page = 50

    def __init__(self, sites):
        super().__init__(("127.0.0.1", 0), Handler)
        self.sites, self.seen, self.replies = sites, [], {}
        self.uri = f"http://127.0.0.1:{self.server_port}/stable"

    def admits(self, headers):
        return True

    def answer(self, verb, path, query, body):
        if reply := self.replies.get((verb, path)):
            return reply(query, body) if callable(reply) else reply
        _, _, site, _, cluster, *_ = [*path.split("/"), "", "", ""]
        if path == "/sites":
            return 200, [{"uid": name} for name in self.sites]
        if site in self.sites and path.endswith("/clusters"):
            return 200, [
                {"uid": name, "queues": ["default"], **own} for name, (own, _) in self.sites[site].items()
            ]
        if site in self.sites and path.endswith("/nodes"):
            return 200, self.sites[site][cluster][1]
        return 404, f"Cannot find resource {path}"


def _oar(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def _job(uid, record):
    fields = {
        "user": "owner",
        "submitted_at": "submissionTime",
        "scheduled_at": "scheduledStart",
        "started_at": "startTime",
    }
    fields |= {
        name: name for name in ("name", "queue", "types", "walltime", "message", "events", "exit_code")
    }
    job = {
        "uid": int(uid),
        "state": record["state"].lower(),
        **{ours: record[oars] for ours, oars in fields.items()},
    }
    return {name: value for name, value in job.items() if value is not None}


def _jobs(*selection):
    return json.loads(_oar("oarstat", "-fJ", *selection).stdout or "{}")


class BeforeOar(Server):
    def answer(self, verb, path, query, body):
        if verb == "POST":
            return self.submit(body)
        if verb == "DELETE":
            _oar("oardel", path.rpartition("/")[2])
            return 202, ""
        if path == "/sites/nancy/jobs":
            jobs = [_job(*item) for item in _jobs("--sql", "true").items()]
            wanted = {key: query[key].split(",") for key in ("user", "name", "state") if key in query}
            chosen = [job for job in jobs if all(job.get(key) in values for key, values in wanted.items())]
            return 200, sorted(chosen, key=lambda job: -job["uid"])
        if path == "/sites/nancy/status":
            states = json.loads(_oar("oarnodes", "-J").stdout).values()
            nodes = {r["host"]: {"hard": r["state"].lower(), "reservations": []} for r in states if r["host"]}
            for uid, record in _jobs().items():
                reserved = (
                    resource["network_address"] for resource in record.get("reserved_resources", {}).values()
                )
                for host in {*record["assigned_network_address"], *reserved}:
                    nodes[host]["reservations"].append(_job(uid, record))
            return 200, {"nodes": nodes}
        return super().answer(verb, path, query, body)

    def submit(self, body):
        directory = body.get("directory", os.path.expanduser("~"))
        descriptor, script = tempfile.mkstemp(prefix="oarapi.subscript.", dir=directory)
        with open(descriptor, "wb") as file:
            file.write(body["command"].encode("latin-1"))
        os.chmod(script, 0o755)
        names = {"resources": "resource", "properties": "property"}
        forwarded = (
            "resources",
            "properties",
            "reservation",
            "queue",
            "name",
            "project",
            "stdout",
            "stderr",
            "checkpoint",
        )
        options = [f"--{names.get(key, key)}={body[key]}" for key in (*forwarded, "notify") if key in body]
        options += [f"--type={name}" for name in body.get("types", ())]
        result = _oar(
            "oarsub",
            *options,
            f"./{os.path.basename(script)}",
            cwd=directory,
            env=os.environ | {"PWD": directory},
        )
        if result.returncode:
            message = f"Oarsub command exited with status {result.returncode}: {result.stdout}{result.stderr}"
            return (
                400,
                f"Request to oarapi failed with status 400: {json.dumps({'code': 400, 'message': message})}",
            )
        uid = re.search(r"OAR_JOB_ID=(\d+)", result.stdout)[1]
        return 201, _job(uid, _jobs("-j", uid)[uid])


if __name__ == "__main__":
    import sys
    import threading

    clusters = {"alpha": 3, "beta": 2}
    server = BeforeOar(
        {"nancy": {c: ({}, [node(f"{c}-{n + 1}") for n in range(size)]) for c, size in clusters.items()}}
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.uri, flush=True)
    sys.stdin.read()
