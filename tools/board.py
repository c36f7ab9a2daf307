"""Show run folders in TensorBoard, live. It reads their metrics.jsonl and writes nothing.

    python tools/board.py runs

Needs tensorboard.
"""

import dataclasses
from pathlib import Path

import tyro


@dataclasses.dataclass
class Args:
    folders: tyro.conf.Positional[tuple[Path, ...]] = (Path("runs"),)
    """where to look for runs, at any depth; new ones appear as they start"""
    port: int | None = None
    """by default 6006, or the next that is free"""
    host: str = "localhost"
    """the address to listen on; 0.0.0.0 lets other machines in"""


def main(argv: list[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    if absent := [str(folder) for folder in args.folders if not folder.is_dir()]:
        raise SystemExit(f"error: no such folder: {', '.join(absent)}")
    try:
        from eapo_tools.live import serve
    except ModuleNotFoundError as error:
        raise SystemExit(f"error: {error}: pip install tensorboard") from error
    serve(list(args.folders), args.host, args.port)


if __name__ == "__main__":
    main()
