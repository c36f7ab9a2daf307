"""Run a grid of training runs on this machine or on Slurm. Run it again to continue.

    python tools/sweep.py mujoco
    python tools/sweep.py procgen --tasks bigfish starpilot --seeds 1-3 --slurm
    python tools/sweep.py --script my_eapo.py --tasks Ant-v4 --flags tau=0.01,0.1 -- --track

Whatever follows a lone -- goes to every run unchanged.
"""

import dataclasses
import itertools
import math
import multiprocessing
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

import tyro
from tqdm import tqdm

from eapo_tools import paper, scripts
from eapo_tools.families import FAMILIES, family_of
from eapo_tools.launch import Job, Slurm, flag_names, run_locally, run_on_slurm, usable_cores

MOST_RUNS = 100_000
SET_BY_THE_SWEEP = {
    "env_id": "--tasks",
    "seed": "--seeds",
    "run_dir": "--out",
    "exp_name": "--flags",
}


@dataclasses.dataclass
class Args:
    grid: tyro.conf.Positional[str | None] = None
    """mujoco or procgen, the paper's two experiments, or discrete"""
    script: Path | None = None
    """instead of a named grid: any script with the flags of ours"""
    tasks: tuple[str, ...] = ()
    """environment ids; by default all of the grid's"""
    methods: tuple[str, ...] = ()
    """by default the paper's; docs/sweeps.md lists the others"""
    seeds: tuple[str, ...] = ("1-10",)
    """numbers or ranges, such as 1 2 5-8"""
    total_timesteps: str | None = None
    """steps in each run; by default the script's"""
    flags: tuple[str, ...] = ()
    """NAME=VALUE,VALUE ...: every combination runs, under its own exp_name"""
    out: Path = Path("runs")
    """each run goes to OUT/EXP_NAME/TASK/seed_N"""
    ignore_source: bool = False
    """keep and continue runs that another version of the script began"""
    dry_run: bool = False
    """list the commands and stop"""
    jobs: int | None = None
    """runs at a time on this machine; by default what packs well"""
    slurm: bool = False
    """submit a Slurm array"""
    cluster: tyro.conf.OmitArgPrefixes[Slurm] = dataclasses.field(default_factory=Slurm)
    """what each run asks of Slurm"""


def words(typed: tuple[str, ...]) -> list[str]:
    """Lists may be typed with spaces or commas."""
    return " ".join(typed).replace(",", " ").split()


def parse_seeds(typed: tuple[str, ...]) -> list[int]:
    seeds: set[int] = set()
    for word in words(typed):
        match = re.fullmatch(r"(\d+)(?:(?:-|\.\.)(\d+))?", word)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise ValueError(f"--seeds: {word} is neither a number nor a range such as 1-10")
        if span.stop - span.start > MOST_RUNS:
            raise ValueError(f"--seeds: {word} makes over {MOST_RUNS:,} runs")
        seeds.update(span)
    return sorted(seeds)


def split_values(listed: str) -> list[str]:
    """Split at the commas, except for those inside a JSON object."""
    values, depth = [""], 0
    for character in listed:
        depth += (character == "{") - (character == "}")
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    return list(dict.fromkeys(filter(None, map(str.strip, values))))


def parse_flags(typed: tuple[str, ...]) -> dict[str, list[str]]:
    axes = {}
    for flag in typed:
        name, _, listed = flag.partition("=")
        name, values = name.strip().replace("_", "-"), split_values(listed)
        if not name or not values or name in axes:
            raise ValueError(f"--flags: {flag} should be NAME=VALUE,VALUE, with each name once")
        if "000" in values:
            raise ValueError(f"--flags: commas separate the values of {flag}; write 1e6 or 1000000")
        axes[name] = values
    return dict(sorted(axes.items()))


def as_arguments(name: str, value: str) -> list[str]:
    switch = {"true": f"--{name}", "false": f"--no-{name}"}.get(value.lower())
    return [switch] if switch else [f"--{name}", value]


def choose_methods(args: Args) -> dict[str, list[str]]:
    """The script and flags of each method."""
    if args.script and not args.grid and not args.methods:
        if not args.script.is_file():
            raise ValueError(f"--script: there is no file {args.script}")
        return {args.script.stem: [str(args.script.resolve())]}
    if args.script or args.grid not in FAMILIES:
        raise ValueError(f"name a grid ({', '.join(FAMILIES)}, with any --methods) or a --script")
    known = FAMILIES[args.grid].methods | FAMILIES[args.grid].more_methods
    methods = {}
    for name in [word.lower() for word in words(args.methods)] or FAMILIES[args.grid].methods:
        if name not in known:
            raise ValueError(f"--methods: {name} is not one of {', '.join(known)}")
        script, *flags = known[name].split()
        methods[name] = [str(scripts.FOLDER / script), *flags]
    return methods


def choose_tasks(args: Args) -> list[str]:
    tasks = list(dict.fromkeys(map(paper.task_name, words(args.tasks))))
    if not tasks and not args.grid:
        raise ValueError("--script needs --tasks")
    for task in tasks:
        if args.grid and paper.is_procgen(task) != (args.grid == "procgen"):
            raise ValueError(f"--tasks: {task} is not a {args.grid} task")
    return tasks or FAMILIES[args.grid or ""].tasks


def refuse_clashes(axes: list[str], passed_on: list[str], methods: dict[str, list[str]]) -> None:
    """A flag that is given twice would leave a run under the name of the value that lost."""
    swept, passed = flag_names([f"--{name}" for name in axes]), flag_names(passed_on)
    owners = {name: f"the method {m}" for m, flags in methods.items() for name in flag_names(flags)}
    owners |= dict.fromkeys(swept, "--flags")
    for name in sorted(swept | passed):
        flag = f"--{name.replace('_', '-')}"
        if name in SET_BY_THE_SWEEP:
            raise ValueError(f"the sweep sets {flag} itself, from {SET_BY_THE_SWEEP[name]}")
        if name in passed and name in owners:
            raise ValueError(f"{flag} is given for every run, but {owners[name]} sets it too")


def plan(args: Args, passed_on: list[str]) -> list[Job]:
    """Seed by seed, so that a sweep cut short still has every method on every task."""
    methods, tasks, axes = choose_methods(args), choose_tasks(args), parse_flags(args.flags)
    if args.total_timesteps:
        passed_on = ["--total-timesteps", args.total_timesteps, *passed_on]
    refuse_clashes(list(axes), passed_on, methods)
    grid: list[Any] = [parse_seeds(args.seeds), tasks, methods, *axes.values()]
    if (count := math.prod(map(len, grid))) > MOST_RUNS:
        raise ValueError(f"this grid has {count:,} runs, and the most is {MOST_RUNS:,}")
    jobs = []
    for seed, task, method, *values in itertools.product(*grid):
        setting = dict(zip(axes, values, strict=True))
        name = "_".join([method, *(f"{flag}={value}" for flag, value in setting.items())])
        folder = args.out.resolve() / quote(name, "=+") / quote(task, "") / f"seed_{seed}"
        arguments = [*methods[method], "--env-id", task, "--seed", str(seed), "--exp-name", name]
        for flag, value in setting.items():
            arguments += as_arguments(flag, value)
        jobs.append(Job([*arguments, *passed_on], folder))
    return jobs


def pack(args: Args, runs: int) -> list[tuple[str | None, int]]:
    """The GPU and the number of threads of each place in the queue.

    Runs that share a GPU get four cores or more each. With no GPU, one run per core gets the
    most done.
    """
    import torch

    cores, count = usable_cores(), torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    gpus: list[str | None] = [*visible.split(",")[:count]] or [None]
    most = min(FAMILIES[family_of(task)].runs_per_gpu for task in choose_tasks(args))
    per_gpu = min(max(cores // (4 * len(gpus)), 1), most)
    places = min(args.jobs or count * per_gpu or cores, runs)
    threads, spare = divmod(cores, places)
    return [(gpus[i % len(gpus)], max(threads + (i < spare), 1)) for i in range(places)]


def execute(todo: list[Job], args: Args) -> None:
    for job in todo:
        job.prepare()
    for signum in signal.SIGINT, signal.SIGTERM:
        signal.signal(signum, signal.default_int_handler)
    multiprocessing.set_start_method("fork", force=True)  # or tqdm's lock starts a helper process
    with tqdm(total=len(todo), unit="run", smoothing=0, disable=None) as bar:
        ended = itertools.count(1)

        def report(job: Job) -> None:
            outcome = f"finished {job.folder}" if job.finished() else job.failure()
            bar.write(f"[{next(ended)}/{len(todo)}] {outcome}", sys.stderr)
            bar.update()

        if args.slurm:
            run_on_slurm(todo, args.cluster, args.out / "slurm", report)
        else:
            run_locally(todo, pack(args, len(todo)), report)


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    split = argv.index("--") if "--" in argv else len(argv)
    args = tyro.cli(Args, args=argv[:split], description=__doc__)
    try:
        if args.jobs is not None and args.jobs < 1:
            raise ValueError("--jobs must be 1 or more")
        jobs = plan(args, argv[split + 1 :])
        for job in jobs:
            job.refuse_stale_results(args.ignore_source)
        todo = [job for job in jobs if not job.finished()]
        print(f"{len(jobs)} runs, {len(jobs) - len(todo)} already finished", file=sys.stderr)
        if args.dry_run or not todo:
            sys.stdout.writelines(f"{job}\n" for job in todo)
            return
        execute(todo, args)
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from error
    except KeyboardInterrupt:
        print("stopped; the same command continues", file=sys.stderr)
        raise SystemExit(130) from None
    if logs := [str(job.log) for job in todo if not job.finished()]:
        raise SystemExit("\n  ".join([f"{len(logs)} of {len(jobs)} runs failed:", *logs]))


if __name__ == "__main__":
    main()
