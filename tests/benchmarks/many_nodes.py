"""One job on 32 nodes of real OAR, beside one on 4. Needs root."""

import sys

from benchmarks.launch import MEASURE
from support.oar import OarTestbed

SCRIPT = """
    import json, time
    from distributed import Client
    from measure import *
    import gate

    def where(_):
        time.sleep(0.05)
        return gate.node()

    client = Client()
    client.wait_for_workers(int(sys.argv[1]))
    start = time.time() - job_start()
    nodes = set(client.gather(client.map(where, range(20 * int(sys.argv[1])))))
    print(json.dumps({"start": start, "nodes": len(nodes), **footprint(os.getppid())}))
"""


def main(size=32):
    with OarTestbed([f"gamma-{number + 1}" for number in range(size)]) as testbed:
        site = testbed.site()
        site.write("measure.py", MEASURE)
        for nodes in (4, size):
            run = site.submit(SCRIPT, "--nodes", nodes, args=[2 * nodes])
            status, seen = site.finish(run), site.printed(run)
            assert (status["warnings"], seen["nodes"]) == ([], nodes), (status, seen)
            testbed.assert_idle()
            print(
                f"{nodes} nodes, {2 * nodes} workers: at work after {seen['start']:.1f} s; "
                f"supervisor {seen['memory']:.0f} MB, {seen['descriptors']} descriptors"
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
