"""Shell scripts and executables, with no Dask."""

import subprocess

import pytest
from support.site import until

HELD = ["--job-script-prologue", "until [ -e go ]; do sleep 0.05; done"]


def test_a_shell_script_runs_as_booked_under_its_own_name_on_the_healthy_nodes(local):
    source = """
        #!/bin/bash
        echo "$0 $1 $(cat settings.cfg)"
        . "$(dirname "$0")/part.sh"
        python helper.py
        ./tool
        yes | head -1
        cat "$OARNIGHT_HOSTFILE"
    """
    local.write("part.sh", "echo booked part")
    local.write("helper.py", "print('booked helper')")
    local.write("tool", "#!/bin/sh\necho booked tool", executable=True)
    local.write("settings.cfg", "booked")
    checks = ["--health-check", '[ "$OARNIGHT_NODE" != local-2 ]']
    run = local.submit(source, "--nodes", 3, "--cores", 1, *checks, *HELD, name="run.sh", args=["a b"])
    for name in ("run.sh", "part.sh", "helper.py", "tool", "settings.cfg"):
        local.write(name, "exit 9", executable=True)
    local.write("go")

    assert "The program has 2 of the job's 3 nodes." in local.finish(run)["warnings"]
    expected = "run.sh a b booked\nbooked part\nbooked helper\nbooked tool\ny\nlocal-1\nlocal-3\n"
    assert local.log(run) == expected


def test_an_executable_is_frozen_and_its_status_is_the_runs(local):
    def compile_with(status):
        source = (
            f"int puts(const char *); int main(int n, char **words) {{ puts(words[1]); return {status}; }}"
        )
        subprocess.run(
            ["cc", "-xc", "-", "-o", local.directory / "bench"], input=source, text=True, check=True
        )

    compile_with(3)
    run = local.json("submit", *local.flags, *HELD, "./bench", "--size=1")["id"]
    compile_with(0)
    local.write("go")
    assert (local.finish(run, "FAILED")["exit_code"], local.log(run)) == (3, "--size=1\n")


def test_nothing_of_dask_is_imported(local):
    script = """
        import json, os, psutil
        processes = [parent := psutil.Process().parent(), *parent.children(recursive=True)]
        print(json.dumps(sorted(process.cmdline()[3] for process in processes)))
    """
    run = local.submit(script, "--no-dask", "--nodes", 2, env={"PYTHONPROFILEIMPORTTIME": "1"})
    local.finish(run)
    assert local.printed(run) == ["agent", "agent", "script", "supervise"]
    logs = "".join(path.read_text() for path in local.folder(run).logs(1).iterdir())
    imported = {line.split()[-1].partition(".")[0] for line in logs.splitlines() if "import time:" in line}
    assert imported & {"dask_oarnight", "dask", "distributed"} == {"dask_oarnight"}


def test_a_command_on_the_path_can_be_booked(local):
    run = local.json("submit", *local.flags, "printf", "%s", "$HOME")["id"]
    assert (local.finish(run)["name"], local.log(run)) == ("printf", "$HOME")


def test_the_clean_stop_is_a_sigterm_and_the_next_attempt_finds_what_was_saved(local):
    local.write(
        "save.sh", "trap 'sleep 1; echo 7 >$1; exit 0' TERM; echo $2 >ready; while :; do sleep 0.1; done"
    )
    source = """
        state=$OARNIGHT_CHECKPOINT_DIRECTORY/state
        [ -e "$state" ] && exec cat "$state"
        sh save.sh "$state" $PPID
        echo "The shell has no trap, and never gets here."
    """
    run = local.submit(source, "--max-attempts", 2, name="run.sh")
    until(lambda: local.lines("ready"))
    subprocess.run(["kill", "-USR2", *local.lines("ready")], check=True)
    assert [attempt["status"] for attempt in local.finish(run)["attempts"]] == ["INTERRUPTED", "COMPLETED"]
    assert local.log(run, attempt=2) == "7\n"


def test_a_held_shell_script_runs_again_after_its_fix(local):
    run = local.submit("exit 2", "--hold-on-failure", "5m", name="run.sh")
    until(lambda: local.status(run)["held_until"])
    local.write("run.sh", "echo mended")
    local.oarnight("update", run)
    local.finish(run)
    assert local.log(run).endswith("mended\n")


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (b"#!/bin/sh\nif true; then\n", [], "is not valid shell"),
        (b"#!/bin/sh\r\necho\r\n", [], "dos2unix"),
        (b"\xef\xbb\xbf#!/bin/sh\necho\n", [], "dos2unix"),
        (b"#!/no/such/shell\n", [], "names /no/such/shell, which does not exist"),
        (b"\x7fELF", [], "chmod +x"),
        (b"true", ["--autosave"], "This run has no Dask, so autosave has no use"),
        (b"true", ["--dask", "--ranks-per-node", "2"], "so Dask cannot start"),
        (b"true", ["--one-per-node", "--cores", "2"], "whole node, so cores has no use"),
    ],
)
def test_what_cannot_run_is_refused_by_day(local, content, flags, words):
    (local.directory / "run.sh").write_bytes(content)
    assert words in local.oarnight("submit", *local.flags, *flags, "run.sh", code=2).stderr
    assert local.runs() == []


def test_dask_is_kept_off_the_frontend_of_a_deploy_job(simulated_oar):
    simulated_oar.script.write_text("from distributed import Client\nClient()")
    assert "Dask client must not compute" in simulated_oar.submit("--job-types", "deploy", code=2).stderr
