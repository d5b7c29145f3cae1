"""Dask's configuration as the user typed it, before YAML guessed at its meaning."""

import os
import site
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask_oarnight.errors import BadInput

_SUFFIXES = (".yaml", ".yml", ".json")
_MOST_VALUES = 100_000


@dataclass(frozen=True)
class _Typed:
    """A value as YAML read it, beside the text that it was read from."""

    text: str
    value: Any


def restore(name: str, value: Any, typed: Any, origin: str | None) -> Any:
    """Undo YAML's guesses: it reads ``2:30`` as 150, and ``NO`` as false."""
    if isinstance(value, Mapping) and name != "scheduler_options":
        children = typed if isinstance(typed, dict) else {}
        names = {key: str(key).replace("-", "_") for key in value}
        return {key: restore(names[key], value[key], children.get(names[key]), origin) for key in value}
    if isinstance(typed, _Typed) and typed.value == value and not isinstance(value, list | dict):
        return typed.text if value is not None or (name, typed.text.lower()) == ("policy", "none") else None
    hours = name in ("walltime", "max_walltime", "horizon")
    if origin and hours and isinstance(value, int | float) and value >= 60:
        raise BadInput(
            f"{origin} arrived as the number {value}, which is also what YAML makes of an unquoted 2:30. "
            f"Quote it: '2:30', or '{value}h'."
        )
    return value


def refuse_alias_bombs() -> None:
    """Aliases of aliases let a few lines stand for billions of values, which Dask copies as it is imported."""
    import yaml

    def size(node: yaml.Node, known: dict[int, int]) -> int:
        if isinstance(node, yaml.ScalarNode):
            return 1
        if id(node) not in known:
            known[id(node)] = _MOST_VALUES  # What holds itself has no end.
            is_mapping = isinstance(node, yaml.MappingNode)
            children = [part for pair in node.value for part in pair] if is_mapping else node.value
            known[id(node)] = 1 + sum(size(child, known) for child in children)
        return known[id(node)]

    for path in _config_files(_search_path()):
        try:
            content = path.read_text()
            root = yaml.compose(content, yaml.SafeLoader) if "&" in content and "*" in content else None
        except (OSError, ValueError, yaml.YAMLError):
            continue  # Dask skips it, or says what is wrong with it.
        if root and size(root, {}) > _MOST_VALUES:
            raise BadInput(
                f"{path}: its aliases (*name) expand to more than {_MOST_VALUES:,} values. "
                "Write the settings out without nested aliases."
            )


def _search_path() -> list[str]:
    """Where Dask looks for its configuration. Asking it would import it, and so load those files."""
    if "dask.config" in sys.modules:
        return list(sys.modules["dask.config"].paths)
    prefixes = (os.path.join(prefix, "etc", "dask") for prefix in (sys.prefix, *site.PREFIXES))
    paths = [os.environ.get("DASK_ROOT_CONFIG", "/etc/dask"), *prefixes, os.path.expanduser("~/.config/dask")]
    return [*paths, os.environ["DASK_CONFIG"]] if "DASK_CONFIG" in os.environ else paths


def section_of(section: str) -> dict[str, object]:
    """The text of each value under ``jobqueue.SECTION``, in Dask's files and in the environment."""
    import yaml
    from dask import config

    def tree(node: yaml.Node, loader: yaml.SafeLoader) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {str(key.value).replace("-", "_"): tree(item, loader) for key, item in node.value}
        return _Typed(str(node.value), loader.construct_object(node, deep=True))

    refuse_alias_bombs()
    found: dict[str, Any] = {}
    for path in _config_files(config.paths):
        try:
            content = path.read_text()
            if any(section in line.partition("#")[0] for line in content.splitlines()):
                loader = yaml.SafeLoader(content)
                if isinstance(root := loader.get_single_node(), yaml.MappingNode):
                    config.update(found, tree(root, loader))
        except (OSError, ValueError, yaml.YAMLError):
            continue  # Dask skips what it cannot open, and has already refused what it cannot parse.
    for variable, typed_text in os.environ.items():
        if variable.startswith("DASK_JOBQUEUE__"):
            *parents, key = variable[5:].lower().replace("-", "_").split("__")
            value = config.get(".".join([*parents, key]), None, config.collect_env({variable: typed_text}))
            branch: dict[str, Any] = {key: _Typed(typed_text, value)}
            for parent in reversed(parents):
                branch = {parent: branch}
            config.update(found, branch)
    typed = config.get(f"jobqueue.{section}", {}, found)
    return typed if isinstance(typed, dict) else {}


def _config_files(paths: list[str]) -> Iterator[Path]:
    for path in map(Path, paths):
        if os.path.isdir(path) and os.access(path, os.R_OK):
            yield from sorted(file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES)
        else:
            yield path
