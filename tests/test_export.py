"""Small copies of finished runs."""

import pytest

from eapo_tools import run_folders
from export import export
from fake_runs import write_run
from support import config, contents


@pytest.mark.parametrize("score", [7, 2e-5])
def test_an_export_gives_the_same_curves(score, tmp_path):
    full = write_run(tmp_path / "runs", "a", "maze", 1, score, total=5000, rows=500)
    export(tmp_path / "runs", tmp_path / "small", metrics=("approx_kl",))
    original, small = (
        run_folders.read_run(folder, metrics=["approx_kl"]).curves
        for folder in (full, tmp_path / "small" / "a" / "maze" / "1")
    )
    assert original["losses/approx_kl"][:, 2].tolist() == [5.5 + 10 * i for i in range(50)]
    assert original.keys() == small.keys() and len(small[run_folders.TRAINING]) == 50
    for metric, curve in original.items():
        assert small[metric] == pytest.approx(curve, rel=1e-5, abs=0)


@pytest.mark.parametrize(
    ("source", "target"), [("a", "a"), ("small", "small"), ("b", "small"), ("small", "a")]
)
def test_only_an_export_of_the_same_run_is_replaced(source, target, tmp_path):
    for name in "ab":
        write_run(tmp_path / name, "eapo", "Ant-v4", 1, 1, rows=500)
    for _ in range(2):
        export(tmp_path / "a", tmp_path / "small")
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match="would overwrite"):
        export(tmp_path / source, tmp_path / target)
    assert contents(tmp_path) == before


def test_a_damaged_run_is_named_and_the_rest_are_exported(tmp_path, capsys):
    damaged, _ = (write_run(tmp_path, "a", "Ant-v4", seed, 1) for seed in (1, 2))
    (damaged / "config.json").write_text("{")
    for _ in range(2):  # the second time, the exports lie among the runs
        export(tmp_path, tmp_path / "small")
    assert f"{damaged}: damaged" in capsys.readouterr().err
    assert [path.parent.name for path in (tmp_path / "small").rglob("config.json")] == ["2"]


def test_an_export_keeps_the_peak_that_its_averages_hide(tmp_path):
    write_run(tmp_path / "runs", "a", "Ant-v4", 1, 1, total=5000, rows=500)  # KLs of 1 to 500
    for source, target in ("runs", "small"), ("small", "again"):
        export(tmp_path / source, tmp_path / target, metrics=("approx_kl",))
        assert config(tmp_path / target / "a/Ant-v4/1")["peaks"] == {"losses/approx_kl": 500}
