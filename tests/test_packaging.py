"""The wheel."""

import importlib.metadata
import os
import shutil
import sys

from packaging.requirements import Requirement

from support import EAPO, ROOT, SCRIPTS, SWEEP_TINY, config, run


def test_the_installed_wheel_trains_sweeps_and_reports_from_any_folder(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for path in (
        *ROOT.glob("*.py"),
        *(ROOT / name for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE")),
    ):
        shutil.copy(path, source)
    shutil.copytree(ROOT / "tools", source / "tools")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    ]
    result = run([*pip, "--target", site, source])
    assert result.returncode == 0, result.stderr

    (wheel,) = importlib.metadata.distributions(path=[str(site)])
    listed = [
        line for line in (ROOT / "requirements.txt").read_text().splitlines() if line[0] != "#"
    ]
    assert set(map(Requirement, wheel.requires)) == set(map(Requirement, listed))
    assert {point.module for point in wheel.entry_points} == {
        *(script.__name__ for script in SCRIPTS),
        *(f"eapo_commands.{path.stem}" for path in ROOT.glob("tools/*.py")),
    }
    environment = os.environ | {"PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}"}
    result = run(
        [site / "bin" / "eapo-continuous", *EAPO.argv("--run-dir", "run")], env=environment
    )
    assert result.returncode == 0, result.stderr
    assert config(tmp_path / "run")["finished"]
    grid = "mujoco --tasks hopper --methods eapo --seeds 1 --total-timesteps 16"
    for command, *flags in ["eapo-sweep", *grid.split(), *SWEEP_TINY], ["eapo-report"]:
        result = run([site / "bin" / command, *flags], env=environment)
        assert result.returncode == 0, result.stderr
    assert "Hopper-v4" in (tmp_path / "report" / "report.md").read_text()
