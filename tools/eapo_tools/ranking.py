"""Ranks the methods that ran the same tasks for the same number of steps."""

from typing import Any, NamedTuple

import numpy as np

from . import paper, scores
from .methods import Methods, any_run, stem, varying
from .run_folders import Run


class Entry(NamedTuple):
    label: str
    stem: str
    settings: dict[str, Any]
    tasks: dict[str, list[Run]]
    scores: scores.Scores  # returns on one task, and normalised scores on several
    mean: float
    iqm: scores.Estimate
    better: scores.Estimate | None  # than the baseline


class Ranking(NamedTuple):
    tasks: list[str]
    entries: list[Entry]  # best first
    flags: list[str]  # those that vary
    shows_names: bool  # whether the flags alone fail to tell the entries apart
    baseline: str
    whole: bool  # some method ran just these tasks; if not, it is one task of a wider ranking


def script_and_preset(run: Run) -> tuple[str, str | None]:
    return run.settings["script"], run.settings.get("preset")


def normalised(final: dict[str, scores.Scores]) -> dict[str, scores.Scores]:
    """A task with no published range goes from its worst run here, at 0, to its best, at 1."""
    result: dict[str, scores.Scores] = {label: {} for label in final}
    for task in next(iter(final.values())):
        pooled = np.concatenate([each[task] for each in final.values()])
        low, high = paper.score_range(task) or (pooled.min(), pooled.max())
        for label, each in final.items():
            result[label][task] = (each[task] - low) / (high - low or 1)
    return result


def rank(methods: Methods, baseline: str | None, given: set[str], whole: bool) -> Ranking:
    """Every method has the same tasks. `given` holds the labels that the user chose."""
    final = {label: scores.final_scores(tasks) for label, tasks in methods.items()}
    tasks = list(next(iter(methods.values())))
    final = normalised(final) if len(tasks) > 1 else final
    iqms = {label: scores.interquartile_mean(each) for label, each in final.items()}
    order = sorted(methods, key=lambda label: -iqms[label].value)
    against = baseline if baseline and baseline in methods else order[0]
    entries = []
    for label in order:
        run, own = any_run(methods[label]), final[label]
        better = None if label == against else scores.probability_better(own, final[against])
        mean = float(np.mean([seeds.mean() for seeds in own.values()]))
        name = label if label in given else stem(run)
        entries.append(
            Entry(label, name, run.settings, methods[label], own, mean, iqms[label], better)
        )
    alike = set[str]().union(*varying(methods, script_and_preset).values()) - {"source"}
    flags = sorted(alike.union(*varying(methods, stem).values()))
    keys = [(entry.stem, *(repr(entry.settings.get(flag)) for flag in flags)) for entry in entries]
    if len(set(keys)) < len(keys):
        entries = [entry._replace(stem=entry.label) for entry in entries]
    shows_names = not flags or len({entry.stem for entry in entries}) > 1
    return Ranking(tasks, entries, flags, shows_names, against, whole)


def rankings(methods: Methods, baseline: str | None, given: set[str]) -> list[Ranking]:
    """One for each set of tasks and budgets that a method ran, then one for each task in those."""
    ran = {
        label: frozenset(
            (task, runs[0].settings["total_timesteps"]) for task, runs in tasks.items()
        )
        for label, tasks in methods.items()
    }
    whole = set(ran.values())
    fields = whole | {frozenset([cell]) for cells in whole for cell in cells}
    result = []
    for field in sorted(fields, key=lambda cells: (-len(cells), sorted(cells))):
        rivals = {
            label: {task: methods[label][task] for task, _ in sorted(field)}
            for label in methods
            if field <= ran[label]
        }
        unscaled = len(rivals) == 1 and not all(paper.score_range(task) for task, _ in field)
        if len(field) == 1 or not unscaled:  # a method's own range would say nothing about it
            result.append(rank(rivals, baseline, given, field in whole))
    return result
