"""Measures a server's latency from another node, with execo.

oarnight submit --nodes 2 --no-dask client_server.py
"""

import execo

from dask_oarnight import current_run

OARSH = {"ssh": "oarsh", "user": None, "ssh_options": ("-tt", "-o", "BatchMode=yes")}
CLIENT = """
import sys, time, urllib.request
began = time.perf_counter()
for _ in range(100):
    urllib.request.urlopen(sys.argv[1]).read()
print((time.perf_counter() - began) / 100)
"""

run = current_run()
server_node, client_node = run.nodes[:2]
# An empty folder: the server asks nobody for a password.
serve = f"python3 -u -m http.server 8765 --directory {run.scratch_directory}"

with execo.SshProcess(serve, server_node, connection_params=OARSH).start() as server:
    server.expect("Serving HTTP", timeout=120)
    measure = f"python3 -c '{CLIENT}' http://{server_node}:8765/"
    client = execo.SshProcess(measure, client_node, connection_params=OARSH).run()

if not client.ok:
    raise SystemExit(f"The client failed: {client.stdout}")
run.record(latency=float(client.stdout.split()[0]))
