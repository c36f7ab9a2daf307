"""The report's statistics. The estimates are rliable's (Agarwal et al., arXiv 2108.13264).

Its percentile intervals are too narrow with few seeds, so ours are made differently.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from . import paper
from .run_folders import TEST, Run

RESAMPLES = 2000
FEWEST_SEEDS = 5  # on every task, for an interval
Scores = dict[str, np.ndarray]  # task -> one score per seed


class Curve(NamedTuple):
    steps: np.ndarray
    seconds: np.ndarray
    mean: np.ndarray
    error: np.ndarray  # the standard error over seeds; NaN with one seed


class Estimate(NamedTuple):
    value: float
    low: float  # the 95% interval; NaN with under FEWEST_SEEDS
    high: float


def align(steps: list[np.ndarray]) -> np.ndarray:
    """The coarsest of the grids, without the steps that come before some curve begins."""
    grid = min(steps, key=len)
    first = max(each[0] for each in steps)
    return np.unique(np.maximum(grid, first))


def mean_curve(runs: list[Run], metric: str) -> Curve | None:
    curves = [run.curves[metric] for run in runs if metric in run.curves]
    if not runs or len(curves) < len(runs):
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


def mean_normalised(scores: Scores) -> float:
    ranges = {task: paper.score_range(task) for task in scores}
    return float(
        np.mean([(scores[t].mean() - r[0]) / (r[1] - r[0]) for t, r in ranges.items() if r])
    )


@functools.lru_cache(maxsize=64)
def resampled_counts(seeds: int, stratum: int) -> np.ndarray:
    """How often each seed is drawn in each resample, [1 + RESAMPLES, seeds]. Row 0 is the data."""
    rng = np.random.default_rng(stratum)
    return np.vstack([np.ones(seeds), rng.multinomial(seeds, [1 / seeds] * seeds, RESAMPLES)])


def interquartile_mean(scores: Scores) -> Estimate:
    """The mean of all runs but the best and worst quarters, rounded down to whole runs.

    Each task weighs the same, whatever its seeds. The interval is Student's, around the
    standard error of a bootstrap within each task.
    """
    values, seeds = np.concatenate(list(scores.values())), min(map(len, scores.values()))
    strata = [resampled_counts(len(x), i) / len(x) for i, x in enumerate(scores.values())]
    order, cut = values.argsort(kind="stable"), len(values) // 4 / len(values)
    quantiles = (np.hstack(strata)[:, order] / len(scores)).cumsum(1).clip(cut, 1 - cut)
    samples = np.diff(quantiles, axis=1, prepend=cut) @ values[order] / (1 - 2 * cut)
    if seeds < FEWEST_SEEDS:
        return Estimate(samples[0], np.nan, np.nan)
    # The few tasks in the middle may decide the IQM, so count the freedom of one task alone.
    margin = stdtrit(seeds - 1, 0.975) * samples[1:].std() * np.sqrt(seeds / (seeds - 1))
    return Estimate(samples[0], samples[0] - margin, samples[0] + margin)


def probability_better(first: Scores, second: Scores) -> Estimate:
    """The chance that a run of `first` beats one of `second` on the same task. Ties count half.

    The interval holds every chance that a score test would not reject (Newcombe's, for the
    Mann-Whitney statistic), so it has a width even when one side wins every time.
    """
    pairs = [(first[task], second[task]) for task in first]
    value = float(np.mean([(np.sign(x[:, None] - y).mean() + 1) / 2 for x, y in pairs]))
    m, n = np.array([(len(x), len(y)) for x, y in pairs]).T
    if min(*m, *n) < FEWEST_SEEDS:
        return Estimate(value, np.nan, np.nan)
    p = np.linspace(0, 1, 2001)[:, None]
    spread = 1 + ((m + n) / 2 - 1) * ((1 - p) / (2 - p) + p / (1 + p))
    error = np.sqrt((p * (1 - p) * spread / (m * n)).sum(1)) / len(pairs)
    half_step = 0.5 / (m * n).sum()  # the continuity correction
    plausible = p[abs(p[:, 0] - value) <= ndtri(0.975) * error + half_step]
    return Estimate(value, plausible.min(), plausible.max())
