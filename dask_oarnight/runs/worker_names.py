"""A worker is named after its node. So is its log. A rank has a number."""

# Such as "3/8". The user's own launchers set RANK too.
RANK = "OARNIGHT_RANK"


def worker_name(node: str, index: int) -> str:
    return f"{node}-{index}"


def node_of(worker: object) -> str:
    return str(worker).rpartition("-")[0]
