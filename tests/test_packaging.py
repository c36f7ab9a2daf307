"""The wheel."""

import importlib.metadata
import os
import shutil
import sys

from packaging.requirements import Requirement

from support import EAPO, ROOT, SCRIPTS, config, run


def test_the_installed_wheel_trains_from_any_folder(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for path in (
        *ROOT.glob("*.py"),
        *(ROOT / name for name in ("pyproject.toml", "requirements.txt", "README.md")),
    ):
        shutil.copy(path, source)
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
    assert {point.module for point in wheel.entry_points} == {script.__name__ for script in SCRIPTS}
    environment = os.environ | {"PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}"}
    result = run(
        [site / "bin" / "eapo-continuous", *EAPO.argv("--run-dir", "run")], env=environment
    )
    assert result.returncode == 0, result.stderr
    assert config(tmp_path / "run")["finished"]
