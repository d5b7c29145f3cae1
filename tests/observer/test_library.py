"""The observer library never crashes, blocks or changes a program; and a run does without it if it must."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import preloading

from dask_oarnight.observer import building

STRICT = ["-Wall", "-Wextra", "-Werror", "-g"]


def compile_c(*words):
    subprocess.run(["cc", *STRICT, *map(str, words), "-ldl", "-lpthread"], check=True)


@pytest.mark.parametrize("sanitizer", [None, "address,undefined", "thread"])
def test_threads_forks_signals_and_closed_descriptors(tmp_path, sanitizer):
    checks = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"] if sanitizer else []
    compile_c(*building.FLAGS, *checks, *building.SOURCES, "-o", tmp_path / "observer.so")
    compile_c(*checks, Path(__file__).with_name("stress.c"), "-o", tmp_path / "stress")
    environment = {
        "LD_PRELOAD": str(tmp_path / "observer.so"),
        "ASAN_OPTIONS": "verify_asan_link_order=0:detect_leaks=0",
    }
    # The sanitizers of some compilers cannot bear the addresses that newer kernels draw.
    command = [
        "setarch",
        "-R",
        "env",
        *(f"{name}={value}" for name, value in environment.items()),
        "./stress",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr, result.returncode) == ("0 missing, 0 lost\n", "", 0)


def test_a_users_program_with_the_address_sanitizer_still_starts(tmp_path):
    (tmp_path / "main.c").write_text("int main(void) { return 7; }")
    compile_c("-fsanitize=address", tmp_path / "main.c", "-o", tmp_path / "main")
    variables = os.environ | preloading.VARIABLES | {"LSAN_OPTIONS": "detect_leaks=0"}
    assert subprocess.run(["setarch", "-R", tmp_path / "main"], env=variables).returncode == 7


def test_a_ring_of_another_host_is_left_alone(tmp_path):
    with open(tmp_path / "precious", "w+") as file:
        file.truncate(2**26)
        rings = {"OARNIGHT_RINGS": f"oarnight-1=/proc/{os.getpid()}/fd/{file.fileno()} {'x' * 300} ="}
        subprocess.run(["ls", tmp_path], env=os.environ | preloading.VARIABLES | rings, check=True)
        assert not any(file.buffer.read())


def test_a_build_asks_for_no_recent_version_of_the_c_library():
    needs = subprocess.check_output(["objdump", "-p", building.ready(preloading.BUILDS)], text=True)
    assert "libdl" in needs
    assert not re.search(r"GLIBC_2\.[2-9]\d", needs)


def test_a_folder_that_the_loader_cannot_spell(tmp_path):
    build = building.ready(tmp_path / "my state: 1")
    proof = "from dask_oarnight import observer; assert observer.library"
    subprocess.run([sys.executable, "-c", proof], env=os.environ | {"LD_PRELOAD": str(build)}, check=True)


SCRIPT = """
    import os
    from dask_oarnight import checkpointed, current_run
    import gate

    checkpointed(lambda: gate.tally("ran", os.environ.get("LD_PRELOAD")))()
    if current_run().attempt == 1:
        current_run().interrupt("half way")
"""


def test_with_no_compiler_the_day_says_so_and_the_night_computes_again(local):
    local.leave_out_dask()
    for name in ("cc", "gcc", "clang"):
        local.stand_in(name, "echo 'error: no licence' >&2; exit 1")
    words = "the C compiler failed: error: no licence"
    assert words in " ".join(local.oarnight("doctor", "--backend", "local", code=None).stdout.split())

    local.write("script.py", SCRIPT)
    receipt = local.oarnight("submit", *local.flags, "script.py")
    assert f"no result is saved for a next attempt: {words}" in receipt.stdout + receipt.stderr
    (run,) = local.runs()
    assert words in str(local.finish(run.id, "INTERRUPTED")["warnings"])
    local.oarnight("resume", run.id)
    local.finish(run.id)
    assert local.lines("ran") == ["None", "None"]


def test_a_run_that_saves_nothing_does_not_load_it(local):
    local.leave_out_dask()
    run = local.submit("import json, os; print(json.dumps([os.environ.get('LD_PRELOAD')]))")
    local.finish(run)
    assert local.printed(run) == [None]
