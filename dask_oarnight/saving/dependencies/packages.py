"""The installed packages, each known by the list of hashes that its installer wrote."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from dask_oarnight.freezing.program import installed_content, installed_records

# These cannot change what a task computes.
TOOLS = frozenset({"dask-oarnight", "pip", "setuptools", "uv", "wheel"})


@dataclass
class PackageTable:
    """Its fields are the keys of an attempt's ``packages.json``."""

    # The real paths of the folders that hold packages.
    folders: list[str] = field(default_factory=list)
    # For each entry of those folders, a digest of the packages that have files in it. It is empty for a tool.
    digests: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, package_path: Sequence[str]) -> "PackageTable":
        owners, folders = defaultdict(list), set()
        for name, record in sorted(installed_records(package_path).items()):
            content = "" if name in TOOLS else record.parent.name + installed_content(record)
            with suppress(OSError):  # Its modules count file by file.
                for entry in {
                    line.partition(b",")[0].partition(b"/")[0] for line in record.read_bytes().splitlines()
                }:
                    owners[os.fsdecode(entry)].append(content)
                folders.add(os.path.realpath(record.parent.parent))
        contents = {entry: "".join(own).encode() for entry, own in owners.items()}
        digests = {
            entry: hashlib.sha256(own).hexdigest()[:16] if own else "" for entry, own in contents.items()
        }
        return cls(sorted(folders), digests)
