"""Copy finished runs as a few kilobytes each: the config, and the rows that the report draws.

python tools/export.py runs results/runs
"""

import json
import sys
from pathlib import Path

import tyro

from eapo_tools import run_folders


def export(runs: Path, out: Path, /) -> None:
    if not runs.is_dir():
        raise SystemExit(f"error: {runs} is not a folder")
    for folder in list(run_folders.find([runs])):
        target = out / folder.relative_to(runs)
        if (target / "checkpoint.pt").exists():
            raise SystemExit(f"error: {target} is a full run, which an export would overwrite")
        try:
            run_folders.read_run(folder, ignore_source=True)
        except run_folders.Unusable as reason:
            print(f"{folder}: {reason}", file=sys.stderr)
            continue
        config = json.loads((folder / "config.json").read_text())
        config["args"]["run_dir"] = None  # a private path
        rows = run_folders.thin(run_folders.read_rows(folder))
        target.mkdir(parents=True, exist_ok=True)
        (target / "config.json").write_text(json.dumps(config) + "\n")
        rounded = ({key: round(value, 3) for key, value in row.items()} for row in rows)
        (target / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rounded))


def main() -> None:
    tyro.cli(export, description=__doc__)


if __name__ == "__main__":
    main()
