"""Serves metrics.jsonl files to TensorBoard, through its DataProvider interface."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard import program
from tensorboard.backend.application import TensorBoardWSGIApp
from tensorboard.data import provider

from . import run_folders

Series = dict[str, np.ndarray]  # for each metric, rows of (step, wall time, value)


def read_series(folder: Path, written: float) -> Series:
    """The wall time counts back from the last row, so it leaves out the pauses between resumes."""
    points, rows = defaultdict(list), run_folders.read_rows(folder)
    for row in rows:
        when = written - rows[-1]["time/elapsed"] + row["time/elapsed"]
        for name, value in row.items():
            points[name].append((row["global_step"], when, value))
    return {name: np.array(x, float) for name, x in points.items() if name != "global_step"}


def datum(point: np.ndarray) -> provider.ScalarDatum:
    return provider.ScalarDatum(step=int(point[0]), wall_time=point[1], value=point[2])


class Folders(provider.DataProvider):
    """A file that has changed is read afresh, so the rows that a resume drops disappear."""

    def __init__(self, roots: list[Path]) -> None:
        self.roots, self.lock = roots, threading.Lock()
        self.cache: dict[Path, tuple[tuple[float, int], Series]] = {}

    def folders(self) -> dict[str, Path]:
        found = list(run_folders.find(self.roots))
        if len(self.roots) == 1 and self.roots[0] not in found:
            return {str(folder.relative_to(self.roots[0])): folder for folder in found}
        return {str(folder): folder for folder in found}

    def series(self, folder: Path) -> Series:
        with self.lock, contextlib.suppress(*run_folders.DAMAGE):  # show the other runs
            file = (folder / "metrics.jsonl").stat()
            if self.cache.get(folder, [None])[0] != (version := (file.st_mtime, file.st_size)):
                self.cache[folder] = version, read_series(folder, file.st_mtime)
            return self.cache[folder][1]
        return {}

    def select(
        self, convert: Callable, plugin_name: str, run_tag_filter: Any = None, **_: Any
    ) -> dict:
        wanted, selected = run_tag_filter or provider.RunTagFilter(), defaultdict[str, dict](dict)
        for run, folder in self.folders().items():
            if plugin_name == "scalars" and (wanted.runs is None or run in wanted.runs):
                for tag, points in self.series(folder).items():
                    if wanted.tags is None or tag in wanted.tags:
                        selected[run][tag] = convert(points)
        return dict(selected)

    def list_plugins(self, ctx: Any = None, **_: Any) -> list[str]:
        return ["scalars"]

    def list_tensors(self, ctx: Any = None, **_: Any) -> dict:
        return {}  # a run has only scalars, but the page asks

    list_blob_sequences = list_tensors

    def list_runs(self, ctx: Any = None, **_: Any) -> list[provider.Run]:
        return [provider.Run(run, run, start_time=None) for run in self.folders()]

    def list_scalars(self, ctx: Any = None, **query: Any) -> dict:
        def describe(points: np.ndarray) -> provider.ScalarTimeSeries:
            last = {"max_step": int(points[-1, 0]), "max_wall_time": points[-1, 1]}
            return provider.ScalarTimeSeries(
                **last, plugin_content=b"", description="", display_name=""
            )

        return self.select(describe, **query)

    def read_scalars(self, ctx: Any = None, *, downsample: int, **query: Any) -> dict:
        def spaced(points: np.ndarray) -> list[provider.ScalarDatum]:
            kept = np.linspace(0, len(points) - 1, min(len(points), downsample)).round()
            return [datum(point) for point in points[kept.astype(int)]]

        return self.select(spaced, **query)

    def read_last_scalars(self, ctx: Any = None, **query: Any) -> dict:
        return self.select(lambda points: datum(points[-1]), **query)


def serve(roots: list[Path], host: str, port: int | None) -> None:
    board = program.TensorBoard()
    board.configure(["tensorboard"], logdir=str(roots[0]), host=host, port=port)
    app = TensorBoardWSGIApp(
        board.flags, board.plugin_loaders, Folders(roots), board.assets_zip_provider
    )
    try:
        server = board.server_class(app, board.flags)
    except program.TensorBoardServerException as error:
        raise SystemExit(f"error: {error.msg}") from error
    print(f"{server.get_url()} (Ctrl-C stops it)", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()
