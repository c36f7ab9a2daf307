"""The report's estimates against rliable's, and its intervals against their claim."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from eapo_tools.scores import interquartile_mean, probability_better

samples = st.lists(st.integers(-9, 9), min_size=1, max_size=7).map(np.array)
DISTRIBUTIONS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(0, 0.6, size),
    "some_fail": lambda rng, size: rng.normal(0, 0.3, size) - 2 * (rng.random(size) < 0.15),
}


def fixed_scores(seeds, tasks):
    def one(factor):
        cells = np.arange(seeds * tasks).reshape(seeds, tasks) * factor % 17
        return cells**1.5 / 50 + np.arange(tasks) / 10

    return dict(enumerate(one(7).T)), dict(enumerate(0.8 * one(5).T))


@pytest.mark.parametrize(
    ("seeds", "tasks", "iqm", "chance"),  # from rliable 1.2.0
    [
        (3, 1, 0.47268975061524876, 0.6111111111111112),
        (5, 3, 0.6109982515026977, 0.62),
        (10, 4, 0.6016777985433943, 0.58625),
        (60, 4, 0.6212059818791362, 0.5911805555555555),
    ],
)
def test_the_estimates_are_rliables(seeds, tasks, iqm, chance):
    x, y = fixed_scores(seeds, tasks)
    assert interquartile_mean(x).value == pytest.approx(iqm, abs=1e-12)
    assert probability_better(x, y).value == pytest.approx(chance, abs=1e-12)


def test_with_many_seeds_the_intervals_are_rliables_too():
    x, y = fixed_scores(60, 4)
    assert interquartile_mean(x)[1:] == pytest.approx((0.552, 0.695), abs=0.005)
    assert probability_better(x, y)[1:] == pytest.approx((0.542, 0.640), abs=0.005)


@given(st.data())
def test_the_interquartile_mean_is_scipys_trimmed_mean(data):
    seeds = data.draw(st.integers(1, 8))
    tasks = data.draw(st.lists(st.tuples(*[st.integers(-9, 9)] * seeds), min_size=1, max_size=4))
    value = interquartile_mean(dict(enumerate(np.array(tasks)))).value
    assert value == pytest.approx(stats.trim_mean(np.ravel(tasks), 0.25), abs=1e-9)


def test_a_task_with_more_seeds_weighs_no_more():
    assert interquartile_mean({"a": np.zeros(9), "b": np.ones(3)}).value == pytest.approx(0.5)


@given(samples, samples, samples)
def test_the_probability_of_being_better_counts_pairs_within_tasks(x, y, z):
    def chance(first, second):
        return np.mean([(a > b) + (a == b) / 2 for a in first for b in second])

    estimate = probability_better({"a": x, "b": y}, {"a": y, "b": z})
    assert estimate.value == pytest.approx((chance(x, y) + chance(y, z)) / 2)


def test_under_five_seeds_on_any_task_there_is_no_interval():
    scores = {"a": np.arange(9.0), "b": np.arange(4.0)}
    assert np.isnan(
        [*interquartile_mean(scores)[1:], *probability_better(scores, scores)[1:]]
    ).all()


def test_winning_every_time_is_not_certainty():
    estimate = probability_better({"a": np.arange(5) + 9}, {"a": np.arange(5)})
    assert estimate.value == estimate.high == 1 and 0.5 < estimate.low < 0.8


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize(("seeds", "tasks"), [(5, 1), (5, 4), (10, 1), (10, 4)])
def test_the_intervals_cover_the_truth(name, seeds, tasks):
    rng, offsets, covered = np.random.default_rng(0), 0.7 * np.arange(tasks)[:, None], []

    def draw(count):
        return DISTRIBUTIONS[name](rng, (tasks, count)) + offsets

    iqm = stats.trim_mean(draw(100_000).ravel(), 0.25)
    chance = (draw(100_000) + 0.5 > draw(100_000)).mean()
    for _ in range(400):
        x, y = draw(seeds), draw(seeds)
        _, low, high = interquartile_mean(dict(enumerate(x)))
        better = probability_better(dict(enumerate(x + 0.5)), dict(enumerate(y)))
        covered.append([low <= iqm <= high, better.low <= chance <= better.high])
    shares = np.mean(covered, 0)
    assert (shares > 0.915).all() and (shares < 1).all(), shares  # 95%, less three standard errors
