"""Compiled code and other programs get what was booked, and write to the live project."""

SCRIPT = """
    import glob, json, pathlib, shutil, subprocess, tempfile
    import pyarrow

    with pyarrow.OSFile("grid.bin") as grid, pyarrow.OSFile("config.yaml") as config:
        seen = [grid.read().decode(), config.read().decode()]
    subprocess.run("cp result.txt data/; sed -i s/old/mended/ data/a.txt", shell=True, check=True)
    pathlib.Path("data/m.txt").write_text("written")
    seen += [open("data/a.txt").read(), open("data/m.txt").read(), sorted(glob.glob("data/*"))]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other_disk:
        seen.append(open(shutil.move("data/m.txt", other_disk)).read())
    print(json.dumps(seen))
"""


HOLD_UNTIL_EDITED = ["--job-script-prologue", "until [ -e edited ]; do sleep 0.05; done"]


def test_a_script_reads_what_was_booked_and_changes_the_live_folder(local):
    local.leave_out_dask()
    for name in ("grid.bin", "config.yaml", "data/a.txt", "data/m.txt", "result.txt"):
        local.write(name, "old")
    run = local.submit(SCRIPT, "--freeze", "grid.bin", "--freeze", "data", *HOLD_UNTIL_EDITED)
    for name in ("grid.bin", "config.yaml", "data/a.txt", "data/added.txt", "edited"):
        local.write(name, "edit")

    assert local.finish(run)["warnings"] == []
    listed = ["data/a.txt", "data/m.txt", "data/result.txt"]
    assert local.printed(run) == ["old", "old", "mended", "written", listed, "written"]
    assert (local.lines("data/a.txt"), local.lines("data/result.txt")) == (["mended"], ["old"])
    assert not [path for path in local.folder(run).code(1).rglob("*.txt") if path.read_text() != "old"]


def test_a_sweep_runs_its_programs_as_booked_with_its_words_as_typed(local):
    def write_programs(version):
        local.write("train.py", f"import sys, model\nprint('{version}', model.NAME, *sys.argv[1:])")
        local.write("model.py", f"NAME = '{version}'")
        local.write("main.c", f'#include <stdio.h>\nint main(void) {{ puts("{version}"); }}')
        local.run("cc", "main.c", "-o", "simulate")

    write_programs("booked")
    local.write("train/rows.csv")
    local.write("commands.txt", "python train.py --split train >python.out\n./simulate >compiled.out")
    flags = [*local.flags, "--cores", 1, "--freeze", "train", *HOLD_UNTIL_EDITED]
    run = local.json("sweep", *flags, "--file", "commands.txt")["id"]
    write_programs("edited")
    local.write("edited")

    local.finish(run)
    assert (local.lines("python.out"), local.lines("compiled.out")) == (
        ["booked booked --split train"],
        ["booked"],
    )
