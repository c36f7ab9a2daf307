"""Reads run folders, and sorts them into methods whose runs differ only in task and seed."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from . import paper
from .families import FAMILIES, family_of

FORMAT_VERSION = 2
TEST, TRAIN, TRAINING = (
    "eval/episodic_return",
    "eval_train/episodic_return",
    "charts/episodic_return",
)
ENTROPY = "eval/trajectory_entropy"
TRAINING_POINTS = 50
NO_SCHEDULE = {"anneal_lr": False, "anneal_tau": False, "horizon_growth": 1.0}
ABSENT_IN_FORMAT_1: dict[str, Any] = {"env_kwargs": {}, "init_from": None, "scale_actions": False}

Row = dict[str, float]


@dataclasses.dataclass
class Run:
    folder: Path
    name: str
    task: str
    seed: int
    settings: dict[str, Any]
    curves: dict[str, np.ndarray]  # for each metric, rows of (step, seconds, value)


Methods = dict[str, dict[str, list[Run]]]  # method -> task -> one run per seed


def find(roots: list[Path]) -> Iterator[Path]:
    """Each run folder under the roots, once."""
    seen = set()
    for root in roots:
        for folder, subfolders, files in os.walk(root, followlinks=True):
            subfolders.sort()
            if (real := os.path.realpath(folder)) in seen:
                subfolders.clear()
            elif {"config.json", "metrics.jsonl", "sweep.log"} & set(files):
                subfolders.clear()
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


def thin(rows: list[Row]) -> list[Row]:
    """The evaluations, and the training returns pooled into at most TRAINING_POINTS rows."""
    pools = defaultdict(list)
    for row in rows:
        if TRAINING in row:
            pools[-(-row["global_step"] * TRAINING_POINTS // rows[-1]["global_step"])].append(row)
    thinned = [row for row in rows if TEST in row]
    for pool in pools.values():
        episodes = sum(row["charts/episodes"] for row in pool)
        mean = sum(row[TRAINING] * row["charts/episodes"] for row in pool) / episodes
        when = {key: pool[-1][key] for key in ("global_step", "time/elapsed")}
        thinned.append(when | {"charts/episodes": episodes, TRAINING: mean})
    return sorted(thinned, key=lambda row: (row["global_step"], row["time/elapsed"]))


class Unusable(Exception):
    """Why a folder is left out of the report."""


def read_run(folder: Path, ignore_source: bool) -> Run:
    if not (folder / "config.json").exists() and not (folder / "metrics.jsonl").exists():
        raise Unusable("missing: it never started")
    config = orjson.loads((folder / "config.json").read_bytes())
    if config["format_version"] > FORMAT_VERSION:
        raise Unusable(f"written in format {config['format_version']}, newer than this report")
    args, rows = config["args"], read_rows(folder)
    step, total = rows[-1]["global_step"] if rows else 0, args["total_timesteps"]
    if step < total or not config["finished"]:
        raise Unusable(f"unfinished: at step {step:,} of {total:,}")
    curves, rows = {}, thin(rows)
    for key in TEST, TRAIN, ENTROPY, TRAINING:
        if points := [(r["global_step"], r["time/elapsed"], r[key]) for r in rows if key in r]:
            curves[key] = np.array(points, float)
    if TEST not in curves or curves[TEST][-1, 0] < total:
        raise Unusable("it has no final evaluation")
    if not all(np.isfinite(curve).all() for curve in curves.values()):
        raise ValueError("a metric is not a number")
    names = {*config["settings"], "total_timesteps", "eval_max_steps"} - {"env_id", "seed"}
    settings = NO_SCHEDULE | {name: args[name] for name in names} | {"script": config["script"]}
    scheduled = any(settings[name] != off for name, off in NO_SCHEDULE.items())
    if scheduled and len(config["totals"]) > 1:  # it began on the schedule of another length
        settings["earlier_totals"] = config["totals"][:-1]
    if not ignore_source:
        settings["source"] = "+".join(source[:6] for source in config["sources"])
    task = paper.task_name(args["env_id"])
    settings = ABSENT_IN_FORMAT_1 | settings
    if paper.score_range(task):  # the paper's tasks have discrete actions, or bounds of 1
        settings["scale_actions"] = True
    return Run(folder, args["exp_name"], task, args["seed"], settings, curves)


def differing(runs: list[Run]) -> set[str]:
    first = runs[0].settings
    names = {name for run in runs for name in run.settings}
    return {name for name in names if any(r.settings.get(name) != first.get(name) for r in runs)}


def group(runs: list[Run], per_task_flags: tuple[str, ...], notes: list[str]) -> Methods:
    """Runs with one exp_name but different settings become methods named by the difference."""
    by_name: Methods = defaultdict(lambda: defaultdict(list))
    for run in runs:
        by_name[run.name][run.task].append(run)
    methods: Methods = defaultdict(lambda: defaultdict(list))
    for name, tasks in by_name.items():
        members = [run for task_runs in tasks.values() for run in task_runs]
        varied = differing(members).difference(per_task_flags)
        varied = varied.union(*map(differing, tasks.values()))
        if varied:
            notes.append(f"{name}: split, because its runs differ in {', '.join(sorted(varied))}")
        for run in sorted(members, key=lambda run: run.seed):
            variant = ", ".join(f"{key}={run.settings.get(key)}" for key in sorted(varied))
            cell = methods[f"{name} [{variant}]" if varied else name][run.task]
            if cell and cell[-1].seed == run.seed:
                notes.append(f"{run.folder}: left out, as it repeats the seed of {cell[-1].folder}")
            else:
                cell.append(run)
    return {name: dict(sorted(tasks.items())) for name, tasks in sorted(methods.items())}


def gaps(methods: Methods) -> Iterator[str]:
    """Tasks that only other methods have, and seeds that a method has only on other tasks."""
    all_tasks = {task for tasks in methods.values() for task in tasks}
    for name, tasks in methods.items():
        if absent := sorted(all_tasks - tasks.keys()):
            yield f"{name}: missing {', '.join(absent)}"
        seeds = {run.seed for runs in tasks.values() for run in runs}
        for task, runs in tasks.items():
            if lacking := sorted(seeds - {run.seed for run in runs}):
                yield f"{name} on {task}: missing seeds {', '.join(map(str, lacking))}"


def load(roots: list[Path], ignore_source: bool = False) -> tuple[dict[str, Methods], list[str]]:
    """The methods of each family that has any, and what is wrong or absent."""
    runs, notes = [], []
    for folder in find(roots):
        try:
            runs.append(read_run(folder, ignore_source))
        except Unusable as reason:
            notes.append(f"{folder}: {reason}")
        except (OSError, ValueError, LookupError, TypeError, ArithmeticError) as error:
            notes.append(f"{folder}: damaged: {type(error).__name__}: {error}")
    families = {}
    for name, family in FAMILIES.items():
        if members := [run for run in runs if family_of(run.task, run.settings) == name]:
            families[name] = group(members, family.per_task_flags, notes)
            notes += gaps(families[name])
    return families, notes
