"""``fetch`` keeps a run's folder of results apart from an older one."""

import io
from pathlib import Path
from types import SimpleNamespace

import pytest

from dask_oarnight.freezing.snapshot import signature
from dask_oarnight.runs import files
from dask_oarnight.sites import fetching, mirror, shipment


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("old", "fetches", "is_apart"),
    [
        ("out/notes.txt", [["out/a.csv"], ["out/b.csv"]], False),
        ("out/b.csv", [["out/a.csv"], ["out/b.csv"], ["out/c.csv"]], True),
        ("out/t/part.7.parquet", [["out/t/part.0.parquet"]], True),
        ("out/year=1/part.0.parquet", [["out/year=2/part.0.parquet"]], True),
        ("out/notes.txt", [["out/part.0.parquet"], ["out/part.1.parquet"]], False),
    ],
)
def test_a_folder_goes_beside_one_that_it_would_mix_with(tmp_path, monkeypatch, old, fetches, is_apart):
    home, site = tmp_path / "project", tmp_path / "site"

    def write(path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)

    def ask(_, receive, run_id, known):
        there = (path for path in site.rglob("*") if path.is_file() and str(path) not in known)
        news = {str(p): ["project", str(home / p.relative_to(site)), signature(p)] for p in there}
        shipment.pack(news, packed := io.BytesIO())
        receive.write(packed.getvalue())
        receive.seek(0)
        return news

    write(home / old, "old")
    folder = SimpleNamespace(id="run", fetch_ledger=tmp_path / "fetched.json")
    files.publish_json(folder.fetch_ledger, {"here": {}, "there": {}})
    monkeypatch.setattr(mirror, "program_of", lambda _: SimpleNamespace(directory=str(home), code_path=[]))
    monkeypatch.setattr(mirror, "frontend_of", lambda _: SimpleNamespace(ask=ask))
    for names in fetches:
        for name in names:
            write(site / name, "new")
        list(fetching.fetch(folder))
    top = "out.run" if is_apart else "out"
    new = {str(Path(top, *Path(name).parts[1:])): "new" for names in fetches for name in names}
    assert contents(home) == {old: "old"} | new
