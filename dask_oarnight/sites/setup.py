"""Builds the environment at a site: this package, which is on no index, and the user's requirements."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from dask_oarnight import __version__
from dask_oarnight.errors import BackendDown, BadInput, Refused
from dask_oarnight.freezing.selection import select
from dask_oarnight.sites.ssh import SETUP_DIRECTORY, Frontend

_WHEEL = f"dask_oarnight-{__version__}-py3-none-any.whl"
_OUR_PATH_OR_URL = re.compile(r"\s*(-e\s+)?(\S*[/=])?dask[-_]oarnight(?![\w-])", re.IGNORECASE)
_REQUIREMENTS = "oarnight-requirements.txt"
_BUILD_FILES = ("README*", "LICEN[CS]E*", "MANIFEST.in", "VERSION*", "*requirements*.txt", "constraints*.txt")

# An existing environment is updated in place: booked runs will start with it.
_SCRIPT = """\
set -e
here=$(cd "$(dirname "$0")" && pwd) base=$1 python=$2 wheel=$3 extras=$4; shift 4
case $python in /*) ;; *) python=$PWD/$python ;; esac
if [ ! -x "$python" ]; then
    "$base" -c 'import sys; sys.exit(sys.version_info < (3, 10) and "This Python is older than 3.10.")'
    "$base" -m venv "${python%/bin/*}" || { rm -f "$python"; exit 1; }
fi
cd "$here/project"
"$python" -m pip install --quiet --force-reinstall --no-deps "$here/$wheel"
"$python" -m pip install --quiet "$here/$wheel$extras" "$@"
cd /
"$python" -c 'import dask_oarnight, distributed'
"""


def _build_own_wheel(target: Path) -> None:
    """Of the running copy of this package, however it was installed."""
    installed = distribution("dask-oarnight")
    with tempfile.TemporaryDirectory() as tree:
        package = Path(__file__).parents[1]
        shutil.copytree(package, Path(tree, package.name), ignore=shutil.ignore_patterns("__pycache__"))
        info = Path(tree, f"dask_oarnight-{__version__}.dist-info")
        info.mkdir()
        for name in ("METADATA", "entry_points.txt", "WHEEL"):
            (info / name).write_text(installed.read_text(name) or "", "utf-8")
        pack = [sys.executable, "-m", "wheel", "pack", "--dest-dir", str(target), tree]
        if subprocess.run(pack, stdout=subprocess.DEVNULL).returncode:
            raise Refused("This package could not be packed; see the message above. Install it again.")


def _copy_project(project: Path, target: Path) -> None:
    build_file = next(
        (project / name for name in ("pyproject.toml", "setup.py") if (project / name).exists()), None
    )
    if not build_file:
        raise BadInput(f"{project} has no pyproject.toml or setup.py. Give a requirements file instead.")
    paths = [*map(Path, select(str(build_file), [str(project)], leave_out="/nonexistent").files)]
    paths += [path for pattern in _BUILD_FILES for path in project.glob(pattern) if path.is_file()]
    for path in paths:
        if path.is_relative_to(project):
            copy = target / path.relative_to(project)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def _is_this_package(line: str) -> bool:
    try:
        return canonicalize_name(Requirement(line.partition(" #")[0].strip()).name) == "dask-oarnight"
    except InvalidRequirement:
        return bool(_OUR_PATH_OR_URL.match(line))


def _requirements(path: Path, seen: frozenset[Path] = frozenset()) -> list[str]:
    """The file's lines, with the files that it includes, and without this package."""
    try:
        raw = path.read_bytes()
        lines = raw.decode(json.detect_encoding(raw)).splitlines()
    except (OSError, UnicodeError) as error:
        raise BadInput(f"Cannot read the requirements in {path}: {error}") from None
    kept = []
    for line in lines:
        if included := re.match(r"\s*(?:-r|--requirement)[ =]*([^\s#]+)", line):
            other = (path.parent / included[1]).resolve()
            kept += [] if other in seen else _requirements(other, seen | {other})
        elif not _is_this_package(line):
            kept.append(line)
    return kept


def _pack(archive: IO[bytes], requirements: Path | None, project: Path | None) -> None:
    with tempfile.TemporaryDirectory() as top, tarfile.open(fileobj=archive, mode="w") as tar:
        copy = Path(top, "project")
        copy.mkdir()
        if project:
            _copy_project(project.resolve(), copy)
        if requirements:
            (copy / _REQUIREMENTS).write_text("\n".join(_requirements(requirements)), "utf-8")
        Path(top, "setup.sh").write_text(_SCRIPT)
        _build_own_wheel(Path(top))
        tar.add(top, ".")


def set_up(frontend: Frontend, base_python: str, requirements: Path | None, project: Path | None) -> None:
    """pip's messages go to our stderr."""
    # The site gets the extras that are in use here.
    extras = [extra for extra, module in (("dashboard", "bokeh"), ("notify", "apprise")) if find_spec(module)]
    arguments = [f"[{','.join(extras)}]" if extras else ""]
    if project:
        arguments.append(".")
    if requirements:
        arguments += ["-r", _REQUIREMENTS]
    unpack = (
        f'mkdir -p {SETUP_DIRECTORY} && d=$(mktemp -d {SETUP_DIRECTORY}/setup.XXXXXX) && tar -xmf - -C "$d" && '
        '{ sh "$d/setup.sh" "$@"; code=$?; rm -rf "$d"; exit $code; }'
    )
    command = ["sh", "-c", unpack, "sh", base_python.removeprefix("~/"), frontend.python, _WHEEL, *arguments]
    with tempfile.TemporaryFile() as archive:
        _pack(archive, requirements, project)
        archive.seek(0)
        code = subprocess.run(frontend.ssh(command), stdin=archive, stdout=sys.stderr).returncode
    if code == 255:
        raise BackendDown(
            f"Cannot reach {frontend.site} with 'ssh {frontend.host}'. See ssh's message above."
        )
    if code:
        raise Refused(
            f"The set-up of {frontend.site} failed; see the messages above. If its python3 is too old, set "
            f"jobqueue.oarnight.sites.{frontend.site}.base-python."
        )
