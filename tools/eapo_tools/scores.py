"""The report's statistics. The intervals follow Agarwal et al. (2021), arXiv 2108.13264."""

import functools
from typing import NamedTuple

import numpy as np

from . import paper
from .run_folders import TEST, Run

RESAMPLES = 2000
Scores = dict[str, np.ndarray]  # task -> one score per seed


class Curve(NamedTuple):
    steps: np.ndarray
    seconds: np.ndarray
    mean: np.ndarray
    error: np.ndarray  # the standard error over seeds; NaN with one seed


class Estimate(NamedTuple):
    value: float
    low: float  # the 95% interval; NaN if some task has one seed
    high: float


def align(steps: list[np.ndarray]) -> np.ndarray:
    """The coarsest of the grids, without the steps that come before some curve begins."""
    grid = min(steps, key=len)
    first = max(each[0] for each in steps)
    return np.unique(np.maximum(grid, first))


def mean_curve(runs: list[Run], metric: str) -> Curve | None:
    curves = [run.curves[metric] for run in runs if metric in run.curves]
    if len(curves) < len(runs):
        return None
    steps = align([curve[:, 0] for curve in curves])
    seconds, values = (
        np.array([np.interp(steps, c[:, 0], c[:, i]) for c in curves]) for i in (1, 2)
    )
    error = values.std(0, ddof=1) / np.sqrt(len(runs)) if len(runs) > 1 else steps * np.nan
    return Curve(steps, seconds.mean(0), values.mean(0), error)


def normalised_curve(tasks: dict[str, list[Run]], metric: str) -> Curve | None:
    """The mean normalised score over the tasks that have a score range."""
    curves = []
    for task, runs in tasks.items():
        if (bounds := paper.score_range(task)) and (curve := mean_curve(runs, metric)):
            low, span = bounds[0], bounds[1] - bounds[0]
            curves.append(curve._replace(mean=(curve.mean - low) / span, error=curve.error / span))
    if not curves:
        return None
    steps = align([curve.steps for curve in curves])
    columns = [[np.interp(steps, curve.steps, column) for column in curve[1:]] for curve in curves]
    seconds, means, errors = np.transpose(columns, (1, 0, 2))
    return Curve(
        steps, seconds.mean(0), means.mean(0), np.linalg.norm(errors, axis=0) / len(curves)
    )


def final_scores(tasks: dict[str, list[Run]], metric: str = TEST) -> Scores:
    return {t: np.array([run.curves[metric][-1, 2] for run in runs]) for t, runs in tasks.items()}


def normalise(scores: Scores) -> Scores:
    """Tasks with no score range are left out."""
    ranges = {task: paper.score_range(task) for task in scores}
    return {task: (scores[task] - r[0]) / (r[1] - r[0]) for task, r in ranges.items() if r}


def mean_normalised(scores: Scores) -> float:
    return float(np.mean([seeds.mean() for seeds in normalise(scores).values()]))


@functools.lru_cache(maxsize=64)
def resampled_counts(seeds: int, stratum: int, side: int) -> np.ndarray:
    """How often each seed is drawn in each resample, [1 + RESAMPLES, seeds]. Row 0 is the data."""
    rng = np.random.default_rng([stratum, side])
    return np.vstack([np.ones(seeds), rng.multinomial(seeds, [1 / seeds] * seeds, RESAMPLES)])


def with_interval(samples: np.ndarray, fewest_seeds: int) -> Estimate:
    low, high = np.percentile(samples[1:], [2.5, 97.5]) if fewest_seeds > 1 else (np.nan, np.nan)
    return Estimate(samples[0], low, high)


def interquartile_mean(scores: Scores) -> Estimate:
    """The mean of the middle half of all runs. Each task weighs the same, whatever its seeds."""
    values = np.concatenate(list(scores.values()))
    strata = [resampled_counts(len(x), i, 0) / len(x) for i, x in enumerate(scores.values())]
    order = values.argsort(kind="stable")
    quantiles = (np.hstack(strata)[:, order] / len(scores)).cumsum(1).clip(0.25, 0.75)
    weights = 2 * np.diff(quantiles, axis=1, prepend=0.25)
    return with_interval(weights @ values[order], min(map(len, scores.values())))


def probability_better(first: Scores, second: Scores) -> Estimate:
    """The chance that a run of `first` beats one of `second` on a shared task. Ties count half."""
    shared, chances = sorted(first.keys() & second.keys()), []
    for i, task in enumerate(shared):
        x, y = first[task], second[task]
        wins = (np.sign(x[:, None] - y) + 1) / 2
        drawn_x, drawn_y = resampled_counts(len(x), i, 0), resampled_counts(len(y), i, 1)
        chances.append((drawn_x @ wins * drawn_y).sum(1) / wins.size)
    fewest = min(len(side[task]) for side in (first, second) for task in shared)
    return with_interval(np.mean(chances, axis=0), fewest)
