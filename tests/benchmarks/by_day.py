"""``status`` over many runs, and booking a large project, beside ``python -c "import distributed"``."""

import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.timing import command_seconds, import_distributed, interleaved, show
from support.site import local_site

SCRIPT = "from distributed import Client\nclient = Client()\nclient.gather(client.map(abs, range(10)))"


def replicate(run, state, number):
    """Copies of a real finished run, with the files that status reads."""
    for index in range(number):
        copy = state / "runs" / f"{index:08x}"
        shutil.copytree(run.path / "events", copy / "events")
        (copy / "attempts/1").mkdir(parents=True)
        shutil.copy(run.attempt(1) / "progress.json", copy / "attempts/1")
        (copy / "run.json").write_text(json.dumps(run.record | {"id": copy.name, "created": index}))
    return state


def check_seconds(site, script):
    """What the check by day adds to a booking: in a new process, with the import of pyflakes."""
    measure = f"""
import time
from dask_oarnight.booking import code_check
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

        def status(number):
            state = replicate(site.folder(run), Path(directory, str(number)), number)
            return lambda: command_seconds(*site.command("oarnight", "status", "--state-directory", state))

        book = site.command("oarnight", "submit", "--backend", "local", "--reservation", "+9h", "script.py")
        contenders = {"import": import_distributed, "1k": status(1000), "10k": status(10_000)}
        contenders |= {script: check_seconds(site, script) for script in ("script.py", "everything.py")}
        try:
            times = interleaved(contenders | {"book": lambda: command_seconds(*book)}, rounds=7)
        finally:
            site.oarnight("cancel", "--all")
    show("status, 1,000 runs", times["1k"], "import distributed", times["import"], "1 at most")
    show("status, 10,000 runs", times["10k"], "1,000 runs", times["1k"], "10 at most")
    show("Booking 2,000 files", times["book"], "import distributed", times["import"], "3 at most")
    for title, script in (("none of them imported", "script.py"), ("all of them imported", "everything.py")):
        show(f"The check by day, {title}", times[script], "import distributed", times["import"], "below 1")


if __name__ == "__main__":
    main()
