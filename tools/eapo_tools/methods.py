"""Sorts runs into methods, whose runs differ only in task and seed, and labels the methods."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from .families import FAMILIES, family_of
from .run_folders import Run

Methods = dict[str, dict[str, list[Run]]]  # method -> task -> one run per seed
SYMBOLS = {
    "tau": "\N{GREEK SMALL LETTER TAU}",
    "gamma": "\N{GREEK SMALL LETTER GAMMA}",
    "gae_lambda": "\N{GREEK SMALL LETTER LAMDA}",
    "entropy_gamma": "\N{GREEK SMALL LETTER GAMMA}_H",
    "entropy_gae_lambda": "\N{GREEK SMALL LETTER LAMDA}_H",
}


def any_run(tasks: dict[str, list[Run]]) -> Run:
    return next(iter(tasks.values()))[0]


def all_tasks(methods: Methods) -> list[str]:
    return sorted({task for tasks in methods.values() for task in tasks})


def show(value: Any, exact: bool = False) -> str:
    """A flag's value as text."""
    if isinstance(value, float) and not exact:
        return f"{value:g}"
    return json.dumps(value, sort_keys=True) if isinstance(value, dict | list) else str(value)


def stem(run: Run) -> str:
    """The run's exp_name, without the _flag=value that a sweep adds for each of its --flags."""
    return re.split(r"(?<=.)_[a-z\d-]+=", run.name)[0]


def differing(runs: list[Run]) -> set[str]:
    first = runs[0].settings
    names = {name for run in runs for name in run.settings}
    return {name for name in names if any(r.settings.get(name) != first.get(name) for r in runs)}


def varying(methods: Methods, kind: Callable[[Run], Any]) -> dict[Any, set[str]]:
    """For each kind of run, the flags that differ between its methods on some task."""
    cells, flags = defaultdict(list), defaultdict[Any, set[str]](set)
    for tasks in methods.values():
        for task, runs in tasks.items():
            cells[kind(runs[0]), task].append(runs[0])
    for (key, _), runs in cells.items():
        flags[key] |= differing(runs)
    return flags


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
        for run in sorted(members, key=lambda run: (run.seed, not run.finished)):
            variant = ", ".join(f"{key}={run.settings.get(key)}" for key in sorted(varied))
            cell = methods[f"{name} [{variant}]" if varied else name][run.task]
            if cell and cell[-1].seed == run.seed:
                notes.append(f"{run.folder}: left out, as it repeats the seed of {cell[-1].folder}")
            else:
                cell.append(run)
    return {name: dict(sorted(tasks.items())) for name, tasks in sorted(methods.items())}


def gaps(methods: Methods) -> Iterator[str]:
    """Tasks that only other methods have, and seeds that a method has only on other tasks."""
    every = all_tasks(methods)
    for name, tasks in methods.items():
        if absent := [task for task in every if task not in tasks]:
            yield f"{name}: missing {', '.join(absent)}"
        seeds = {run.seed for runs in tasks.values() for run in runs}
        for task, runs in tasks.items():
            if lacking := sorted(seeds - {run.seed for run in runs}):
                yield f"{name} on {task}: missing seeds {', '.join(map(str, lacking))}"


def by_family(runs: list[Run], notes: list[str]) -> dict[str, Methods]:
    """The methods of each family that has any."""
    families = {}
    for name, family in FAMILIES.items():
        if members := [run for run in runs if family_of(run.task, run.settings) == name]:
            families[name] = group(members, family.per_task_flags, notes)
    return families


def finished(methods: Methods) -> Methods:
    kept: Methods = defaultdict(dict)
    for name, tasks in methods.items():
        for task, runs in tasks.items():
            if done := [run for run in runs if run.finished]:
                kept[name][task] = done
    return dict(kept)


def short_labels(methods: Methods, symbols: dict[str, str] = SYMBOLS) -> dict[str, str]:
    """Each method by the flags that set it apart, and by its name only where names differ too."""
    flags, labels = varying(methods, stem), {}
    for name, tasks in methods.items():
        own = stem(run := any_run(tasks))
        pairs = [(symbols.get(flag, flag), run.settings.get(flag)) for flag in sorted(flags[own])]
        values = ", ".join(f"{flag}={show(value)}" for flag, value in pairs)
        labels[name] = (values if len(flags) == 1 else f"{own} {values}") if values else name
    counts = Counter(labels.values())
    return {name: label if counts[label] == 1 else name for name, label in labels.items()}


def named(typed: str, methods: Methods) -> list[str]:
    """The methods with this name, short label or exp_name, or else those that match the glob."""
    labels, spelt_out, typed = short_labels(methods), short_labels(methods, {}), typed.lower()
    names = {
        name: [x.lower() for x in (name, labels[name], spelt_out[name], any_run(tasks).name)]
        for name, tasks in methods.items()
    }
    exact = [name for name in methods if typed in names[name]]
    return exact or [name for name in methods if any(fnmatchcase(x, typed) for x in names[name])]
