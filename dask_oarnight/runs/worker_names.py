"""A worker is named after its node. So is its log."""


def worker_name(node: str, index: int) -> str:
    return f"{node}-{index}"


def node_of(worker: object) -> str:
    return str(worker).rpartition("-")[0]
