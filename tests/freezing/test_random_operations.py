"""Seeded sequences of file operations give the same answers, and leave the same files, by day and at night."""

import shutil

import pytest

CASES = 60
FILES = ["a.yaml", "b.json", "m.py", "x.txt", "conf/c.yaml", "conf/deep/d.toml", "out/e.txt", "out/f.yaml"]
SCRIPT = """
    import glob, os, random, shutil, sys
    from pathlib import Path

    FILES = {files} + ["new.yaml", "conf/new.py", "link"]
    FOLDERS = ["conf", "conf/deep", "out", "other"]

    def spelt(name):
        ways = [os.path.join(case, name), Path(__file__).parent / case / name, f"./{{case}}/../{{case}}//{{name}}"]
        return draw.choice([*ways, f"alias/{{case}}/{{name}}"])

    def write(mode):
        with open(file(), mode) as opened:
            return opened.write(str(draw.random()))

    def replace():
        Path(case, "draft").write_text(str(draw.random()))
        os.replace(Path(case, "draft"), file())

    def everything():
        return sorted((str(p), p.is_file() and p.read_text()) for p in Path(case).rglob("*"))

    file, folder = lambda: spelt(draw.choice(FILES)), lambda: spelt(draw.choice(FOLDERS))
    OPERATIONS = [
        lambda: open(file()).read(),
        lambda: os.path.getsize(file()),
        lambda: (os.path.exists(file()), os.path.isdir(folder()), os.access(file(), os.R_OK)),
        lambda: sorted(os.listdir(folder())),
        lambda: sorted(glob.glob(f"{{folder()}}/**", recursive=True)),
        lambda: write("w"),
        lambda: write("a"),
        lambda: write("r+"),
        replace,
        lambda: Path(file()).touch(),
        lambda: os.remove(file()),
        lambda: os.truncate(file(), 2),
        lambda: os.rename(file(), file()),
        lambda: shutil.copy(file(), file()),
        lambda: shutil.move(file(), folder()),
        lambda: shutil.rmtree(folder()),
        lambda: os.makedirs(folder(), exist_ok=True),
        lambda: os.rename(folder(), spelt("other")),
        lambda: os.rename(spelt("other"), folder()),
        lambda: os.symlink("a.yaml", spelt("link")),
    ]
    with open("../printed", "w") as printed:
        for seed in range({cases}):
            draw, case = random.Random(seed), f"case{{seed}}"
            for step in range(30):
                number = draw.randrange(len(OPERATIONS))
                try:
                    answer = OPERATIONS[number]()
                except OSError as error:
                    answer = type(error).__name__
                print(seed, step, number, str(answer).replace(os.getcwd(), ""), file=printed)
            print(everything(), file=printed)
"""


def lay_out(site):
    shutil.rmtree(site.directory)
    site.write("pyproject.toml")
    (site.directory / "alias").symlink_to(".")
    for seed in range(CASES):
        for name in FILES:
            site.write(f"case{seed}/{name}", name)
    site.write("script.py", SCRIPT.format(files=FILES, cases=CASES))


def contents(site):
    return {
        path: path.read_text()
        for path in site.directory.glob("case*/**/*")
        if path.is_file() and not path.is_symlink()
    }


@pytest.mark.parametrize("removed", [[], ["a.yaml", "m.py", "conf/deep/d.toml"]])
def test_random_operations(local, removed):
    """``removed`` is what a person takes away after the booking."""
    local.leave_out_dask()
    lay_out(local)
    local.run("python", "script.py")
    printed, files = local.lines("../printed"), contents(local)

    lay_out(local)
    gate = "until [ -e ../go ]; do sleep 0.05; done"
    run = local.json("submit", *local.flags, "--job-script-prologue", gate, "script.py")["id"]
    gone = {local.directory / f"case{seed}/{name}" for seed in range(CASES) for name in removed}
    for path in gone:
        path.unlink()
    local.write("../go")
    local.finish(run)
    assert local.lines("../printed") == printed
    at_night = contents(local)
    assert at_night == {path: text for path, text in files.items() if path in at_night or path not in gone}
