"""Finds and reads run folders."""

import dataclasses
import multiprocessing
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from . import paper
from .launch import usable_cores

FORMAT_VERSION = 2
TEST, TRAIN, TRAINING = (
    "eval/episodic_return",
    "eval_train/episodic_return",
    "charts/episodic_return",
)
ENTROPY = "eval/trajectory_entropy"
POINTS = 50  # in a curve of a training metric
NO_SCHEDULE = {"anneal_lr": False, "anneal_tau": False, "horizon_growth": 1.0}
ADDED_FLAGS: dict[str, Any] = {  # what a run from before each flag did
    "env_kwargs": {},
    "init_from": None,
    "scale_actions": False,
    "kl_limit": None,
    "critic_norm": False,
    "scale_tau": False,
}

Row = dict[str, float]


@dataclasses.dataclass
class Run:
    folder: Path
    name: str
    task: str
    seed: int
    settings: dict[str, Any]
    curves: dict[str, np.ndarray]  # for each metric, rows of (step, seconds, value)
    logged: set[str]  # every metric in the folder, read or not
    step: int
    finished: bool  # and evaluated at the end


def find(roots: list[Path]) -> Iterator[Path]:
    """Each run folder under the roots, once, with those that a sweep has yet to start."""
    seen = set()
    for root in roots:
        for folder, subfolders, files in os.walk(root, followlinks=True):
            subfolders.sort()
            planned = re.fullmatch(r"seed_\d+", Path(folder).name) and "sweep.log" in files
            if (real := os.path.realpath(folder)) in seen:
                subfolders.clear()
            elif (
                planned or "metrics.jsonl" in files or {"config.json", "checkpoint.pt"} <= {*files}
            ):
                subfolders[:] = (name for name in subfolders if name != "wandb")
                yield Path(folder)
            seen.add(real)


def read_rows(folder: Path) -> list[Row]:
    """A last line that a kill cut off is left out."""
    rows = []
    lines = (folder / "metrics.jsonl").read_bytes().rstrip().splitlines()
    for number, line in enumerate(lines, 1):
        try:
            rows.append(orjson.loads(line))
        except ValueError:
            if number < len(lines):
                raise ValueError(f"line {number} of metrics.jsonl is not JSON") from None
    return rows


def matching(typed: Collection[str], logged: Collection[str]) -> list[str]:
    """The logged metrics that these names mean: approx_kl is short for losses/approx_kl."""
    ends = [f"/{name.lower()}" for name in typed]
    return [key for end in ends for key in sorted(logged) if f"/{key.lower()}".endswith(end)]


def thin(rows: list[Row], metrics: Collection[str] = ()) -> list[Row]:
    """The evaluations, and the training return and `metrics` averaged into at most POINTS rows."""
    thinned, pools = [row for row in rows if TEST in row], defaultdict(list)
    for row in rows:
        if TEST not in row:
            pools[-(-row["global_step"] * POINTS // rows[-1]["global_step"])].append(row)
    for pool in pools.values():
        means = {}
        for key in metrics:
            if values := [row[key] for row in pool if key in row]:
                means[key] = sum(values) / len(values)
        if ended := [row for row in pool if TRAINING in row]:
            means["charts/episodes"] = episodes = sum(row["charts/episodes"] for row in ended)
            means[TRAINING] = sum(r[TRAINING] * r["charts/episodes"] for r in ended) / episodes
        if means:
            thinned.append(means | {key: pool[-1][key] for key in ("global_step", "time/elapsed")})
    return sorted(thinned, key=lambda row: (row["global_step"], row["time/elapsed"]))


class Unusable(Exception):
    """Why a sound folder is left out."""


DAMAGE = OSError, ValueError, LookupError, TypeError, ArithmeticError


def read_settings(config: dict[str, Any], ignore_source: bool) -> dict[str, Any]:
    """What the seeds of one method must have in common."""
    args = config["args"]
    names = {*config["settings"], "total_timesteps", "eval_max_steps"}
    names -= {"env_id", "seed", "exp_name"}
    settings = NO_SCHEDULE | {name: args[name] for name in names} | {"script": config["script"]}
    scheduled = any(settings[name] != off for name, off in NO_SCHEDULE.items())
    scheduled |= bool(settings.get("anneal_kl"))
    if scheduled and len(config["totals"]) > 1:  # it began on the schedule of another length
        settings["earlier_totals"] = config["totals"][:-1]
    if not ignore_source:
        settings["source"] = "+".join(source[:6] for source in config["sources"])
    settings = ADDED_FLAGS | settings
    if paper.score_range(paper.task_name(args["env_id"])):  # discrete actions, or bounds of 1
        settings["scale_actions"] = True
    return settings


def read_run(
    folder: Path,
    ignore_source: bool = False,
    unfinished: bool = False,
    metrics: Collection[str] = (),
) -> Run:
    if not (folder / "config.json").exists() and not (folder / "metrics.jsonl").exists():
        raise Unusable("missing: it never started")
    config = orjson.loads((folder / "config.json").read_bytes())
    if config["format_version"] > FORMAT_VERSION:
        raise Unusable(f"written in format {config['format_version']}, newer than this report")
    args, rows = config["args"], read_rows(folder)
    step, total = int(rows[-1]["global_step"]) if rows else 0, args["total_timesteps"]
    logged = set[str]().union(*rows)
    points = defaultdict(list)
    for row in thin(rows, matching(metrics, logged)):
        for key, value in row.items():
            points[key].append((row["global_step"], row["time/elapsed"], value))
    curves = {key: np.array(curve, float) for key, curve in points.items()}
    if not all(np.isfinite(curve).all() for curve in curves.values()):
        raise ValueError("a metric is not a number")
    lacks = ""
    if step < total or not config["finished"]:
        lacks = f"unfinished: at step {step:,} of {total:,}"
    elif TEST not in curves or curves[TEST][-1, 0] < total:
        lacks = "it has no final evaluation"
    if lacks and not unfinished:
        raise Unusable(lacks)
    task, settings = paper.task_name(args["env_id"]), read_settings(config, ignore_source)
    name, seed = args["exp_name"], args["seed"]
    return Run(folder, name, task, seed, settings, curves, logged, step, finished=not lacks)


def run_or_note(folder: Path, **options: Any) -> Run | str:
    try:
        return read_run(folder, **options)
    except Unusable as reason:
        return f"{folder}: {reason}"
    except DAMAGE as error:
        return f"{folder}: damaged: {type(error).__name__}: {error}"


def read_runs(roots: list[Path], **options: Any) -> tuple[list[Run], list[str]]:
    """The runs under the roots, with `read_run`'s options, and why each other one is left out."""
    fork = multiprocessing.get_context("fork")  # fresh workers would run the caller's script again
    with ProcessPoolExecutor(min(usable_cores(), 8), fork) as pool:
        read = list(pool.map(partial(run_or_note, **options), find(roots), chunksize=8))
    return [x for x in read if isinstance(x, Run)], [x for x in read if isinstance(x, str)]
