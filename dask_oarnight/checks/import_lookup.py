"""Tells which modules an interpreter cannot find, and imports none of them.

The night's interpreter is given this file's text, so it uses only the standard library.
"""

import json
import sys
from importlib.machinery import ModuleSpec, PathFinder

# A package that holds one of these may have modules that are no files of its own.
_DYNAMIC = (b"__path__", b"sys.modules", b"meta_path")


def _top_level(name: str) -> "ModuleSpec | None":
    for finder in sys.meta_path:
        spec = finder.find_spec(name, None)
        if spec:
            return spec
    return None


def _may_provide(package: ModuleSpec, name: str) -> bool:
    if not package.origin:
        return False
    with open(package.origin, "rb") as file:
        source = file.read()
    return not package.origin.endswith(".py") or any(word in source for word in (name.encode(), *_DYNAMIC))


def missing_part(name: str) -> "str | None":
    """The start of the dotted name, up to the first part that is surely not there."""
    found, *parts = name.split(".")
    if found in sys.modules and not parts:
        return None
    spec = _top_level(found)
    if not spec:
        return found
    for part in parts:
        if not spec.submodule_search_locations:
            return None
        # Under its dotted name, a folder with no __init__.py would look for its parent in sys.modules.
        inner = PathFinder.find_spec(part, list(spec.submodule_search_locations))
        found += f".{part}"
        if not inner:
            return None if _may_provide(spec, part) else found
        if not inner.origin:
            return None
        spec = inner
    return None


def main() -> None:
    question = json.load(sys.stdin)
    sys.path[:] = [*question["path"], *filter(None, sys.path)]
    missing = {}
    for name in question["names"]:
        try:
            missing[name] = missing_part(name)
        except Exception:  # A finder that fails says nothing of the module.
            continue
    print("\n" + json.dumps(missing))


if __name__ == "__main__":
    main()
