"""The slot search beside execo's, on the same planning. Needs execo, which nothing else here does."""

import random

from benchmarks.timing import interleaved, seconds, show

from dask_oarnight.planning.reservation import Span
from dask_oarnight.planning.slots import Availability, Demand, NodeSchedule, Search

HOUR, HOURS = 3600, 28 * 24
START = 1_800_000_000 // HOUR * HOUR
END = START + HOURS * HOUR
WALLTIME = 2 * HOUR


def bookings(hosts, total):
    """Hour-aligned bookings that do not overlap, over four weeks."""
    chance = random.Random(0)
    for host in range(hosts):
        number = total // hosts + (host < total % hosts)
        edges = sorted(chance.sample(range(1, HOURS), 2 * number))
        edges[0] = 0  # Every host is busy at first, so that there is something to search for.
        yield [(START + edges[i] * HOUR, START + edges[i + 1] * HOUR) for i in range(0, len(edges), 2)]


def ours(busy):
    availability = Availability([NodeSchedule(f"c-{n}", "c", [booked]) for n, booked in enumerate(busy)])
    wanted = len(busy) // 2
    span = Span(START, END - WALLTIME, WALLTIME, WALLTIME, END)
    return lambda: Search(availability, [Demand("c", wanted, wanted)]).best(span).start


def execo(busy):
    from execo_g5k import planning

    # These two would call Grid'5000's API.
    planning.get_g5k_clusters = lambda *args, **kwargs: ["c"]
    planning.get_cluster_site = lambda cluster: "site"

    def described(booked):
        edges = [*(edge for booking in booked for edge in booking), END][1:]
        return {"busy": booked, "free": list(zip(edges[::2], edges[1::2], strict=True))}

    hosts = {"site": {"c": {f"c-{n}": described(booked) for n, booked in enumerate(busy)}}}
    return lambda: planning.find_free_slot(planning.compute_slots(hosts, WALLTIME), {"c": len(busy) // 2})[0]


def main():
    small, large = list(bookings(800, 10_000)), list(bookings(8000, 100_000))
    searches = {"ours": ours(small), "execo": execo(small), "large": ours(large)}
    assert searches["ours"]() == searches["execo"]()
    times = interleaved({name: lambda search=search: seconds(search) for name, search in searches.items()})
    show("execo, 800 hosts, 10,000 bookings", times["execo"], "ours", times["ours"], "20 or more")
    show("Ours, 8,000 hosts, 100,000 bookings", times["large"], "a tenth of that", times["ours"], "near 10")


if __name__ == "__main__":
    main()
