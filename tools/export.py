"""Copy finished runs as a few kilobytes each: the config, and the rows that the report draws.

python tools/export.py runs results/runs
"""

import json
import sys
from pathlib import Path

import tyro

from eapo_tools import run_folders


def read_config(folder: Path) -> dict:
    return json.loads((folder / "config.json").read_text())


def may_replace(target: Path, folder: Path) -> bool:
    """Only an earlier export of the same run. In a run's own config, run_dir is set."""
    if not any((target / name).exists() for name in ("config.json", "metrics.jsonl")):
        return True
    try:
        old = read_config(target)
        exported = old["args"]["run_dir"] is None and not target.samefile(folder)
        return exported and old["run_id"] == read_config(folder)["run_id"]
    except run_folders.DAMAGE:
        return False


def write(run: run_folders.Run, target: Path, metrics: tuple[str, ...]) -> None:
    config, lines = read_config(run.folder), []
    config["args"]["run_dir"] = None  # a private path
    kept, rows = run_folders.matching(metrics, run.logged), run_folders.read_rows(run.folder)
    peaks = {key: max(row[key] for row in rows if key in row) for key in kept}
    config["peaks"] = peaks | config.get("peaks", {})  # an export's own rows are already averaged
    for row in run_folders.thin(rows, kept):
        short = {k: float(f"{x:.6g}") if isinstance(x, float) else x for k, x in row.items()}
        lines.append(json.dumps(short) + "\n")
    target.mkdir(parents=True, exist_ok=True)
    (target / "config.json").write_text(json.dumps(config) + "\n")
    (target / "metrics.jsonl").write_text("".join(lines))


def export(runs: Path, out: Path, /, metrics: tuple[str, ...] = ()) -> None:
    """Export every finished run, unless one would overwrite another.

    Args:
        runs: where to look for runs, at any depth
        out: where their copies go, under the same paths
        metrics: further metrics to keep, such as approx_kl
    """
    if not runs.is_dir():
        raise SystemExit(f"error: {runs} is not a folder")
    found, notes = run_folders.read_runs([runs])
    sys.stderr.writelines(f"{note}\n" for note in notes)
    if runs.resolve() in out.resolve().parents:  # do not export the exports
        found = [run for run in found if not run.folder.resolve().is_relative_to(out.resolve())]
    targets = [out / run.folder.relative_to(runs) for run in found]
    for run, target in zip(found, targets, strict=True):
        if not may_replace(target, run.folder):
            raise SystemExit(
                f"error: the export of {run.folder} would overwrite the run in {target}"
            )
    for name in metrics:
        if not any(run_folders.matching([name], run.logged) for run in found):
            raise SystemExit(f"error: --metrics: no run has {name}")
    try:
        for run, target in zip(found, targets, strict=True):
            write(run, target, metrics)
    except OSError as error:
        raise SystemExit(f"error: {error}") from error
    print(f"exported {len(found)} of {len(found) + len(notes)} runs to {out}")


def main() -> None:
    tyro.cli(export, description=__doc__)


if __name__ == "__main__":
    main()
