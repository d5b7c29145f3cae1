"""Mistakes that are found by day, and the code that must raise no alarm."""

import ast
import re
import sys
import textwrap
from pathlib import Path

import pytest
from support.site import GATE, ROOT

from dask_oarnight.checks import code_check
from dask_oarnight.errors import BadInput
from dask_oarnight.freezing.program import Program
from dask_oarnight.options.request import Request

NOT_FOUND = "the night's interpreter finds no module named"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A busy machine must not change how much is read.
    monkeypatch.setattr(code_check, "_BUDGET", 1000)

    def check(script, modules=None, **options):
        for name, source in {"script.py": script, **(modules or {})}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(textwrap.dedent(source).lstrip("\n"))
        return code_check.check(Program.of_script("script.py"), Request(**options))

    return check


def test_each_mistake_has_its_file_and_line_and_nothing_is_imported(check):
    script = """
        import psutl, distributed.deplyo
        import lab.absent
        from lab import model, tool
        from lab.model import fitt

        def task():
            import no_such_library.part

        if __name__ == "__main__":
            import nor_this_one
            print(reslts, reslts)
    """
    modules = {
        "lab/__init__.py": "open('imported', 'w')",
        "lab/model.py": "def fit():\n    from . import broken\n    return rate",
        "lab/broken.py": "\ndef (",
        "unused.py": "nobody(imports, this",
    }
    assert check(script, modules).mistakes == [
        f"script.py, line 1: {NOT_FOUND} 'distributed.deplyo'.",
        f"script.py, line 1: {NOT_FOUND} 'psutl'. Did you mean 'psutil'?",
        "script.py, line 2: no module named 'lab.absent'.",
        "script.py, line 3: lab/__init__.py has no 'tool'.",
        "script.py, line 4: lab/model.py has no 'fitt'.",
        f"script.py, line 7: {NOT_FOUND} 'no_such_library'.",
        f"script.py, line 10: {NOT_FOUND} 'nor_this_one'.",
        "script.py, line 11: undefined name 'reslts'.",
        "lab/broken.py, line 1: SyntaxError: invalid syntax.",
        "lab/model.py, line 3: undefined name 'rate'.",
    ]
    assert not Path("imported").exists()
    with pytest.raises(BadInput, match=r"broken\.py, line 1: SyntaxError"):
        check("import lab.model", {"lab/model.py": "from . import broken"})


def test_guards_and_dynamic_code_raise_no_alarm(check):
    script = """
        from __future__ import annotations
        import contextlib, os.path, sys, typing, xml.etree.ElementTree, dask.distributed
        from pathlib import Path
        HERE = Path(__file__).parent
        sys.path.append(str(HERE / "vendor" / "lib"))
        import elsewhere, stars, made, plain_folder.inner
        from stars import sqrt
        try:
            import absent_one, optional
        except (OSError, ImportError):
            import absent_two
        with contextlib.suppress(ModuleNotFoundError):
            import absent_three
        if typing.TYPE_CHECKING:
            import absent_four
        if sys.platform == "win32":
            import absent_five
        try:
            snakemake
        except NameError:
            pass
        else:
            print(snakemake.input, get_ipython(), __IPYTHON__ if "__IPYTHON__" in globals() else None)

        def task(frame: Frame) -> "Other": ...
    """
    modules = {
        "vendor/lib/elsewhere.py": "if __name__ == '__main__':\n    import absent_six",
        "stars.py": "from math import *\nsqrt(2)",
        "made.py": "globals().update(rate=1)\nprint(rate)",
        "optional.py": "import absent_seven",
        "plain_folder/inner.py": "",
    }
    assert check(script, modules) == code_check.Findings([], [])
    assert check("import os, sys\nsys.path.append(os.environ['LAB'])\nimport absent").mistakes == []
    assert len(check("import sys\nsys.path.append('vendor')\nimport absent").mistakes) == 1


def test_it_is_the_nights_interpreter_that_is_asked(check):
    assert check("import distributed").mistakes == []
    assert NOT_FOUND in check("import distributed", python=f"{sys.executable} -S").mistakes[0]
    assert check("import absent", python="/only/on/the/nodes").mistakes == []


def test_a_long_list_is_cut_and_a_check_that_runs_out_of_time_says_so(check, monkeypatch):
    mistakes = check("\n".join(f"name{number}" for number in range(30))).mistakes
    assert (len(mistakes), mistakes[-1]) == (11, "The code has 20 more such mistakes.")
    monkeypatch.setattr(code_check.time, "thread_time", iter(range(0, 9000, 400)).__next__)
    findings = check("import one", {"one.py": "import two", "two.py": "typo"})
    assert findings == code_check.Findings(
        [], ["Only the 2 modules nearest to the script were checked for mistakes."]
    )


def scripts_of_the_suite():
    """The texts that tests give to ``submit``, as they are or through a variable. Each with its test file's text."""
    for path in sorted(ROOT.glob("tests/**/test_*.py")):
        source = path.read_text()
        for node in ast.walk(ast.parse(source)) if ".submit(" in source and path != Path(__file__) else ():
            match node:
                case (
                    ast.Call(func=ast.Attribute(attr="submit"), args=[ast.Constant(str(script)), *_])
                    | ast.Assign(targets=[ast.Name(id="script" | "SCRIPT")], value=ast.Constant(str(script)))
                ) if "import" in script and "on purpose" not in script:
                    yield textwrap.dedent(script), source


def test_no_false_alarm_on_the_examples_or_on_the_scripts_of_this_suite(check, monkeypatch):
    monkeypatch.setattr(code_check, "_MOST_MISTAKES", 1000)
    scripts = [*scripts_of_the_suite(), *((path.read_text(), "") for path in ROOT.glob("docs/examples/*.py"))]
    modules = {f"script{number}.py": script for number, (script, _) in enumerate(scripts)}
    everything = "".join(f"import {name.removesuffix('.py')}\n" for name in modules)
    # The modules that a test writes for its script.
    written = {name for _, source in scripts for name in re.findall(r"(\w+)(?:/__init__)?\.py\"", source)}
    # And what the recipes import, beyond the packages of this suite.
    written |= {"execo", "hydra", "omegaconf", "optuna", "torch", "walks"}
    stand_ins = {f"{name}.py": "def __getattr__(name): ..." for name in written - {"script", "gate"}}
    assert len(scripts) > 20
    assert check(everything, stand_ins | modules | {"gate.py": GATE}).mistakes == []
