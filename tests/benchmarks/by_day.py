"""``status`` and ``results`` over many runs, and booking a large project, beside ``python -c "import distributed"``."""

import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.timing import command_seconds, import_distributed, interleaved, show
from support.site import local_site

SCRIPT = """
from distributed import Client
from dask_oarnight import current_run
client = Client()
current_run().record(total=sum(client.gather(client.map(abs, range(10)))), loss=0.25)
"""
SIZES = {"1k": 1000, "10k": 10_000}


def replicate(run, state, number):
    """Copies of a real finished run, with the files that status and results read."""
    for index in range(number):
        copy = state / "runs" / f"{index:08x}"
        shutil.copytree(run.path / "events", copy / "events")
        for part in (run.recorded, run.hardware(1)):
            shutil.copytree(part, copy / part.relative_to(run.path))
        (copy / "attempts/1/logs").mkdir()
        for part in (run.progress_file(1), run.log(1, "script")):
            shutil.copy(part, copy / part.relative_to(run.path))
        own = {
            "id": copy.name,
            "created": index,
            "arguments": ["--lr", str(index / 1000), "--seed", "1", "model=a"],
        }
        (copy / "run.json").write_text(json.dumps(run.record.to_json() | own))
    return state


def check_seconds(site, script):
    """What the check by day adds to a booking: in a new process, with the import of pyflakes."""
    measure = f"""
import time
from dask_oarnight.checks import code_check
from dask_oarnight.options.request import Request
from dask_oarnight.freezing.program import Program
began = time.perf_counter()
code_check.check(Program.of_script({script!r}), Request())
print(time.perf_counter() - began)
"""
    return lambda: float(site.run("python", "-c", measure).stdout)


def main():
    with tempfile.TemporaryDirectory() as directory:
        site = local_site(Path(directory))
        run = site.submit(SCRIPT, "--cores", 1)
        site.finish(run)
        for number in range(2000):
            site.write(f"package/part{number // 50}/module{number}.py", "VALUE = 1\n" * 200)
        site.write("pyproject.toml")
        every_import = (f"import package.part{number // 50}.module{number}\n" for number in range(2000))
        site.write("everything.py", "".join(every_import) + SCRIPT)

        states = {
            size: replicate(site.folder(run), Path(directory, size), number) for size, number in SIZES.items()
        }

        def listing(command, size):
            return lambda: command_seconds(
                *site.command("oarnight", command, "--state-directory", states[size])
            )

        book = site.command("oarnight", "submit", "--backend", "local", "--reservation", "+9h", "script.py")
        contenders = {"import": import_distributed}
        contenders |= {(name, size): listing(name, size) for name in ("status", "results") for size in SIZES}
        contenders |= {script: check_seconds(site, script) for script in ("script.py", "everything.py")}
        try:
            times = interleaved(contenders | {"book": lambda: command_seconds(*book)}, rounds=7)
        finally:
            site.oarnight("cancel", "--all")
    for name, growth in (("status", 10), ("results", 12)):
        show(f"{name}, 1,000 runs", times[name, "1k"], "import distributed", times["import"], "1 at most")
        show(f"{name}, 10,000 runs", times[name, "10k"], "1,000 runs", times[name, "1k"], f"{growth} at most")
    show("Booking 2,000 files", times["book"], "import distributed", times["import"], "3 at most")
    for title, script in (("none of them imported", "script.py"), ("all of them imported", "everything.py")):
        show(f"The check by day, {title}", times[script], "import distributed", times["import"])


if __name__ == "__main__":
    main()
