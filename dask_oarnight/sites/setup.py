"""Builds the environment at a site: this package, which is on no index, and the user's requirements."""

import base64
import hashlib
import io
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

from dask_oarnight import __version__
from dask_oarnight.errors import BackendDown, BadInput, Refused
from dask_oarnight.runs.selection import select
from dask_oarnight.sites.ssh import SETUP_DIRECTORY, Frontend

_WHEEL = f"dask_oarnight-{__version__}-py3-none-any.whl"
_OURS = re.compile(r"\s*(-e\s+)?(dask[-_]oarnight\b|\S*[/=]dask[-_]oarnight\b)", re.IGNORECASE)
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


def own_wheel() -> bytes:
    """The running copy of this package, however it was installed."""
    package, info = Path(__file__).parents[1], f"dask_oarnight-{__version__}.dist-info"
    installed = distribution("dask-oarnight")
    contents = {
        str(path.relative_to(package.parent)): path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    contents |= {
        f"{info}/{name}": (installed.read_text(name) or "").encode()
        for name in ("METADATA", "entry_points.txt")
    }
    contents[f"{info}/WHEEL"] = (
        b"Wheel-Version: 1.0\nGenerator: oarnight\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    record = [
        f"{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip('=')},{len(content)}"
        for name, content in contents.items()
    ]
    contents[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(output := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in contents.items():
            wheel.writestr(name, content)
    return output.getvalue()


def _project_files(project: Path) -> dict[str, bytes]:
    build_file = next(
        (project / name for name in ("pyproject.toml", "setup.py") if (project / name).exists()), None
    )
    if not build_file:
        raise BadInput(f"{project} has no pyproject.toml or setup.py. Give a requirements file instead.")
    paths = [*map(Path, select(str(build_file), [str(project)], leave_out="/nonexistent").files)]
    paths += [path for pattern in _BUILD_FILES for path in project.glob(pattern) if path.is_file()]
    return {
        f"project/{path.relative_to(project)}": path.read_bytes()
        for path in paths
        if path.is_relative_to(project)
    }


def _requirements(path: Path, seen: frozenset[Path] = frozenset()) -> list[str]:
    """The file's lines, with the files that it includes, and without this package."""
    try:
        raw = path.read_bytes()
        lines = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise BadInput(f"Cannot read the requirements in {path}: {error}") from None
    kept = []
    for line in lines:
        if included := re.match(r"\s*(?:-r|--requirement)[ =]*([^\s#]+)", line):
            other = (path.parent / included[1]).resolve()
            kept += [] if other in seen else _requirements(other, seen | {other})
        elif not _OURS.match(line):
            kept.append(line)
    return kept


def set_up(frontend: Frontend, base_python: str, requirements: Path | None, project: Path | None) -> None:
    """pip's messages go to our stderr."""
    contents = {_WHEEL: own_wheel(), "project/.keep": b""}
    # The site gets the extras that are in use here.
    extras = [extra for extra, module in (("dashboard", "bokeh"), ("notify", "apprise")) if find_spec(module)]
    contents["setup.sh"] = _SCRIPT.encode()
    arguments = [f"[{','.join(extras)}]" if extras else ""]
    if project:
        contents |= _project_files(project.resolve())
        arguments.append(".")
    if requirements:
        contents["project/oarnight-requirements.txt"] = "\n".join(_requirements(requirements)).encode()
        arguments += ["-r", "oarnight-requirements.txt"]
    unpack = (
        f'mkdir -p {SETUP_DIRECTORY} && d=$(mktemp -d {SETUP_DIRECTORY}/setup.XXXXXX) && tar -xf - -C "$d" && '
        '{ sh "$d/setup.sh" "$@"; code=$?; rm -rf "$d"; exit $code; }'
    )
    command = ["sh", "-c", unpack, "sh", base_python.removeprefix("~/"), frontend.python, _WHEEL, *arguments]
    with tempfile.TemporaryFile() as archive:
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for name, content in contents.items():
                member = tarfile.TarInfo(name)
                member.size, member.mtime = len(content), 10**9
                tar.addfile(member, io.BytesIO(content))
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
